"""Times the phases of a step."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")


class PhaseTimer:
    """Times named phases. A phase inside another is not counted twice."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._own_thread = threading.get_ident()
        self.restart()

    def restart(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._start = self._mark = time.perf_counter()
        self._current = "other"

    def _switch(self, name: str) -> str:
        if threading.get_ident() != self._own_thread:  # background work does not count toward the step
            return name
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        now = time.perf_counter()
        self._seconds[self._current] += now - self._mark
        previous, self._current, self._mark = self._current, name, now
        return previous

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._switch(name)
        yield
        self._switch(outer)

    def each(self, name: str, items: Iterable[T]) -> Iterator[T]:
        """Yields the items, and times producing them but not the caller's work in between."""
        outer = self._switch(name)
        for item in items:
            self._switch(outer)
            yield item
            self._switch(name)
        self._switch(outer)

    def read(self) -> dict[str, float]:
        """Returns the seconds since `restart`, in total and by phase."""
        self._switch(self._current)
        phases = {f"seconds/{name}": seconds for name, seconds in self._seconds.items()}
        return {"step_seconds": self._mark - self._start, **phases}
