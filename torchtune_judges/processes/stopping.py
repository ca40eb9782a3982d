"""Turns SIGTERM and Ctrl-C into a stop that all processes take at the same point."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torchtune_judges.processes.failures import exit_now
from torchtune_judges.processes.world import World
from torchtune_judges.timing import Stopwatch

SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Stopped(BaseException):
    """Raised on every process at once. A judge's `except Exception` does not catch it."""

    def __init__(self, number: int) -> None:
        self.signal = number


class StopSignal:
    def __init__(self, world: World, timeout_seconds: float, clock: Stopwatch) -> None:
        self.world = world
        self.timeout_seconds = timeout_seconds
        self.clock = clock
        self._received = 0
        self._may_interrupt = False
        self._patient = False
        self._agreed = threading.Event()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handles the signals within this block."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        old_writer = signal.set_wakeup_fd(writer)
        old_handlers = [signal.signal(number, self._handle) for number in SIGNALS]
        threading.Thread(target=self._enforce_timeout, args=[reader], daemon=True).start()
        try:
            yield
        finally:
            for number, handler in zip(SIGNALS, old_handlers, strict=True):
                signal.signal(number, handler)
            signal.set_wakeup_fd(old_writer)
            os.close(writer)
            self._agreed.set()

    @contextmanager
    def abandonable(self) -> Iterator[None]:
        """Work that a signal ends at once. It must make no collective call, and change no lasting state."""
        self.check()
        with suppress(Stopped):
            self._may_interrupt = True
            yield
            self._may_interrupt = False
        self.check()

    @contextmanager
    def patience(self) -> Iterator[None]:
        """Work that all processes are in together, and that the time-out must not cut short."""
        self._patient = True
        yield
        self._patient = False

    def check(self) -> None:
        """Raises `Stopped` everywhere if any process has had a signal. Every process must call this."""
        with self.clock.phase("wait"):
            number = max(self.world.gather(self._received))
        if number:
            self._agreed.set()
            raise Stopped(number)

    def _handle(self, number: int, frame: Any) -> None:
        if number == self._received == signal.SIGINT and self.world.size == 1:  # a second Ctrl-C
            exit_now(128 + number)
        self._received = self._received or number
        if self._may_interrupt:
            self._may_interrupt = False
            raise Stopped(self._received)

    def _enforce_timeout(self, reader: int) -> None:
        """Python's handler cannot run while its thread is in a collective, but this pipe is written."""
        with open(reader, "rb", buffering=0) as pipe:
            while byte := pipe.read(1):
                while (
                    byte[0] in SIGNALS and self.world.size > 1 and not self._agreed.wait(self.timeout_seconds)
                ):
                    if not self._patient:
                        print(
                            f"\nNot all processes answered within {self.timeout_seconds:g} s "
                            "(stop_timeout_seconds), so the last checkpoint stands.",
                            file=sys.stderr,
                        )
                        exit_now(128 + byte[0])
