from tests.support.judging import preferring_finished
from torchtune_judges import LengthPairwiseJudge, RewardPairwiseJudge
from torchtune_judges.judges import judge_rollouts
from torchtune_judges.records import Completion, Rollout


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
