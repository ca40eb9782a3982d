"""Counts, paces and caps one rank's requests to hosted models."""

import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager

from torchtune_judges.errors import BudgetSpent
from torchtune_judges.hosted.usage import UNITS_PER_COST, Usage, describe_cost

log = logging.getLogger(__name__)

COARSE_UNITS = 1000  # ranks share their cost in this many units, so that it fits in 64 bits
POLL_SECONDS = 0.2
QUIET_SECONDS = 2.0
# How long a stop waits for the answers in flight. torchrun kills its workers 30 seconds after a signal.
SECONDS_AFTER_A_SIGNAL, SECONDS_AFTER_AN_ERROR = 15.0, 120.0


class Budget:
    """What all of a run's clients share. A client outside a run has one of its own."""

    def __init__(self, max_cost: float | None, rates: Mapping[str, float], ranks: int = 1) -> None:
        self.max_cost = max_cost
        self.rates = rates  # requests a minute, by address
        self.ranks = ranks  # each gets an equal share of a rate limit
        self.spent_before = Usage()  # by all ranks, before a resume
        self.add_to_total: Callable[[int], int] | None = None  # adds to all ranks' cost, and returns the sum
        self.record: Callable[[int, Usage], None] | None = None  # stores a request's step and usage
        self.step = 0  # new requests count towards this step
        self.paid = Usage()  # by this rank, since it started
        self.saved = Usage()  # what its answers from the cache would have cost
        self.answers: Counter[str] = Counter()  # of both kinds, by address
        self._untaken: dict[int, Usage] = defaultdict(Usage)
        self._next_request: dict[str, float] = defaultdict(float)  # by address
        self._in_flight = 0
        self._is_closed = False
        self._changed = threading.Condition()

    @contextmanager
    def in_flight(self) -> Iterator[None]:
        """Wraps a question, until its answer is stored. `close` waits for it."""
        with self._changed:
            self._in_flight += 1
        try:
            yield
        finally:
            with self._changed:
                self._in_flight -= 1
                self._changed.notify_all()

    def wait_for_turn(self, address: str, abandoned: threading.Event) -> None:
        """Returns once a request may be sent. Raises at `max_cost`."""
        wait = 0.0
        while self.pause(wait, abandoned):
            with self._changed:
                self._check_cost()
                if (wait := self._next_request[address] - time.monotonic()) <= 0:
                    # Evenly spaced requests also keep to a service that enforces its limit second by second.
                    gap = 60 * self.ranks / self.rates[address] if address in self.rates else 0
                    self._next_request[address] = time.monotonic() + gap
                    return
        raise CancelledError

    def pause(self, seconds: float, abandoned: threading.Event) -> bool:
        """Sleeps, and returns whether the answer is still wanted. It wakes early once it is not."""
        end = time.monotonic() + seconds
        while not (self._is_closed or abandoned.is_set()) and (left := end - time.monotonic()) > 0:
            abandoned.wait(min(left, POLL_SECONDS))
        return not (self._is_closed or abandoned.is_set())

    def _check_cost(self) -> None:
        if self.max_cost is None:
            return
        new = self.add_to_total(0) * COARSE_UNITS if self.add_to_total else self.paid.cost_units
        if (spent := self.spent_before.cost_units + new) >= round(self.max_cost * UNITS_PER_COST):
            raise BudgetSpent(
                f"The cost has reached {describe_cost(spent / UNITS_PER_COST)}, and max_cost is "
                f"{self.max_cost:g}. Raise it to go on. No answer is lost from the cache."
            )

    def pay(self, address: str, usage: Usage) -> None:
        with self._changed:
            self.answers[address] += 1
            self.paid += usage
            self._untaken[self.step] += usage
            if self.add_to_total is not None:
                self.add_to_total(-(-usage.cost_units // COARSE_UNITS))
            if self.record is not None:
                self.record(self.step, usage)

    def save(self, address: str, usage: Usage) -> None:
        with self._changed:
            self.answers[address] += 1
            self.saved += usage

    def carry_over(self, step: int, usage: Usage) -> None:
        """Has `take` report what was paid for this step before a resume."""
        self._untaken[step] += usage

    def take(self, step: int) -> Usage:
        """Returns what has been paid for the steps up to this one, and has not been taken before."""
        with self._changed:
            return sum((self._untaken.pop(one) for one in list(self._untaken) if one <= step), Usage())

    def close(self, timeout: float = SECONDS_AFTER_AN_ERROR) -> None:
        """Lets no request start, and waits for those in flight, whose answers are being paid for."""
        with self._changed:
            if self._is_closed:
                return
            self._is_closed = True
            if self._changed.wait_for(lambda: not self._in_flight, min(timeout, QUIET_SECONDS)):
                return
            log.warning(
                f"Waiting up to {timeout:.0f} s for {self._in_flight} answers that are being paid for."
            )
            if not self._changed.wait_for(lambda: not self._in_flight, timeout - QUIET_SECONDS):
                log.warning(f"Warning: {self._in_flight} answers did not come, and are not counted.")
