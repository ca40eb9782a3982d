"""Each recipe against TRL's trainer on the same rows. With plain SGD, the weights show every gradient."""

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.runs import assert_same_weights
from tests.support.stored import SGD, chat_rows, completion_rows, pair_rows
from tests.tiny import write_classifier, write_model

ROWS = 7  # which two processes share unevenly
# The tiny model's template, with the marks by which TRL finds the assistant's turns
MARKED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|im_end|>\n{% endgeneration %}{% else %}{{ m.content }}<|im_end|>\n{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROCESSES = [None, pytest.param(2, marks=pytest.mark.slow)]


def trl_steps(trainer, config, model, folder, rows, tmp_path, steps=1, **options):
    """Returns each step's loss and gradient norm, and the weights after them."""
    arguments = config(
        output_dir=str(tmp_path / "trl"),
        per_device_train_batch_size=len(rows),
        max_steps=steps,
        optim="sgd",
        learning_rate=options.pop("lr", 1.0),
        lr_scheduler_type="constant",
        max_grad_norm=1e9,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        **options,
    )
    tokenizer, data = AutoTokenizer.from_pretrained(folder), Dataset.from_list(rows)
    own = trainer(model=model, args=arguments, train_dataset=data, processing_class=tokenizer)
    own.train()
    logged = [(line["loss"], line["grad_norm"]) for line in own.state.log_history if "loss" in line]
    return logged, dict(model.named_parameters())


def assert_same_steps(run, processes, expected, weights):
    run.set(f"batch_size={4 if processes else ROWS}", f"epochs={len(expected)}", "micro_batch_tokens=120")
    run.warm(processes=processes) if processes else run.train()
    actual = [(line["loss"], line["grad_norm"]) for line in run.metrics]
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=1e-5)
    assert min(norm for _, norm in actual) > 0.01
    assert_same_weights(run.weights, weights, atol=2e-5)


def as_text(rows):
    return [{key: turns[0]["content"] for key, turns in row.items()} for row in rows]


@pytest.mark.parametrize("processes", PROCESSES)
@pytest.mark.parametrize("layout", ["messages", "completion", "text"])
def test_supervised_finetuning(stored_run, tmp_path, layout, processes):
    folder = write_model(tmp_path / "model", chat_template=MARKED)
    rows = chat_rows(ROWS) if layout == "messages" else completion_rows(ROWS)
    rows = [{"text": " ".join(row.values())} for row in as_text(rows)] if layout == "text" else rows
    model, options = (
        AutoModelForCausalLM.from_pretrained(folder),
        {"assistant_only_loss": layout == "messages"},
    )
    expected = trl_steps(trl.SFTTrainer, trl.SFTConfig, model, folder, rows, tmp_path, **options)
    assert_same_steps(stored_run("sft", model=folder, rows=rows, optimizer=SGD), processes, *expected)


@pytest.mark.parametrize("processes", PROCESSES)
@pytest.mark.parametrize("layout", ["explicit", "implicit", "rendered"])
def test_dpo(stored_run, model, tmp_path, layout, processes):
    """The second step's loss is no longer log 2."""
    rows = as_text(pair_rows(ROWS)) if layout == "rendered" else pair_rows(ROWS)
    if layout == "implicit":
        rows = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in rows]
    policy = AutoModelForCausalLM.from_pretrained(model)
    expected = trl_steps(trl.DPOTrainer, trl.DPOConfig, policy, model, rows, tmp_path, 2, beta=0.3, lr=0.05)
    run = stored_run("dpo", rows=rows, optimizer=SGD | {"lr": 0.05}, loss={"beta": 0.3})
    assert_same_steps(run.set(f"dataset.rendered={layout == 'rendered'}"), processes, *expected)


@pytest.mark.parametrize("processes", PROCESSES)
@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_reward_model(stored_run, tmp_path, family, processes):
    folder = write_classifier(tmp_path / "model", family)
    rows = [row | {"margin": n / 4} for n, row in enumerate(pair_rows(ROWS))]
    model, options = (
        AutoModelForSequenceClassification.from_pretrained(folder),
        {"center_rewards_coefficient": 0.1},
    )
    expected = trl_steps(trl.RewardTrainer, trl.RewardConfig, model, folder, rows, tmp_path, **options)
    run = stored_run("reward_model", model=folder, rows=rows, optimizer=SGD, **options)
    assert_same_steps(run, processes, *expected)
