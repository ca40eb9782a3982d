import random

import pytest

from tests.support.judging import preferring_finished
from torchtune_judges import LengthPairwiseJudge, RewardPairwiseJudge, Verdict
from torchtune_judges.judges import judge_rollouts
from torchtune_judges.records import Completion, Rollout
from torchtune_judges.reporting.pair_log import pair_line


class Larger:
    calls = 0

    def compare(self, rollouts):
        self.calls += len(rollouts)
        assert all(len(rollout.completions) == 2 for rollout in rollouts)
        return [Verdict.from_scores([int(text) for text in rollout.texts]) for rollout in rollouts]


@pytest.mark.parametrize("size", range(2, 12))
def test_a_knockout_finds_the_best_and_the_worst_in_linear_time(size):
    rng, judge = random.Random(size), Larger()
    groups = [[rng.randint(0, top) for _ in range(size)] for top in (0, 1, 3, 99) for _ in range(25)]
    judgements = judge_rollouts(judge, [Rollout.from_texts("p", list(map(str, g)), {}) for g in groups])
    assert judge.calls <= 1.5 * size * len(groups)
    for group, judgement in zip(groups, judgements, strict=True):
        line = pair_line(1, judgement)
        assert (line["outcome"] == "tie") == (max(group) == min(group))
        if line["outcome"] == "pair":
            assert line["scores"] == [int(line["chosen"]), int(line["rejected"])] == [max(group), min(group)]


def test_a_scoring_judge_scores_each_completion_once():
    seen = []
    judge = RewardPairwiseJudge({"n": lambda completions: seen.extend(completions) or [2, 1, 9, 5]})
    [judgement] = judge_rollouts(judge, [Rollout.from_texts("p", list("abcd"), {})])
    assert (judgement.chosen.text, judgement.rejected.text, len(seen)) == ("c", "b", 4)


def test_the_best_finished_completion_beats_the_worst_unfinished_one():
    completions = [
        Completion("x" * n, finish_reason=r)
        for n, r in [(1, "stop"), (9, "length"), (2, "stop"), (5, "length")]
    ]
    rollout = Rollout(Rollout.from_texts("p", [], {}).prompt, tuple(completions))
    assert judge_rollouts(preferring_finished(LengthPairwiseJudge("longer")), [rollout])[0].verdict.order == (
        2,
        3,
    )
