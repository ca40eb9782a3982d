"""Ranking a group with a judge that compares two at a time."""

import json
import random
from dataclasses import asdict, replace
from itertools import permutations

import numpy as np
import pytest
import torch

from benchmarks.ranking import NoisyJudge, simulate
from tests.fake_server import chat
from tests.support.judging import llm_judge, preferring_finished
from torchtune_judges import LLMPairwiseJudge, RoutedPairwiseJudge, Verdict
from torchtune_judges.judges import as_judge, judge_rollouts
from torchtune_judges.judges.combined import with_comparisons_per_prompt
from torchtune_judges.judges.ranking import PRIOR_PRECISION, bradley_terry
from torchtune_judges.records import Rollout
from torchtune_judges.training import Preferences
from torchtune_judges.training.prefetch import _read_verdict


class Recording:
    """Decides each match with `decide(first, second)`, which gets the numbers that the texts start with."""

    def __init__(self, decide=lambda *values: Verdict.from_scores(values)):
        self.decide, self.calls, self.results = decide, [], {}

    def compare(self, rollouts):
        self.calls.append(len(rollouts))
        verdicts = [self.decide(*(int(text.split()[0]) for text in one.texts)) for one in rollouts]
        self.results |= {tuple(one.texts): verdict for one, verdict in zip(rollouts, verdicts, strict=True)}
        return verdicts


def group(values, **columns):
    return Rollout.from_texts("p", [f"{value} #{index}" for index, value in enumerate(values)], columns)


def ranked(judge, rollouts, pairs=1, comparisons=None):
    judge = replace(with_comparisons_per_prompt(as_judge(judge), comparisons), pairs_per_prompt=pairs)
    return judge_rollouts(judge, rollouts)


@pytest.mark.parametrize("size", [2, 3, 4, 5, 7, 8, 11, 17])
def test_a_consistent_judge_gives_the_best_and_the_worst_and_no_wrong_pair(size):
    rng, judge = random.Random(size), Recording()
    groups = [[rng.randint(0, top) for _ in range(size)] for top in (0, 1, 3, 99) for _ in range(10)]
    judgements = ranked(judge, list(map(group, groups)), pairs=6)
    assert sum(judge.calls) <= 2 * size * len(groups) and len(judge.calls) <= 12
    for values, judgement in zip(groups, judgements, strict=True):
        pairs = [(values[chosen], values[rejected]) for chosen, rejected in judgement.pairs]
        assert pairs[:1] == ([] if max(values) == min(values) else [(max(values), min(values))])
        assert all(chosen > rejected for chosen, rejected in pairs)


def test_each_pair_follows_a_chain_of_wins_and_goes_against_no_verdict():
    rng, count = random.Random(0), 0
    verdicts = [
        Verdict("tie"),
        Verdict("abstain"),
        *(Verdict("pair", w, c) for w in (0, 1) for c in (0.6, 1)),
    ]
    for _ in range(200):
        judge, size, budget = (
            Recording(lambda *_: rng.choice(verdicts)),
            rng.randint(3, 9),
            rng.randint(1, 30),
        )
        [judgement] = ranked(judge, [rollout := group(range(size))], pairs=99, comparisons=budget)
        assert len(judge.results) == sum(judge.calls) <= budget
        wins = {
            (both[v.winner], both[1 - v.winner]) for both, v in judge.results.items() if v.outcome == "pair"
        }
        ties = {frozenset(both) for both, v in judge.results.items() if v.outcome == "tie"}
        chains = set(wins)
        for _ in range(size):
            chains |= {(a, d) for a, b in chains for c, d in wins if b == c}
        for pair in ((rollout.texts[a], rollout.texts[b]) for a, b in judgement.pairs):
            assert pair in chains and pair[::-1] not in wins and frozenset(pair) not in ties
            count += 1
    assert count > 500


def test_a_cycle_gives_no_pair():
    judge = Recording(lambda a, b: Verdict("pair", int((a - b) % 3 == 1)))
    assert {one.verdict.outcome for one in ranked(judge, list(map(group, permutations(range(3)))))} == {"tie"}


def test_the_scores_maximise_the_bradley_terry_posterior():
    results = {(0, 1): Verdict("pair", 0), (1, 2): Verdict("pair", 1, 0.7), (0, 3): Verdict("tie")}
    scores = torch.tensor(bradley_terry(4, results | {(2, 3): Verdict("abstain")})[0], requires_grad=True)
    gaps, targets = scores[[0, 1, 0]] - scores[[1, 2, 3]], torch.tensor([1, 0.3, 0.5]).double()
    loss = torch.nn.functional.binary_cross_entropy_with_logits(gaps, targets, reduction="sum")
    (loss + PRIOR_PRECISION * scores.square().sum() / 2).backward()
    assert scores.grad.abs().max() < 1e-6 < scores.abs().min()


def test_16_noisy_comparisons_give_pairs_nearly_as_good_as_all_28():
    few, every = (simulate(NoisyJudge(2), budget, groups=300) for budget in (None, 28))
    assert (few.comparisons, every.comparisons) == (16, 28) and every.judge_right < 0.85
    assert few.trained[4][0] == 4 and few.trained[4][1] > every.trained[4][1] - 0.02


def test_equal_completions_cost_no_comparison_and_share_a_score():
    judge = Recording()
    mixed, same = ranked(judge, [Rollout.from_texts("p", list(texts), {}) for texts in ("12121", "333")], 4)
    assert judge.calls == [2] and mixed.pairs == [(1, 0)] and same.verdict.outcome == "tie"
    assert np.sign(mixed.verdict.scores).tolist() == [-1, 1, -1, 1, -1]


def test_a_pair_is_as_sure_as_its_own_match_or_its_weakest_link():
    sure = {(0, 1): 0.9, (1, 2): 0.8, (0, 2): 0.95}
    judge = Recording(lambda a, b: Verdict("pair", 1, sure[a, b]))
    assert sorted(p.confidence for p in Preferences(ranked(judge, [group(range(3))], 3)).pairs) == [
        0.8,
        0.9,
        0.95,
    ]
    [chained] = ranked(judge, [group(range(3))], 3, comparisons=2)
    assert chained.confidence((2, 0)) == 0.8 and (0, 2) not in judge.results


@pytest.mark.parametrize("routed", [False, True])
def test_no_truncated_completion_is_chosen_over_a_finished_one(routed):
    rollout, inner = group(range(6), dataset="a"), Recording()
    completions = [replace(c, finish_reason="length") if c.text > "4" else c for c in rollout.completions]
    judge = preferring_finished(RoutedPairwiseJudge({"a": inner}) if routed else inner)
    [judgement] = ranked(judge, [replace(rollout, completions=tuple(completions))], pairs=99, comparisons=9)
    assert sum(inner.calls) == 9 and {(a, b) for a in range(4) for b in (4, 5)} <= set(judgement.pairs)
    assert all(a < 4 or b >= 4 for a, b in judgement.pairs)


def test_a_stored_verdict_gives_the_same_pairs():
    [judgement] = ranked(Recording(), [group([3, 1, 4, 1, 5])], pairs=5)
    stored = _read_verdict(json.loads(json.dumps(asdict(judgement.verdict))))
    assert replace(judgement, verdict=stored).pairs == judgement.pairs and len(judgement.pairs) == 5


def test_a_run_keeps_to_its_comparisons(new_run, server):
    keys = ("sampling.num_samples=6", "sampling.pairs_per_prompt=3", "sampling.comparisons_per_prompt=8")
    [line] = new_run(judge=llm_judge(server), max_steps=1).set(*keys).train().metrics
    assert 4 < line["num_pairs"] <= 12 and 40 < line["judge/requests"] == len(server.requests) <= 4 * 8 * 2


@pytest.mark.parametrize("unreadable", range(8))
def test_a_completion_that_the_judge_refuses_has_no_score_and_takes_few_comparisons(unreadable):
    judge = Recording(lambda *both: Verdict("abstain") if unreadable in both else Verdict.from_scores(both))
    [judgement] = ranked(judge, [group(range(8))])
    assert sum(f"{unreadable} #{unreadable}" in both for both in judge.results) <= 2
    assert [index for index, score in enumerate(judgement.verdict.scores) if score is None] == [unreadable]
    assert judgement.pairs[0][0] - judgement.pairs[0][1] >= 5


def test_one_refused_prompt_costs_one_round_and_ends_no_run(server):
    server.answer = lambda question: chat("I can't help with that.")
    [judgement] = ranked(LLMPairwiseJudge("m", base_url=server.url), [group(range(50))])
    assert judgement.verdict.outcome == "abstain" and len(server.requests) == 50
