"""`HumanPairwiseJudge`, a person at the terminal."""

from torchtune_judges.errors import InputError
from torchtune_judges.judges.protocol import Verdict
from torchtune_judges.records import Rollout

ONLY_AS_TEACHER = (
    "HumanPairwiseJudge works only as the `teacher` of a LearnedPairwiseJudge, which keeps each answer and "
    "limits their number. To label outside a run, use `torchtune-judges label`."
)


class HumanPairwiseJudge:
    """A teacher for `LearnedPairwiseJudge`. The run puts its questions to a person, in rank 0's terminal."""

    reward_names = ()

    def compare(self, rollouts: list[Rollout]) -> list[Verdict]:
        raise InputError(ONLY_AS_TEACHER)
