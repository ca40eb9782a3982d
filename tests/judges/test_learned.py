"""`LearnedPairwiseJudge`: its posterior, and how a run teaches it."""

import json
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from unittest.mock import patch

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from tests.runs import assert_same_run, read_jsonl, write_jsonl
from tests.support.blocks import COUNTING
from tests.support.resuming import KEYS, crashed_copy
from tests.support.stored import StoredRun, pair_rows
from torchtune_judges import InputError, LearnedPairwiseJudge, Rollout, RunError, train
from torchtune_judges.alarms.learned_judge import Agreement
from torchtune_judges.cli import main
from torchtune_judges.cli.preview import describe, preview
from torchtune_judges.config import Config, parse_config
from torchtune_judges.data.labelled_pairs import PairColumns, read_pairs
from torchtune_judges.judges.posterior import PRIOR_PRECISION, Posterior

LEARNED, HUMAN = (f"torchtune_judges.judges.{name}PairwiseJudge" for name in ("Learned", "Human"))


@pytest.fixture
def taught(new_run, classifier, tmp_path):
    def taught(name="run", budget=14, teacher=(), **keys):
        asked = tmp_path / f"{name}_asked.jsonl"
        own = {"_component_": "tests.fakes.Teacher", "asked": str(asked), **dict(teacher)}
        judge = {
            "_component_": LEARNED,
            "teacher": own,
            "max_comparisons": budget,
            "encoder": str(classifier),
        }
        run = new_run(name, **KEYS | {"judge": judge} | keys).set("sampling.num_samples=4")
        run.asked, run.labels = asked, run.output / "teacher_labels.jsonl"
        return run

    return taught


def test_the_posterior_is_the_optimum_and_its_curvature():
    rng = np.random.default_rng(0)
    gaps, wins = rng.normal(size=(30, 5)), rng.choice([0, 0.5, 1], 30)
    posterior = Posterior.fit(gaps, wins)

    def loss(weights):
        fit = torch.nn.functional.binary_cross_entropy_with_logits
        return (
            fit(torch.tensor(gaps) @ weights, torch.tensor(wins), reduction="sum")
            + PRIOR_PRECISION * weights @ weights / 2
        )

    weights = torch.tensor(posterior.weights)
    assert torch.func.grad(loss)(weights).abs().max() < 1e-8
    np.testing.assert_allclose(
        torch.autograd.functional.hessian(loss, weights).inverse(), posterior.covariance, atol=1e-9
    )


def test_it_asks_about_what_it_does_not_know_and_not_twice_about_one_thing():
    posterior = Posterior.fit(np.repeat(np.eye(3)[:1], 200, axis=0), np.full(200, 0.5))
    gaps = np.eye(3)[[0, 0, 0, 1, 1, 2]]
    assert sorted(gaps[posterior.least_sure(gaps, 2)].argmax(axis=1)) == [1, 2]


def test_labelled_pairs_alone_make_a_judge(classifier, tmp_path):
    judge = LearnedPairwiseJudge(
        pairs=write_jsonl(tmp_path / "pairs.jsonl", pair_rows(60)), encoder=classifier
    )
    unseen = [[row[side][0]["content"] for side in ("rejected", "chosen")] for row in pair_rows(40, seed=1)]
    assert sum(judge.judge_all(["Why?"] * 40, unseen, pbar=False)) >= 34


def test_the_end_of_a_long_answer_counts(classifier, tmp_path):
    judge = LearnedPairwiseJudge(
        pairs=write_jsonl(tmp_path / "pairs.jsonl", pair_rows(9)), encoder=classifier
    )
    [verdict] = judge.compare(
        [Rollout.from_texts("Why?", ["m" * 900 + end for end in ("a", "z", "a")] + [""], {})]
    )
    assert verdict.scores[0] == verdict.scores[2] != verdict.scores[1]


@pytest.mark.parametrize("thread_safe", [False, True])
def test_the_budget_is_spread_over_the_run_and_each_answer_is_a_stored_pair(
    taught, model, tmp_path, thread_safe
):
    run = taught(teacher={"thread_safe": thread_safe}).train()
    counts = [line["judge/teacher_comparisons"] for line in run.metrics]
    assert list(accumulate(counts)) == [7, 9, 11, 13, 14, 14]
    assert [bool(line["num_pairs"]) for line in run.metrics] == [False] + [True] * 5
    asked, labels = read_jsonl(run.asked), read_jsonl(run.labels)
    assert len({(prompt, *sorted(texts)) for prompt, *texts in asked}) == len(asked) == 14
    assert sorted([one["prompt"], *sorted([one["chosen"], one["rejected"]])] for one in labels) == sorted(
        [prompt, *sorted(texts)] for prompt, *texts in asked
    )
    assert all(len(one["chosen"]) >= len(one["rejected"]) for one in labels)
    held_out = {line["prompt"] for line in read_jsonl(run.output / "eval/step_000002.jsonl")}
    assert len(held_out) == 2 and not held_out & {prompt for prompt, *_ in asked}
    scorer = StoredRun(tmp_path / "scorer", model, "reward_model").set(f"dataset.source={run.labels}").train()
    assert sum(line["num_examples"] for line in scorer.metrics) >= 5


def test_agreement_is_measured_before_learning(taught, classifier, tmp_path):
    """A judge that is fitted to the earlier steps' labels alone must make the logged guesses."""
    run = taught(budget=40, teacher={"coin": True}).train()
    labels = read_jsonl(run.labels)
    for line in run.metrics[1:5]:
        earlier = [one for one in labels if one["asked_at_step"] < line["step"]]
        judge = LearnedPairwiseJudge(
            pairs=write_jsonl(tmp_path / "earlier.jsonl", earlier), encoder=classifier
        )
        now = [one for one in labels if one["asked_at_step"] == line["step"]]
        right = [judge.judge(one["prompt"], [one["rejected"], one["chosen"]]) for one in now]
        assert line["judge/teacher_agreement"] == pytest.approx(sum(right) / len(right))


@pytest.mark.slow
@pytest.mark.parametrize("coin", [False, True])
def test_only_a_teacher_that_tosses_a_coin_raises_the_alarm(taught, coin, capsys):
    run = taught(
        budget=100, teacher={"coin": coin}, epochs=8, save_every_n_steps=None, eval={"num_prompts": 0}
    )
    run.set("optimizer.lr=1e-5").train(report=True)
    assert any("judge_at_chance" in line["alarms"] for line in run.metrics) == coin
    assert ("Alarm judge_at_chance" in capsys.readouterr().out) == coin
    assert "The teacher was asked 100 times" in (run.output / "report.html").read_text()


@pytest.mark.parametrize(("rate", "least", "most"), [(0.5, 0.85, 1), (0.75, 0, 0.08), (0.9, 0, 0)])
def test_how_often_the_alarm_is_raised_in_100_answers(rate, least, most):
    def is_raised(rng):
        agreement = Agreement()
        steps = (
            {"judge/teacher_predictions": 4, "judge/teacher_agreement": n / 4}
            for n in rng.binomial(4, rate, 25)
        )
        return any(alarm for line in steps for alarm in agreement.add(line))

    assert least <= np.mean([is_raised(np.random.default_rng(seed)) for seed in range(200)]) <= most


@pytest.mark.parametrize(
    ("processes", "overrides"),
    [
        (None, []),
        pytest.param(None, ["length_control=true", "sampling.pairs_per_prompt=2"], marks=pytest.mark.slow),
        pytest.param(2, ["batch_size=2", "sampling.steps_ahead=1", "lora.rank=2"], marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("step", [0, 2])
def test_a_resume_repeats_the_run_and_asks_nothing_again(taught, processes, overrides, step):
    def finish(run):
        return run.set(*overrides).warm(processes=processes) if processes else run.set(*overrides).train()

    whole = finish(taught("whole"))
    resumed = crashed_copy(whole, taught("resumed"), step)
    if not step:
        (resumed.output / ".unfinished").write_text("{}")
        shutil.rmtree(resumed.output / "adapter", ignore_errors=True)
    assert_same_run(finish(resumed), whole)
    assert not resumed.asked.exists() and resumed.labels.read_text() == whole.labels.read_text()


@pytest.mark.parametrize("fail_after", [3, 8])
def test_a_teacher_that_fails_within_a_step_loses_no_answer(taught, fail_after):
    whole, run = taught("whole").train(), taught(teacher={"fail_after": fail_after})
    with pytest.raises(RunError, match="teacher is away"):
        train(run.config)
    assert len(read_jsonl(run.labels)) == fail_after
    assert_same_run(run.set("judge.teacher.fail_after=null").train(), whole)
    assert run.asked.read_text() == whole.asked.read_text()


@pytest.mark.parametrize("column", ["system", "System", "Chosen", "outcome"])
def test_a_rows_own_columns_never_pass_for_part_of_a_label(taught, column):
    rows = [row | {column: "tie"} for row in KEYS["rows"]]
    whole = taught("whole", rows=rows).train()
    resumed = crashed_copy(whole, taught("resumed", rows=rows), 2)
    assert_same_run(resumed.train(), whole)
    assert not resumed.asked.exists()
    for path in (whole.labels, whole.output / "pairs/pairs.jsonl"):
        pairs, _ = read_pairs(str(path), PairColumns(), "audit", {})
        expected = [(one["prompt"], one["chosen"]) for one in read_jsonl(path) if one["outcome"] == "pair"]
        assert [(one.prompt.content, one.texts[0]) for one in pairs] == expected


@pytest.mark.parametrize("ending", ["error", "signal"])
@pytest.mark.parametrize("last_call", [7, 3])
@pytest.mark.parametrize("delay", [0, 0.03], ids=["all submitted", "still submitting"])
def test_answers_that_are_under_way_when_the_run_ends_are_kept(
    taught, classifier, monkeypatch, ending, last_call, delay
):
    calls, lock, submit = [], threading.Lock(), ThreadPoolExecutor.submit
    monkeypatch.setattr(ThreadPoolExecutor, "submit", lambda *args: (submit(*args), time.sleep(delay))[0])

    class Slow:
        def judge(self, prompt, candidates):
            with lock:
                calls.append(prompt)
                is_last = len(calls) == last_call
            if is_last and ending == "error":
                raise RuntimeError("The teacher is away.")
            if is_last:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            time.sleep(0.5)
            return 0

    run = taught()
    with pytest.raises(RunError):
        train(run.config, judge=LearnedPairwiseJudge(Slow(), 14, encoder=classifier))
    assert len(calls) >= last_call and len(read_jsonl(run.labels)) == len(calls) - (ending == "error")


@pytest.mark.parametrize(
    ("confidence", "target"), [(0.3, 0.5), (0.5, 0.5), (0.8, 0.8), (1.0, 1), ("high", 1)]
)
def test_an_unsure_answer_is_learned_as_unsure(classifier, tmp_path, confidence, target):
    pairs = write_jsonl(tmp_path / "pairs.jsonl", [pair_rows(1)[0] | {"confidence": confidence}])
    assert LearnedPairwiseJudge(pairs=pairs, encoder=classifier).given[0].first_wins == target


@pytest.mark.slow
def test_evaluate_and_audit_use_what_the_run_taught(taught, capsys):
    run = taught(eval={"num_prompts": 6}).set("optimizer.lr=0.02")
    OmegaConf.save(run.config, config := run.folder / "own.yaml")
    with pytest.raises(SystemExit, match="knows nothing yet"):
        main(["audit", "--config", str(config), write_jsonl(run.folder / "pairs.jsonl", pair_rows(2))])
    run.train().warm(recipe="torchtune_judges/recipes/evaluate")
    [again], [own] = (
        run.output.glob("evaluations/*/eval/step_000001.jsonl"),
        sorted(run.output.glob("eval/*"))[-1:],
    )
    verdicts = [line["verdict"] for line in read_jsonl(own)]
    assert [line["verdict"] for line in read_jsonl(again)] == verdicts != ["tie"] * 6
    main(["audit", "--config", str(config), str(run.labels)])
    assert "flatters the result" in capsys.readouterr().err


def test_answers_about_samples_that_a_resume_does_not_repeat_are_learned_within_the_budget(taught):
    run = taught(teacher={"fail_after": 10})
    with pytest.raises(RunError):
        train(run.config)
    recipe = run.set("judge.teacher.fail_after=null", "sampling.temperature=0.7").recipe()
    recipe.train()
    assert len(read_jsonl(run.asked)) == len(recipe.run.teaching.student.answers) == 14


@pytest.mark.slow
def test_two_processes_ask_what_one_does(taught):
    one, two = taught("one").train(), taught("two", batch_size=2).warm(processes=2)
    assert read_jsonl(two.asked) == read_jsonl(one.asked)
    assert [line["chosen"] for line in two.pairs] == [line["chosen"] for line in one.pairs]


def test_overwrite_sets_the_labels_aside_and_pairs_builds_on_them(taught):
    run = taught(resume_from_checkpoint=False).train()
    earlier = run.labels.read_text()
    with pytest.raises(InputError, match="Name a copy"):
        run.set("overwrite=true", f"judge.pairs={run.labels}").train()
    run.set(f"judge.pairs={shutil.copy(run.labels, run.folder)}").train()
    assert [path.read_text() for path in run.output.glob("set_aside/*/teacher_labels.jsonl")] == [earlier]
    asked = [(prompt, *sorted(texts)) for prompt, *texts in read_jsonl(run.asked)]
    assert run.metrics[0]["num_pairs"] and len(set(asked)) == len(asked) == 28


def test_a_hosted_teacher_is_paid_within_the_runs_budget(taught, server):
    teacher = {
        "_component_": "torchtune_judges.judges.LLMPairwiseJudge",
        "model": "m",
        "base_url": server.url,
    }
    run = taught(budget=6)
    run.config.judge.teacher = teacher
    run.train()
    assert sum(line["judge/requests"] for line in run.metrics) == len(server.requests) > 0
    assert len(read_jsonl(run.labels)) == 6


@pytest.mark.parametrize("is_human", [False, True])
def test_a_preview_projects_the_teachers_cost_and_asks_no_person(taught, server, is_human):
    run = taught(budget=50, eval={"num_prompts": 0})
    hosted = {"_component_": "torchtune_judges.judges.LLMPairwiseJudge", "model": "m", "base_url": server.url}
    run.config.judge.teacher = {"_component_": HUMAN} if is_human else hosted
    result = preview(parse_config(run.config, Config), num_prompts=4, processes=1)
    assert "tie" not in describe(result).partition("What to change")[2] or not is_human
    assert result.get("estimated_requests", 0) == len(server.requests) / 4 * 50 == (0 if is_human else 100)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["judge.teacher=null"], "needs something to learn from"),
        (["judge.max_comparisons=-1"], "max_comparisons must be a whole number"),
        (["judge.pairs=nowhere.jsonl"], "does not exist"),
        (["judge.encoder=/nowhere"], "cannot be loaded"),
        ([f"judge.teacher={{_component_: {HUMAN}}}"], "HumanPairwiseJudge needs a terminal"),
        ([f"judge={{_component_: {HUMAN}}}"], "works only as the `teacher`"),
        ([f"eval.judge={{_component_: {HUMAN}}}"], "works only as the `teacher`"),
        (["eval.judge=${judge}"], "only an online run's own judge is taught"),
        (
            [f"judge.teacher={json.dumps(COUNTING)}", "sampling.steps_ahead=1"],
            "teacher that has a state_dict",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(taught, overrides, message):
    with patch("torchtune_judges.run.base.load_policy", None), pytest.raises(InputError, match=message):
        train(taught().config, *overrides)
