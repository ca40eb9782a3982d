"""`length_control`, on judges whose regard for length is known, and in runs."""

import random
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

from tests.runs import assert_same_run
from tests.support.blocks import rewarded
from tests.support.resuming import KEYS, crashed_copy
from torchtune_judges import Completion, Prompt, Rollout, Verdict
from torchtune_judges.config.schema import StepKeys
from torchtune_judges.judges import as_judge, judge_rollouts
from torchtune_judges.processes import World
from torchtune_judges.records import TrainerState
from torchtune_judges.training.length_control import LengthControl

WORDY = rewarded(wordy="tests.fakes.sound_and_wordy")


def quality(completion):
    return int(completion.text[0])


class Scores:
    ranks_many = True

    def __init__(self, score):
        self.score = score

    def compare(self, rollouts):
        return [Verdict.from_scores([self.score(one) for one in r.completions]) for r in rollouts]


class PicksASide(Scores):
    ranks_many = False

    def compare(self, rollouts):
        return [Verdict(one.outcome, one.winner) for one in super().compare(rollouts)]


def controlled(judge, samples=2, pairs=1, steps=30, parts=(None,)):
    """Returns each step's judgements and metrics. A text is its quality, then padding."""
    rng, cfg = random.Random(0), StepKeys(sampling={"pairs_per_prompt": pairs})
    control = LengthControl(cfg)
    judge, log = replace(as_judge(judge), length_control=control, pairs_per_prompt=pairs), []
    for step in range(steps):
        rollouts = [
            Rollout(
                Prompt(
                    "p",
                    [{"role": "user", "content": "p"}],
                    row=row,
                    trainer_state=TrainerState(step),
                    part=part,
                ),
                tuple(
                    Completion(f"{rng.randrange(3)}{part or ''}" + "x" * rng.randrange(80))
                    for _ in range(samples)
                ),
            )
            for row, part in enumerate(parts * 16)
        ]
        judgements = judge_rollouts(judge, rollouts)
        log.append((judgements, control.learn(step + 1, judgements, World.join("cpu"))))
    return log


def gaps(log, measure):
    judgements = [one for own, _ in log for one in own]
    return [
        measure(j.rollout.completions[a]) - measure(j.rollout.completions[b])
        for j in judgements
        for a, b in j.pairs
    ]


def length(completion):
    return len(completion.text)


@pytest.mark.parametrize(
    ("kind", "samples", "pairs"), [(Scores, 2, 1), (Scores, 6, 3), (PicksASide, 2, 1), (PicksASide, 4, 2)]
)
@pytest.mark.parametrize("slope", [0.03, -0.03])
def test_chosen_answers_are_better_and_no_longer(kind, samples, pairs, slope):
    log = controlled(kind(lambda one: quality(one) + slope * length(one)), samples, pairs)
    assert abs(fmean(gaps(log, length))) < 5  # uncontrolled, it is 20 or more
    assert fmean(gaps(log, quality)) > 0.8 and len(gaps(log, quality)) > 100


def test_the_slope_has_the_least_absolute_deviations():
    def score(one):
        return quality(one) + length(one) ** 0.5

    [(judgements, metrics)] = controlled(Scores(score), steps=1)
    both = [one.rollout.completions for one in judgements]
    x, y = (np.array([measure(b) - measure(a) for a, b in both]) for measure in (length, score))
    grid = np.linspace(0, 0.3, 30001)
    best = grid[np.abs(y - grid[:, None] * x).sum(1).argmin()]
    assert metrics["length_control/slope"] == pytest.approx(best, abs=1e-4)
    assert not any(one.pairs for one in judgements), "the first step only measures"


@pytest.mark.parametrize("penalty", [-100, -1e9])
def test_a_rare_large_penalty_does_not_pass_for_a_taste_for_length(penalty):
    log = controlled(Scores(lambda one: penalty if length(one) < 5 else quality(one) + 0.03 * length(one)), 4)
    assert log[-1][1]["length_control/slope"] == pytest.approx(0.03)


@pytest.mark.parametrize(
    "scores", [lambda own: [-one for one in own], lambda own: [None, 1.0], lambda own: np.array([-np.inf, 1])]
)
def test_scores_that_do_not_decide_a_verdict_never_overturn_it(scores):
    class Odd(Scores):
        def compare(self, rollouts):
            return [replace(one, scores=scores(one.scores)) for one in super().compare(rollouts)]

    assert min(gaps(controlled(Odd(quality)), quality)) > 0


@pytest.mark.parametrize("kind", [Scores, PicksASide])
@pytest.mark.parametrize("score", [length, lambda one: 1e6 - 0.1 * length(one)])
def test_length_alone_makes_no_pair(kind, score):
    assert not gaps(controlled(kind(score)), length)


def test_a_judge_that_ignores_length_keeps_its_order_and_its_ties():
    log = controlled(Scores(quality))
    decided = sum(len({*map(quality, one.rollout.completions)}) > 1 for own, _ in log for one in own)
    assert min(gaps(log, quality)) > 0 and len(gaps(log, quality)) > 0.8 * decided


def test_each_part_of_a_mixture_has_its_own_slope():
    judge = Scores(lambda one: length(one) * {"a": 2, "b": -1}[one.text[1]])
    _, metrics = controlled(judge, steps=2, parts=("a", "b"))[-1]
    assert [metrics[f"{part}/length_control/slope"] for part in "ab"] == pytest.approx([2, -1])


def test_answers_do_not_grow_in_a_run_and_the_log_keeps_the_judges_own_scores(new_run):
    keys = {"judge": WORDY, "batch_size": 16, "max_steps": 10, "epochs": 9}
    plain, held = (
        new_run(str(on), length_control=on, **keys).set("optimizer.lr=0.03").train() for on in (False, True)
    )
    growth = [
        fmean(m["completion_tokens"] for m in run.metrics[-3:]) - run.metrics[0]["completion_tokens"]
        for run in (plain, held)
    ]
    assert growth[0] > 2 and growth[1] < growth[0] / 2
    assert held.pairs[-1]["extra"]["length_control/score"] == pytest.approx(
        held.pairs[-1]["rewards"]["wordy"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        [],
        ["sampling.steps_ahead=2", "sampling.num_samples=4", "sampling.pairs_per_prompt=2", "lora.rank=2"],
        ["prefer_finished=true", "sampling.skip_tied=true", "judge_while_sampling=true"],
    ],
)
def test_a_resume_and_two_processes_give_the_same_pairs(new_run, keys):
    def run(name):
        return new_run(name, **KEYS | {"judge": WORDY, "length_control": True, "epochs": 3}).set(*keys)

    whole = run("whole").train()
    assert any(line["num_pairs"] for line in whole.metrics)
    for step in (1, 5):
        assert_same_run(crashed_copy(whole, run(f"from{step}"), step).train(), whole)
    assert run("two").set("batch_size=2").warm(processes=2).pairs == whole.pairs
