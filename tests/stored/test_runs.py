"""The two recipes on stored rows, with the features that they share with the online one."""

import json
import math
import re
import signal
from statistics import fmean
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from torchtune_judges.recipes import offline
from transformers import AutoTokenizer

from tests.runs import Run, assert_same_run, assert_same_weights, read_jsonl, write_jsonl
from tests.support.resuming import SCHEDULE, crashed_copy, saved_steps
from tests.support.stored import PAIRS, SGD, assistant, completion_rows, pair_rows, user
from tests.tiny import load_hf, plain_logprobs
from torchtune_judges import InputError, RunError, train
from torchtune_judges.cli import main

KINDS = ["sft", "dpo", "reward_model"]
LENGTH = {"_component_": "torchtune_judges.judges.LengthPairwiseJudge"}
SAVING = {
    "lr_scheduler": SCHEDULE,
    "epochs": 2,
    "max_steps": None,
    "eval": {"num_prompts": 3, "every_n_steps": 2, "keep_best": "eval/loss"},
    "resume_from_checkpoint": True,
    "keep_last_n_checkpoints": None,
    "save_every_n_steps": 1,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("processes", "keys"),
    [
        (None, {}),
        pytest.param(
            None, {"lora": {"rank": 2}, "enable_activation_checkpointing": True}, marks=pytest.mark.slow
        ),
        pytest.param(2, {"batch_size": 2}, marks=pytest.mark.slow),
        pytest.param(2, {"batch_size": 2, "dtype": "bf16", "lora": {"rank": 2}}, marks=pytest.mark.slow),
    ],
)
def test_a_run_resumes_exactly(stored_run, kind, processes, keys):
    def finish(run):
        return run.warm(processes=processes) if processes else run.train()

    whole = finish(stored_run(kind, "whole", **SAVING | keys))
    assert len(whole.metrics) == 6 and whole.metrics[-1]["eval/loss"] != whole.metrics[-1]["eval/start/loss"]
    assert_same_run(finish(crashed_copy(whole, stored_run(kind, "resumed", **SAVING | keys), 2)), whole)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_resumes_exactly_without_atomics(stored_run, deterministic_gpu, kind):
    whole, resumed = (stored_run(kind, name, **SAVING | deterministic_gpu) for name in ("whole", "resumed"))
    assert whole.train().metrics[-1]["weights_moved"] > 0
    assert_same_run(crashed_copy(whole, resumed, 2).train(), whole)


def test_a_signal_within_a_step_saves_the_one_before(stored_run):
    class Signalled(offline.Recipe):
        def loss_step(self, examples):
            if self.run.loader.position.step == 3:
                signal.raise_signal(signal.SIGTERM)
            return super().loss_step(examples)

    whole, run = (stored_run("dpo", name, micro_batch_tokens=60, **SAVING) for name in ("whole", "stopped"))
    with pytest.raises(RunError, match="SIGTERM stopped the run"):
        train(run.config, "save_every_n_steps=null", recipe=Signalled)
    assert saved_steps(run) == ["2"]
    assert_same_run(run.train(), whole.train())


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_two_processes_evaluate_as_one_does(stored_run, kind):
    keys = {"eval": {"num_prompts": 3, "every_n_steps": 1}, "optimizer": SGD | {"lr": 0.01}}
    one, two = stored_run(kind, "one", **keys).train(), stored_run(kind, "two", batch_size=2, **keys)
    for expected, actual in zip(one.metrics, two.warm(processes=2).metrics, strict=True):
        names = [name for name in expected if "loss" in name or "accuracy" in name]
        assert [actual[name] for name in names] == pytest.approx([expected[name] for name in names], abs=1e-3)


def test_the_held_out_loss_is_that_of_a_plain_loop_and_no_sampler_is_built(stored_run, model, tmp_path):
    rows = completion_rows(14)
    source = write_jsonl(tmp_path / "validation.jsonl", rows[:4])
    with patch("torchtune_judges.run.stored.build_sampler", None):
        run = stored_run("sft", rows=rows, eval={"dataset": {"source": source}}).train()
    assert sum(line["num_examples"] for line in run.metrics) == 10
    tokenizer = AutoTokenizer.from_pretrained(model)
    for folder, key in [(model, "eval/start/loss"), (run.output / "final", "eval/loss")]:
        logprobs = []
        for row in rows[:4]:
            prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
            whole = tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"]
            logprobs += plain_logprobs(load_hf(folder), prompt, whole[len(prompt) :]).tolist()
        assert run.metrics[-1][key] == pytest.approx(-fmean(logprobs), abs=1e-4)


@pytest.mark.parametrize("kind", ["dpo", "reward_model"])
def test_it_learns_what_the_labels_teach_and_says_so(stored_run, kind, capsys):
    run = stored_run(kind, rows=pair_rows(120), max_steps=None, batch_size=8, eval={"num_prompts": 24})
    last = run.set("optimizer.lr=3e-3").train(report=True).metrics[-1]
    assert last["eval/accuracy"] > 0.9 and last["eval/loss"] < last["eval/start/loss"] - 0.1
    assert last["eval/start/loss"] == pytest.approx(math.log(2), abs=0.05)
    for text in (capsys.readouterr().out, (run.output / "report.html").read_text()):
        assert "The model agrees with the held-out labels." in text and "No alarm" not in text


@pytest.mark.parametrize("seed", range(4))
def test_every_row_of_a_held_out_prompt_stays_out_of_training(stored_run, seed):
    spellings = ["Question {}", "Question {}", " Question  {}"]
    rows = [row | {"prompt": spellings[n % 3].format(n // 3)} for n, row in enumerate(pair_rows(30))]
    run = stored_run("dpo", rows=rows, eval={"num_prompts": 3, "split_seed": seed}).recipe().run
    split = run.loader.split
    held_out = {prompt.text.split()[-1] for prompt in split.held_out}
    trained = [split.dataset[row].text.split()[-1] for row in split.train_rows]
    assert not held_out & set(trained) and len(trained) == 30 - 3 * len(held_out)
    assert [len(own) for own in run.split.held_out] == [
        1 if one.text[0] == " " else 2 for one in split.held_out
    ]


@pytest.mark.parametrize("has_own_file", [False, True])
@pytest.mark.parametrize("layout", ["turns", "system", "text", "few_shot"])
def test_no_other_turn_of_a_held_out_conversation_is_trained_on(stored_run, layout, has_own_file, tmp_path):
    """A first question that all rows share is an example, and does not tie them together."""

    def pair(n, later):
        asked, sides = [user(f"Question {n}?")], {"chosen": "A", "rejected": "B"}
        if layout == "text":
            return {side: f"Question {n}?{' It is' * later} {text}" for side, text in sides.items()}
        prompts = {
            "turns": asked + [assistant("A"), user("More")] * (later + 1),
            "system": [{"role": "system", "content": f"Be {later}"}, *asked],
            "few_shot": [user("Example"), assistant("A"), user(f"Question {n}?{later}")],
        }
        return {"prompt": prompts[layout], **sides}

    rows = [pair(n, later) for n in range(12) for later in (0, 1)]
    own = {"dataset": {"source": write_jsonl(tmp_path / "validation.jsonl", rows[:8:2])}}
    split = (
        stored_run("dpo", rows=rows, eval=own if has_own_file else {"num_prompts": 4})
        .recipe()
        .run.loader.split
    )
    held_out, trained = (
        {re.search(r"Question \d+", str(one.content))[0] for one in prompts}
        for prompts in (split.held_out, [split.dataset[row] for row in split.train_rows])
    )
    assert (
        len(split.train_rows) == 20 if layout == "few_shot" else len(trained) == len(trained - held_out) >= 8
    )


@pytest.mark.parametrize(
    ("cell", "confidence"), [(0.3, 0.3), ("0.8", 0.8), ("", 1), ("0,8", None), (80, None)]
)
def test_soft_labels_read_a_rows_confidence(stored_run, cell, confidence):
    loss = {"_component_": "torchtune_judges.losses.DPOLoss", "soft_labels": True}
    run = stored_run("dpo", rows=[row | {"Confidence": cell} for row in pair_rows(4)], loss=loss, max_steps=1)
    if confidence is None:
        with pytest.raises(InputError, match='row 1: "Confidence" must be a number'):
            run.train()
    else:  # the gradient at the start is proportional to its distance from a half
        sure = stored_run("dpo", "sure", rows=pair_rows(4), max_steps=1).train().metrics[0]["grad_norm"]
        assert run.train().metrics[0]["grad_norm"] == pytest.approx(sure * abs(2 * confidence - 1), rel=1e-4)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("kind", ["dpo", "reward_model"])
def test_unusable_rows_are_counted_and_named(stored_run, kind, is_large, capsys, monkeypatch):
    if is_large:
        monkeypatch.setattr("torchtune_judges.data.stored_splits.MAX_SCREENED_ROWS", 2)
    rows = pair_rows(10)
    rows[1]["rejected"] = [assistant("x" * 200)]
    rows[3]["chosen"] = [assistant(" ")]
    rows[4]["prompt"] = ""
    rows[6]["chosen"] = rows[6]["rejected"]
    rows[8]["outcome"] = "tie"
    run = stored_run(kind, rows=rows, max_steps=None).set("dataset.max_tokens=150")
    metrics = train(run.config, recipe=run.kind).metrics
    named = re.findall(r"Skipped (\d) rows? \((.*?)\): (.*)", capsys.readouterr().err)
    assert {
        reason: (int(count), re.findall(r"\d+", where.partition("rows.jsonl, row")[2]))
        for count, reason, where in named
    } == {
        "too long for dataset.max_tokens=150": (1, ["2"]),
        "empty": (2, ["4", "5"]),
        "the same on both sides": (1, ["7"]),
        "neither side is preferred": (1, ["9"]),
    }
    assert sum(line["num_examples"] for line in metrics) == 5
    assert sum(line["dropped_rows"] for line in metrics) == is_large


def test_a_judge_and_a_suite_evaluate_an_offline_run_as_the_evaluate_recipe_does(stored_run):
    suite = {"dataset": {"source": "bundled:sums"}, "judge": LENGTH, "num_prompts": 2}
    keys = {
        "judge": LENGTH,
        "sampling": {"max_new_tokens": 8},
        "eval": {"num_prompts": 3, "suites": {"s": suite}},
    }
    run = stored_run("sft", **keys).train(report=True)
    assert {"eval/loss", "eval/win_rate", "eval/s/win_rate"} <= run.metrics[-1].keys()
    samples = read_jsonl(run.output / "eval/step_000003.jsonl")
    assert any(line["text"] != line["starting_model"]["text"] for line in samples)
    Run.warm(run, recipe="torchtune_judges/recipes/evaluate")
    [again] = run.output.glob("evaluations/*/eval/step_000001.jsonl")
    assert [line["text"] for line in read_jsonl(again)] == [line["text"] for line in samples]


def test_patience_ends_a_run_whose_held_out_loss_rises(stored_run, model):
    keys = {"eval": {"num_prompts": 3, "every_n_steps": 1, "patience": 2}, "epochs": 9, "max_steps": None}
    run = stored_run("sft", optimizer=SGD | {"lr": 0.05, "maximize": True}, **keys).train()
    assert len(run.metrics) == 2 and json.loads((run.output / "best/best.json").read_text())["step"] == 0


@pytest.mark.parametrize("loss", ["IPOLoss", "SLiCLoss", "SimPOLoss"])
def test_any_pair_loss_works_with_a_reference_only_if_it_needs_one(stored_run, loss):
    run = stored_run("dpo", loss={"_component_": f"torchtune_judges.losses.{loss}"}, epochs=3, batch_size=14)
    recipe = run.set("optimizer.lr=1e-4").recipe()
    recipe.train()
    assert (recipe.run.reference is not None) == (loss == "IPOLoss")
    assert run.metrics[0]["loss"] > run.metrics[1]["loss"] > run.metrics[2]["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_last_checkpoint_exports_as_final(stored_run, kind, tmp_path):
    run = stored_run(kind).train()
    main(["export", str(run.output / "checkpoints/step_000003"), str(tmp_path / "exported")])
    torch.testing.assert_close(
        load_file(tmp_path / "exported/model.safetensors"), run.weights, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("kind", "override", "message"),
    [
        ("dpo", "sampling.steps_ahead=1", "sampling.steps_ahead: is for online training"),
        ("dpo", "environment.tools=[math.sqrt]", "environment: is for online training"),
        ("dpo", "replay.share=0.5", "replay: unknown key"),
        ("dpo", "dataset._component_=torchtune_judges.data.prompt_dataset", "has no answers to train on"),
        ("dpo", "dataset.max_tokens=5", r"no row can be used. Skipped 14 rows \(too long"),
        ("dpo", "eval.num_prompts=14", "leaves none of the 14"),
        ("sft", "eval={num_prompts: 2, keep_best: eval/accuracy}", "an evaluation has no eval/accuracy"),
        ("reward_model", "dataset.rendered=true", "dataset.rendered: a reward model"),
        ("reward_model", "judge._component_=tests.fakes.Coin", "judge: a reward model writes no answers"),
        (
            "reward_model",
            "dataset._component_=torchtune_judges.data.demonstration_dataset",
            "learns from pairs",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(stored_run, kind, override, message):
    with patch("torchtune_judges.run.base.load_policy", None), pytest.raises(InputError, match=message):
        stored_run(kind).set(override).train()


def test_a_resume_refuses_other_answers_and_another_recipe(stored_run, new_run):
    run = stored_run("dpo", resume_from_checkpoint=True, max_steps=1).train()
    with pytest.raises(InputError, match="what the run trains on"):
        new_run(dataset=run.config.dataset, resume_from_checkpoint=True).train()
    rows = pair_rows(14)
    rows[5]["chosen"], rows[5]["rejected"] = rows[5]["rejected"], rows[5]["chosen"]
    with pytest.raises(InputError, match="column 'stored_answers'"):
        stored_run("dpo", rows=rows, resume_from_checkpoint=True).train()


@pytest.mark.slow
def test_each_stage_starts_from_the_last_ones_folder(stored_run, new_run):
    rows = [row | {"prompt": [user(f"Question {n}")]} for n, row in enumerate(pair_rows(14))]
    shown = stored_run("sft", "shown", rows=rows, lora={"rank": 2}).train().output / "final"
    preferred = stored_run("dpo", "preferred", model=shown, rows=rows).train()
    scorer = stored_run("reward_model", "scorer", model=preferred.output / "final", rows=rows).train()
    fn = {"_component_": "torchtune_judges.rewards.get_model_reward", "model": str(scorer.output / "final")}
    judge = {"_component_": "torchtune_judges.judges.RewardPairwiseJudge", "rewards": {"own": {"fn": fn}}}
    dataset = {"_component_": PAIRS, "source": preferred.config.dataset.source}
    online = new_run("online", model=preferred.output / "final", judge=judge, dataset=dataset).train()
    assert all(line["num_pairs"] for line in online.metrics)
    with pytest.raises(AssertionError):
        assert_same_weights(online.weights, preferred.weights)
