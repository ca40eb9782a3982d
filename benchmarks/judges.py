"""Judges for timing."""

import threading
import time


class Slow:
    """Like a server that takes one request at a time, and `seconds` for each."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.busy = threading.Lock()

    def judge(self, prompt: str, candidates: list[str]) -> int:
        with self.busy:
            time.sleep(self.seconds)
        return 0


class SlowBatch:
    """Takes `seconds` for a batch, however large."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def judge_all(self, prompts: list[str], completions: list[list[str]]) -> list[int]:
        time.sleep(self.seconds)
        return [0] * len(prompts)
