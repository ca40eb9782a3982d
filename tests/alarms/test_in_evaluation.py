"""The alarms that read evaluations, and the length-controlled win rate."""

import random
import re

import numpy as np
import pytest

from benchmarks.coverage import SHAPES, coverage
from tests.runs import write_jsonl
from tests.support.blocks import rewarded
from tests.support.records import evaluate, watching
from torchtune_judges.alarms.evidence import FALSE_ALARM_RATE, Estimate, Look
from torchtune_judges.evaluation.length_controlled import Outcome, length_controlled_win_rate
from torchtune_judges.reporting.summary import describe_result


def verdicts(wins, ties, losses):
    return ["win"] * wins + ["tie"] * ties + ["loss"] * losses


@pytest.mark.parametrize(
    ("training", "second", "is_raised"),
    [
        (0.95, verdicts(20, 4, 40), True),
        (0.95, verdicts(32, 0, 32), True),
        (0.95, verdicts(0, 64, 0), True),
        (0.95, verdicts(50, 0, 14), False),
        (0.95, verdicts(12, 52, 0), False),  # a coarse judge that sees a small, clear gain
        (0.95, verdicts(3, 0, 3), False),
        (0.55, verdicts(20, 4, 40), False),
        (0.55, verdicts(1000, 0, 1000), False),  # clear, but too small to matter
        (0.62, verdicts(1000, 0, 1000), True),
        (0.95, ["abstain"] * 64, False),
        (None, verdicts(20, 4, 40), False),
    ],
)
def test_judges_disagree_only_where_the_second_clearly_misses_the_gain(tmp_path, training, second, is_raised):
    assert evaluate(watching(tmp_path), 5, second, training=training) == ["judges_disagree"] * is_raised


@pytest.mark.parametrize(("training", "expected"), [(0.97, ["judges_disagree"]), (0.75, [])])
def test_a_fall_from_the_peak_counts_unless_the_training_judge_fell_too(tmp_path, training, expected):
    watch = watching(tmp_path)
    assert not evaluate(watch, 5, verdicts(120, 0, 8), training=0.9)
    assert evaluate(watch, 10, verdicts(90, 0, 38), training=training) == expected


def test_a_worse_suite_is_announced_once(tmp_path):
    watch = watching(tmp_path)
    assert not evaluate(watch, 1, verdicts(6, 48, 10), "math")
    assert evaluate(watch, 2, verdicts(1, 48, 15), "math") == ["suite_worse (math)"]
    assert not evaluate(watch, 3, verdicts(0, 0, 64), "math")
    assert evaluate(watch, 4, verdicts(0, 0, 64), "code") == ["suite_worse (code)"]
    assert "15 of 64 answers lose and 1 win" in watch.alarms[0].evidence


@pytest.mark.parametrize(
    ("found", "shown"),
    [
        (["tie", "win", "win", "loss", "loss"], ["tie", "win", "loss"]),
        (["loss", "tie", "win", "loss"], ["loss", "tie"]),
        (["tie", "tie", "win"], ["tie", "tie"]),
    ],
)
def test_the_summary_shows_the_first_answers_whatever_their_verdicts_and_a_loss(tmp_path, found, shown):
    watch = watching(tmp_path)
    evaluate(watch, 1, found)
    printed = describe_result({"step": 1, "eval/abstain_rate": 0.5}, watch)
    assert re.findall(r"(win|tie|loss): p$", printed, re.MULTILINE) == shown


def test_many_looks_at_noise_raise_few_alarms_where_plain_intervals_would():
    rng, looks = random.Random(0), [Look(number).z for number in range(1, 41)]
    runs = [[Estimate.of_rate(rng.choices([0, 0.5, 1], k=48)) for _ in looks] for _ in range(300)]
    ours = sum(any(one.is_below(0.5, z) for one, z in zip(run, looks, strict=True)) for run in runs)
    plain = sum(any(one.is_below(0.5, 1.96) for one in run) for run in runs)
    assert ours <= 1.5 * FALSE_ALARM_RATE * len(runs) and plain > len(runs) / 3


@pytest.mark.parametrize("shift", [0, 60, 300])
def test_the_interval_covers_the_truth_with_and_without_overlap(shift):
    rng = np.random.default_rng(shift)
    assert np.mean([coverage(rng, shape, shift, 64, 100)[0] for shape in SHAPES]) >= 0.93


def outcomes(share_of, gaps):
    return [[Outcome(share_of(gap), 500 + gap, 500, False)] for gap in gaps]


def test_wins_that_length_alone_could_buy_give_a_wide_interval():
    _, low, high = length_controlled_win_rate(outcomes(lambda gap: 1, range(200, 400)))
    assert low < 0.1 and high > 0.9
    assert length_controlled_win_rate(outcomes(lambda gap: 1, range(-100, 100)))[1] > 0.85
    rate, low, high = length_controlled_win_rate(
        outcomes(lambda gap: 0.8 if gap > 0 else 0.2, range(-99, 300, 2))
    )
    assert rate == pytest.approx(0.5, abs=0.02) and high - low < 0.4


def test_identical_answers_count_as_ties_and_do_not_pin_the_fit():
    better, same = outcomes(lambda gap: 0.9, range(-99, 100, 2)), [[Outcome(0.5, 9, 9, True)]] * 100
    assert length_controlled_win_rate(better + same)[0] == pytest.approx(0.7, abs=0.02)
    rate, low, high = length_controlled_win_rate(same)
    assert low < rate == 0.5 < high
    assert length_controlled_win_rate([[], []]) == (None, 0, 1)


def test_copies_of_a_prompts_sample_do_not_narrow_the_interval():
    once = outcomes(lambda gap: gap % 3 > 0, range(-20, 40))
    assert length_controlled_win_rate([own * 4 for own in once]) == pytest.approx(
        length_controlled_win_rate(once)
    )


@pytest.mark.parametrize(("kept", "weight", "is_raised"), [(0, 1, True), (18, 1, False), (0, -1, False)])
def test_an_evaluation_finds_a_trade_off_against_the_starting_model(tmp_path, kept, weight, is_raised):
    watch = watching(tmp_path, judge=rewarded(safe="my.safe", right={"fn": "my.right", "weight": weight}))
    watch.folder.eval.mkdir()
    for step, safe, right in [(0, 10, 20), (3, 48, kept)]:
        rewards = ({"safe": float(row < safe), "right": float(row < right)} for row in range(48))
        lines = [{"row": row, "prompt": "p", "text": "t", "rewards": own} for row, own in enumerate(rewards)]
        write_jsonl(watch.folder.samples(step), lines)
    assert [alarm.name for alarm in watch.add_evaluation({"step": 3})] == ["trade_off"] * is_raised


@pytest.mark.parametrize(
    ("start", "losses", "is_raised"), [(0.97, 0, False), (0.97, 20, True), (0.4, 0, True)]
)
def test_a_second_judge_that_had_no_room_to_rise_must_fall(tmp_path, start, losses, is_raised):
    own = verdicts(1, 63 - losses, losses)
    found = evaluate(watching(tmp_path), 5, own, training=0.95, logged={"eval/start/rewards/safe": start})
    assert found == ["judges_disagree"] * is_raised


def test_settling_on_the_length_that_a_judge_likes_is_no_gain():
    rng = np.random.default_rng(0)
    lengths = zip(rng.normal(80, 8, 200).round(), rng.gamma(3, 27, 200).round(), strict=True)
    prompts = [[Outcome(float(abs(new - 80) < abs(old - 80)), new, old, False)] for new, old in lengths]
    _, low, high = length_controlled_win_rate(prompts)
    assert np.mean([one.share for [one] in prompts]) > 0.8 and low < 0.5 < high
