"""Judges for timing."""

import threading
import time
from collections.abc import Sequence

from torchtune_judges import Verdict
from torchtune_judges.records import Rollout


class FirstWins:
    """Never ties, so every pair is trained on, as in the peers."""

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        return [Verdict("pair", 0) for _ in rollouts]


class Slow:
    """Like a server that takes one request at a time, and `seconds` for each."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.busy = threading.Lock()

    def judge(self, prompt: str, candidates: list[str]) -> int:
        with self.busy:
            time.sleep(self.seconds)
        return 0
