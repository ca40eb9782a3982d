"""Evaluation on its own data and by its own sampling, and the best model."""

import shutil
from itertools import combinations
from statistics import fmean, stdev

import pytest
from safetensors.torch import load_file

from tests.fakes import IS_SHORT
from tests.runs import assert_same_weights, read_jsonl, untimed, write_jsonl
from tests.support.evaluations import best_of, best_run, eval_metrics, evaluated
from tests.support.resuming import crashed_copy
from tests.tiny import load_hf
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.evaluation.metrics import t_interval, wilson_interval


@pytest.fixture
def validation(tmp_path):
    return {
        "source": write_jsonl(
            tmp_path / "validation.jsonl", [{"prompt": f"V{i}", "text": i} for i in range(10)]
        )
    }


def test_metrics_intervals_and_pass_at_k_follow_from_the_samples(new_run, validation, capsys):
    keys = {"dataset": validation, "sampling": {"num_samples": 3, "max_new_tokens": 14}, "every_n_steps": 5}
    run = new_run(judge=IS_SHORT, eval=keys, max_steps=10).set(
        "optimizer.lr=0.02", "dataset.template='{prompt}?'"
    )
    last = run.train().metrics[-1]
    before, after = (read_jsonl(run.output / f"eval/step_{step:06d}.jsonl") for step in (0, 10))
    assert len({line["row"] for line in run.pairs}) == 40  # none is held out
    assert [(line["prompt"], line["sample"], line["row_text"]) for line in after[2:4]] == [
        ("V0?", 2, 0),
        ("V1?", 0, 1),
    ]
    assert (
        max(line["tokens"] for line in before) == 14 and max(max(line["tokens"]) for line in run.pairs) == 10
    )

    def by_prompt(lines, value):
        return [[value(line) for line in lines[start : start + 3]] for start in range(0, 30, 3)]

    rewards = by_prompt(after, lambda line: line["rewards"]["short"])
    assert last["eval/pass@2/short"] == pytest.approx(
        fmean(max(two) for own in rewards for two in combinations(own, 2))
    )
    assert last["eval/pass@1/short"] == pytest.approx(last["eval/rewards/short"]) != last["eval/pass@3/short"]
    assert last["eval/rewards/short_low"] == pytest.approx(wilson_interval(list(map(fmean, rewards)))[0])
    old, new = (map(fmean, by_prompt(lines, lambda line: line["tokens"])) for lines in (before, after))
    changes = [b - a for a, b in zip(old, new, strict=True)]
    high = fmean(changes) + 2.262 * stdev(changes) / 10**0.5  # Student's t for 9 degrees of freedom
    assert last["eval/change/completion_tokens_high"] == pytest.approx(high, abs=1e-2)
    names = [key for key in eval_metrics(last) if not key.endswith(("_low", "_high"))]
    assert all(last[f"{name}_low"] - 1e-9 <= last[name] <= last[f"{name}_high"] + 1e-9 for name in names)

    printed = capsys.readouterr().out
    assert all(f"Evaluation of step {step}: " in printed for step in (5, 10))
    assert all(f"{line['verdict']:>8}: {line['prompt']}" in printed for line in after[:2])
    assert f"on held-out prompts, {sum(line['verdict'] == 'win' for line in after)} won" in printed


@pytest.mark.parametrize(("count", "quantile"), [(2, 12.706), (4, 3.182), (6, 2.571), (31, 2.042)])
def test_the_interval_is_students(count, quantile):
    values = [float(i**2) for i in range(count)]
    assert t_interval(values)[1] - fmean(values) == pytest.approx(
        quantile * stdev(values) / count**0.5, rel=0.01
    )


def test_an_unchanged_model_scores_the_same_at_every_evaluation(new_run):
    run = new_run(judge=IS_SHORT, eval={"num_prompts": 12, "every_n_steps": 1}).set("optimizer.lr=0").train()
    assert eval_metrics(run.metrics[0]) == eval_metrics(run.metrics[1]) == eval_metrics(run.metrics[2])
    assert run.metrics[0]["eval/change/rewards/short_low"] < 0 == run.metrics[0]["eval/change/rewards/short"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "sampling"),
    [
        ({}, {"temperature": 0}),
        ({"dtype": "bf16", "lora": {}}, {}),
        ({"lora": {"quantize_base": True, "merge": False}}, {"num_samples": 2}),
    ],
)
def test_evaluate_gives_a_model_the_metrics_of_its_run(new_run, validation, keys, sampling):
    own = {"dataset": validation, "sampling": sampling, "num_prompts": 7, "every_n_steps": 2}
    run = (
        new_run(judge=IS_SHORT, eval=own, seed=3, save_every_n_steps=2, **keys)
        .set("optimizer.lr=0.05")
        .train()
    )
    for step, overrides in [(3, []), (2, [f"eval.model={run.output}/checkpoints/step_000002", "seed=0"])]:
        _, folder = evaluated(run, *overrides)
        assert eval_metrics(read_jsonl(folder / "metrics.jsonl")[0]) == eval_metrics(run.metrics[step - 1])
        assert "Before and after" in (folder / "report.html").read_text()
    assert eval_metrics(run.metrics[1]) != eval_metrics(run.metrics[2]) and not list(
        run.output.glob(".export*")
    )


def test_evaluation_settings_leave_training_as_it_is(new_run, validation):
    own = {"dataset": validation, "sampling": {"temperature": 0, "stop_strings": ["a"]}, "every_n_steps": 1}
    assert_same_weights(new_run("with", eval=own).train().weights, new_run("without").train().weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "step", "folder"),
    [
        ({}, 2, "final"),
        ({"minimize": True}, 3, "final"),
        ({"lora": {}}, 2, "final"),
        ({"lora": {"merge": False}}, 2, "adapter"),
    ],
)
def test_best_is_the_model_of_the_first_best_evaluation(new_run, keys, step, folder):
    best_step, name, weights = best_of(best_run(new_run, "long", **keys).train())
    short = best_run(new_run, "short", **keys | {"max_steps": step}).train()
    assert best_step == step
    assert_same_weights(weights, load_file(short.output / folder / name))


@pytest.mark.slow
def test_best_survives_a_resume_and_a_kill_while_it_is_replaced(new_run):
    whole = best_run(new_run, "whole", batch_size=2, export_dtype="bf16").warm(processes=2)
    later, torn = (
        crashed_copy(whole, best_run(new_run, f"at{step}", batch_size=2, export_dtype="bf16"), step)
        for step in (4, 2)
    )
    # Killed between the two renames that NFS takes.
    (torn.output / ".best.old.partial").mkdir()
    (torn.output / "best").rename(torn.output / ".best.partial")
    unevaluated = {key: value for key, value in whole.metrics[1].items() if not key.startswith("eval/")}
    write_jsonl(torn.output / "metrics.jsonl", [whole.metrics[0], unevaluated])
    for run in (later.warm(processes=2), torn.warm(processes=2)):
        assert best_of(run)[0] == 2 and untimed(run.metrics) == untimed(whole.metrics)
        assert_same_weights(best_of(run)[2], best_of(whole)[2])
    assert str(load_hf(whole.output / "best", "auto").dtype) == "torch.bfloat16"


@pytest.mark.slow
def test_best_is_a_runs_own_to_replace_and_nobody_elses(new_run, model):
    run = best_run(new_run, "run", max_steps=2)
    shutil.copytree(model, run.output / "best")
    with pytest.raises(InputError, match="which no run in that folder wrote"):
        run.recipe()
    shutil.rmtree(run.output / "best")
    run.train().set("overwrite=true", "resume_from_checkpoint=false")
    with pytest.raises(InputError, match="the model that it starts from"):
        run.set(f"pretrained={run.output}/best").recipe()
    assert not (run.set(f"pretrained={model}", "eval.keep_best=null").train().output / "best").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("eval.keep_best=eval/rewards/shrt", 'Did you mean "eval/rewards/short"'),
        ("eval.keep_best=win_rate", 'Did you mean "eval/win_rate"'),
        ("eval.keep_best=eval/pass@2/short", "an evaluation has no eval/pass@2/short"),
        ("eval={keep_best: eval/win_rate, num_prompts: 0}", "needs evaluations"),
        (
            "eval.sampling.temperatur=0",
            r'eval\.sampling\.temperatur: unknown key\. Did you mean "temperature"',
        ),
        ("eval.sampling.top_p=2", r"eval\.sampling\.top_p: must be above 0"),
        ("eval.sampling={temperature: 0, num_samples: 2}", "greedy samples are all equal"),
        ("eval.sampling.max_new_tokens=1020", "exceed the model's context"),
        ("eval.dataset.source=none.jsonl", r'eval\.dataset: source "none\.jsonl" does not exist'),
        ("eval.dataset.sorce=a", r"eval\.dataset\.sorce: "),
    ],
)
def test_a_mistake_in_eval_is_refused_before_weights_load(new_run, monkeypatch, override, message):
    monkeypatch.setattr("torchtune_judges.run.base.load_policy", None)
    with pytest.raises(InputError, match=message):
        new_run(judge=IS_SHORT, eval={"num_prompts": 4}).set(override).recipe()


def test_a_figure_that_a_judge_never_gives_is_named_at_the_first_evaluation(new_run):
    run = new_run(
        judge={"_component_": "tests.fakes.ByColumn"}, eval={"keep_best": "eval/rewards/x", "num_prompts": 4}
    )
    with pytest.raises(RunError, match="there is no eval/rewards/x"):
        run.train()
    assert (run.output / "checkpoints/step_000003").exists()


def test_best_outlives_a_restart_for_want_of_a_checkpoint(new_run):
    run = best_run(new_run, "run", max_steps=3, save_every_n_steps=None, save_at_end=False)
    run.recipe().train()  # as if killed before `final/` was written
    run.recipe()
    assert best_of(run)[0] == 2


def test_validation_rows_with_one_prompt_all_count(new_run, tmp_path):
    source = write_jsonl(tmp_path / "same.jsonl", [{"prompt": "Any JSON", "schema": i} for i in range(5)])
    assert len(new_run(eval={"dataset": {"source": source}}).recipe().run.evaluator.sets[0].prompts) == 5
