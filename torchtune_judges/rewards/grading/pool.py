"""Grades in worker processes, because sympy can hang in ways that only killing its process stops.

Workers are plain subprocesses. Unlike with multiprocessing, the caller's script is not imported again, so it
needs no `__main__` guard.
"""

import itertools
import json
import logging
import os
import subprocess
import sys
import threading
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Any

from torchtune_judges.errors import InputError, RunError

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 5.0
WORKERS_VARIABLE = "TORCHTUNE_JUDGES_GRADERS"


@dataclass(frozen=True)
class Grade:
    gold: str | None  # as it was read; None if it has no readable answer
    answer: str | None = None
    correct: bool = False
    gave_up: bool = False  # out of time or memory


class _GaveUp(Exception):
    pass


class _Worker:
    """A process, and the one thread that talks to it. Linux ends the process when that thread ends."""

    given_up = itertools.count(1)

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "grader")
        self.grade = lru_cache(maxsize=4096)(self._grade)
        self._show_gold = lru_cache(maxsize=65536)(self._read_gold)
        self._process: Any = None

    def _read_gold(self, gold: str) -> Grade:
        try:
            return Grade(self._call("show_gold", gold))
        except _GaveUp:
            return Grade(None, gave_up=True)

    def _grade(self, gold: str, completion: str) -> Grade:
        if (read := self._show_gold(gold)).gold is None:
            return read
        try:
            correct, answer = self._call("grade", gold, completion)
        except _GaveUp:
            return Grade(read.gold, gave_up=True)
        return Grade(read.gold, answer, correct)

    def _call(self, name: str, *args: str) -> Any:
        if self._process is None or self._process.poll() is not None:
            self._start()
        print(json.dumps([TIMEOUT_SECONDS, name, args]), file=self._process.stdin, flush=True)
        if reply := self._process.stdout.readline():
            return json.loads(reply)
        self._process.communicate()
        log.warning(
            f"The math grader gave up on {args[-1][-80:]!r} ({next(self.given_up)} so far): it needs over "
            f"{TIMEOUT_SECONDS:g} s or too much memory. Such an answer scores 0, and such a gold gives None."
        )
        raise _GaveUp

    def stop(self) -> None:
        self.thread.shutdown(cancel_futures=True)
        if self._process is not None:
            with self._process:  # which closes its pipes, and waits for it
                self._process.kill()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "torchtune_judges.rewards.grading.grader"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        if not self._process.stdout.readline():
            raise RunError("The math grader's process did not start. Its own error is printed above.")


_lock = threading.Lock()
_workers_by_process: dict[int, list[_Worker]] = {}  # a forked child must not use its parent's


def _workers() -> list[_Worker]:
    with _lock:
        if os.getpid() not in _workers_by_process:
            count = os.environ.get(WORKERS_VARIABLE, str(min(4, os.cpu_count() or 1)))
            if not count.isdigit() or not int(count):
                raise InputError(f"{WORKERS_VARIABLE} must be a whole number of at least 1, got {count!r}.")
            _workers_by_process[os.getpid()] = [_Worker() for _ in range(int(count))]
        return _workers_by_process[os.getpid()]


def stop_workers() -> None:
    """Stops this process's workers. The next call to `grade_all` starts new ones."""
    with _lock:
        for worker in _workers_by_process.pop(os.getpid(), []):
            worker.stop()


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
    workers, futures = _workers(), []
    for gold, completion in zip(map(_gold_text, golds), completions, strict=True):
        worker = workers[zlib.crc32(gold.encode(errors="replace")) % len(workers)]
        futures.append(worker.thread.submit(worker.grade, gold, completion))
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()
