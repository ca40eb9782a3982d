"""A trained reward model gives the same scores in training, in transformers and in `get_model_reward`."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.runs import assert_same_weights
from tests.support.stored import SGD, assistant, pair_rows, user
from tests.tiers import slow_except
from tests.tiny import CHATML, write_classifier, write_model, write_tokenizer
from torchtune_judges import InputError
from torchtune_judges.rewards import get_model_reward
from torchtune_judges.training import RewardBatch

ROWS = pair_rows(6)
ROWS[0]["chosen"] = [assistant("<think>hm</think>abc <|im_end|> d")]
ROWS[1]["prompt"] = [{"role": "system", "content": "Be kind."}, user("a"), assistant("b"), user("c")]


def write_start(folder, name, model_of):
    if name == "ends_in_padding":
        return write_model(folder, chat_template=CHATML.replace("<|im_end|>\n", "<|im_end|>"))
    if name == "bare_bert":
        AutoModel.from_pretrained(
            write_classifier(folder / "whole"), add_pooling_layer=False
        ).save_pretrained(folder)
        write_tokenizer(folder, None)
        return folder
    return write_classifier(folder, name) if "bert" in name else model_of(name)


STARTS = ["llama3", "qwen3", "ends_in_padding", "gemma2", "gpt2", "bert", "bare_bert", "roberta"]


@pytest.mark.parametrize("lora", [None, pytest.param({"rank": 2}, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", slow_except(STARTS, "llama3", "bert"))
def test_the_judge_scores_as_training_did(stored_run, model_of, tmp_path, name, lora):
    run = stored_run(
        "reward_model", model=write_start(tmp_path / "start", name, model_of), rows=ROWS, lora=lora
    )
    run.set("dataset.system_prompt=Not for the reward model", "optimizer.lr=0.02", "epochs=2")
    if (name, bool(lora)) == ("gpt2", True):
        with pytest.raises(InputError, match="no plain linear layer"):
            run.train()
        return
    recipe = run.recipe()
    recipe.train()
    source = recipe.run.split.source
    pairs = [source.encode(source.dataset.stored(row)) for row in range(len(ROWS))]
    with torch.no_grad():
        expected = recipe.run.policy(RewardBatch.collate(pairs, torch.device("cpu")).inputs).tolist()
    recipe.run.finish()
    assert max(expected) - min(expected) > 0.01

    completions = [row[side] for side in ("chosen", "rejected") for row in ROWS]
    for folder in ["final", *["adapter"] * bool(lora)]:
        scores = get_model_reward(run.output / folder)([row["prompt"] for row in ROWS] * 2, completions)
        assert scores == pytest.approx(expected, abs=2e-4)
    model, report = AutoModelForSequenceClassification.from_pretrained(
        run.output / "final", output_loading_info=True
    )
    assert model.config.num_labels == 1 and not any(report.values())


@pytest.mark.parametrize("processes", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_an_encoders_step_is_that_of_a_plain_loop(stored_run, tmp_path, processes):
    """The prompt and the answer are the encoder's two segments."""
    folder = write_classifier(tmp_path / "start", id2label={0: "score"})
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )

    def score(row, side):
        return model(
            **tokenizer(row["prompt"][0]["content"], row[side][0]["content"], return_tensors="pt")
        ).logits

    rows = pair_rows(5)
    loss = torch.cat([-F.logsigmoid(score(row, "chosen") - score(row, "rejected")) for row in rows]).mean()
    loss.backward()
    run = stored_run("reward_model", model=folder, rows=rows, optimizer=SGD, batch_size=5)
    run.warm("enable_activation_checkpointing=true", processes=2) if processes else run.train()
    assert run.metrics[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_weights(run.weights, {name: p - p.grad for name, p in model.named_parameters()}, atol=1e-4)


def test_a_pair_past_the_encoders_positions_is_named_and_never_cut(stored_run, classifier, caplog):
    rows = pair_rows(4)
    rows[2]["prompt"] = "x" * 130
    run = stored_run("reward_model", model=classifier, rows=rows).train()
    assert "too long for the model's 128 tokens" in caplog.text and "row 3" in caplog.text
    assert run.metrics[0]["num_examples"] == 3


def test_a_side_is_read_up_to_its_last_answer(stored_run, caplog):
    call = {"type": "function", "function": {"name": "add", "arguments": {}}}
    rows = pair_rows(1) * 3
    rows[1:] = [
        rows[0] | {"chosen": [*rows[0]["chosen"], last]}
        for last in (user("Thanks"), assistant("", tool_calls=[call]))
    ]
    source = stored_run("reward_model", rows=rows).recipe().run.split.source
    assert source.encode(source.dataset.stored(1)) == source.encode(source.dataset.stored(0))
    assert "a side ends in a tool call" in caplog.text


def test_an_adapter_is_no_start(stored_run):
    adapter = stored_run("sft", "first", lora={"rank": 2}, max_steps=1).train().output / "adapter"
    with pytest.raises(InputError, match="from the merged model"):
        stored_run("reward_model", model=adapter).train()
