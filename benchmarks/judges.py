"""Judges for timing."""

from collections.abc import Sequence

from torchtune_judges import Verdict
from torchtune_judges.records import Rollout


class FirstWins:
    """Never ties, so every pair is trained on, as in the peers."""

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        return [Verdict("pair", 0) for _ in rollouts]
