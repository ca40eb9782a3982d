"""A judge that goes by length alone."""

from collections.abc import Sequence

from torchtune_judges.errors import InputError
from torchtune_judges.judges.base import BaseJudge
from torchtune_judges.judges.protocol import Verdict
from torchtune_judges.records import Completion, Rollout


class LengthPairwiseJudge(BaseJudge):
    """Prefers the "shorter" or the "longer" completion, in "characters" or in sampled "tokens".

    >>> LengthPairwiseJudge("shorter").judge("Capital of France?", ["It is Paris.", "Paris."])
    1
    """

    ranks_many = True
    reward_names = ()

    def __init__(self, objective: str = "shorter", rank: int = 0, unit: str = "characters") -> None:
        super().__init__(rank)
        if objective not in ("shorter", "longer"):
            raise InputError(f'objective must be "shorter" or "longer", got {objective!r}.')
        if unit not in ("characters", "tokens"):
            raise InputError(f'unit must be "characters" or "tokens", got {unit!r}.')
        self.objective = objective
        self.unit = unit

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        sign = 1 if self.objective == "longer" else -1
        return [Verdict.from_scores([sign * self._length(c) for c in r.completions]) for r in rollouts]

    def _length(self, completion: Completion) -> int:
        if self.unit == "characters":
            return completion.num_characters
        if completion.text and not completion.token_ids:
            raise InputError(
                'unit "tokens" counts sampled ids, which a plain text lacks. '
                'Use unit "characters", or pass completion_ids, a list per candidate.'
            )
        return len(completion.token_ids)
