import pytest

from torchtune_judges import PriorityPairwiseJudge, Verdict, VotePairwiseJudge
from torchtune_judges.errors import InputError
from torchtune_judges.records import Rollout

VERDICTS = {"0": Verdict("pair", 0), "1": Verdict("pair", 1), "t": Verdict("tie"), "a": Verdict("abstain")}


class Fixed:
    def __init__(self, code):
        self.code, self.asked = code, 0

    def compare(self, rollouts):
        self.asked += len(rollouts)
        return [VERDICTS[self.code]] * len(rollouts)


def decide(kind, codes, **keys):
    judges = {name: Fixed(code) for name, code in zip("xyz", codes, strict=True)}
    [verdict] = kind(judges, **keys).compare([Rollout.from_texts("p", ["a", "b"], {})])
    return str(verdict.winner) if verdict.outcome == "pair" else verdict.outcome[0], verdict, judges


@pytest.mark.parametrize(
    ("codes", "expected"), [("001", "0"), ("011", "t"), ("a1t", "1"), ("aat", "t"), ("aaa", "a")]
)
def test_a_vote_goes_by_weight(codes, expected):
    assert decide(VotePairwiseJudge, codes, weights={"x": 2})[0] == expected


def test_a_votes_confidence_is_the_winners_share():
    assert decide(VotePairwiseJudge, "001", weights={"x": 2})[1].confidence == 0.75
    with pytest.raises(InputError, match=r"weights\.w: no such judge"):
        decide(VotePairwiseJudge, "001", weights={"w": 2})


@pytest.mark.parametrize(
    ("codes", "expected", "asked"),
    [("100", "1", 1), ("t10", "1", 2), ("at0", "0", 3), ("ata", "t", 3), ("aaa", "a", 3)],
)
def test_the_next_judge_is_asked_only_to_break_a_tie(codes, expected, asked):
    result, _, judges = decide(PriorityPairwiseJudge, codes)
    assert (result, sum(judge.asked for judge in judges.values())) == (expected, asked)


def test_right_first_then_shorter_from_blocks():
    right = {
        "_component_": "torchtune_judges.RewardPairwiseJudge",
        "rewards": {"ok": "torchtune_judges.rewards.accuracy_reward"},
    }
    judge = PriorityPairwiseJudge(
        {"right": right, "short": {"_component_": "torchtune_judges.LengthPairwiseJudge"}}
    )
    pairs = [["5", r"\boxed{4}"], [r"\boxed{4}", "4"], [r"\boxed{4}", "5"]]
    verdicts = judge.compare([Rollout.from_texts("p", texts, {"solution": 4}) for texts in pairs])
    assert [verdict.winner for verdict in verdicts] == [1, 1, 0]
    assert verdicts[0].rewards == {"right/ok": [0.0, 1.0]} and list(judge.required_columns) == ["solution"]
