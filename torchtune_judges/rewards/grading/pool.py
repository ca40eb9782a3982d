"""Spreads the grading over worker processes, and remembers their grades."""

import itertools
import logging
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Any

from torchtune_judges.concurrency.workers import GaveUp, Worker, shared_workers
from torchtune_judges.errors import InputError

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 5.0
WORKERS_VARIABLE = "TORCHTUNE_JUDGES_GRADERS"


@dataclass(frozen=True)
class Grade:
    gold: str | None  # as it was read; None if it has no readable answer
    answer: str | None = None
    correct: bool = False
    gave_up: bool = False  # out of time or memory


class _Worker(Worker):
    given_up = itertools.count(1)

    def __init__(self) -> None:
        super().__init__("torchtune_judges.rewards.grading.grader", "math grader")
        self.grade = lru_cache(maxsize=4096)(self._grade)
        self._show_gold = lru_cache(maxsize=65536)(self._read_gold)

    def _read_gold(self, gold: str) -> Grade:
        try:
            return Grade(self._call("show_gold", gold))
        except GaveUp:
            return Grade(None, gave_up=True)

    def _grade(self, gold: str, completion: str) -> Grade:
        if (read := self._show_gold(gold)).gold is None:
            return read
        try:
            correct, answer = self._call("grade", gold, completion)
        except GaveUp:
            return Grade(read.gold, gave_up=True)
        return Grade(read.gold, answer, correct)

    def _call(self, name: str, *args: str) -> Any:
        try:
            return self.call(TIMEOUT_SECONDS, name, *args)
        except GaveUp:
            log.warning(
                f"The math grader gave up on {args[-1][-80:]!r} ({next(self.given_up)} so far): it needs "
                f"over {TIMEOUT_SECONDS:g} s or too much memory. Such an answer scores 0, and such a gold "
                "gives None."
            )
            raise


def _new_workers() -> list[_Worker]:
    count = os.environ.get(WORKERS_VARIABLE, str(min(4, os.cpu_count() or 1)))
    if not count.isdigit() or not int(count):
        raise InputError(f"{WORKERS_VARIABLE} must be a whole number of at least 1, got {count!r}.")
    return [_Worker() for _ in range(int(count))]


def _gold_text(cell: Any) -> str:
    """Returns a cell as text, or "" if the cell cannot hold a single answer."""
    if isinstance(cell, list | tuple) and len(cell) == 1:
        return _gold_text(cell[0])
    if isinstance(cell, bool | str):
        return str(cell)
    if isinstance(cell, Real | Decimal):
        return str(cell) if "/" in str(cell) else f"{Decimal(str(cell)):f}"
    return ""


def grade_all(golds: Sequence[Any], completions: Sequence[str]) -> list[Grade]:
    """Grades completions, from any thread. A gold always goes to the same worker, so it is parsed once."""
    workers, futures = shared_workers(_new_workers), []
    for gold, completion in zip(map(_gold_text, golds), completions, strict=True):
        worker = workers[zlib.crc32(gold.encode(errors="replace")) % len(workers)]
        futures.append(worker.thread.submit(worker.grade, gold, completion))
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()
