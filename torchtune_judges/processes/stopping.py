"""Turns SIGTERM, Ctrl-C or one process's error into a stop that all processes take at the same point."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch.distributed as dist

from torchtune_judges.errors import Diverged
from torchtune_judges.processes.failures import POLL_SECONDS, describe, exit_now, open_store
from torchtune_judges.processes.stops import Failed, Failure, Stopped
from torchtune_judges.processes.world import World
from torchtune_judges.timing import Stopwatch

SIGNALS = (signal.SIGTERM, signal.SIGINT)
END = b"\0"  # no signal has this number


class StopSignal:
    def __init__(self, world: World, timeout_seconds: float, clock: Stopwatch) -> None:
        self.world = world
        self.timeout_seconds = timeout_seconds
        self.clock = clock
        self._received = 0
        self._may_interrupt = False
        self._patient = False
        self._agreed = threading.Event()
        self._store = open_store() if world.size > 1 else None
        self._failure = ""  # as the store tells it

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handles the signals within this block. A `Failed` leaves it as the error that caused it."""
        self._agreed = threading.Event()
        handlers = ExitStack()
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            reader, writer = os.pipe()
            os.set_blocking(writer, False)
            timer = threading.Thread(target=self._enforce_timeout, args=[reader, self._agreed], daemon=True)
            timer.start()
            handlers.callback(os.close, writer)
            handlers.callback(timer.join)
            handlers.callback(os.write, writer, END)  # closing is not enough if a judge has forked
            handlers.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
            for number in SIGNALS:
                handlers.callback(signal.signal, number, signal.signal(number, self._handle))
        watch = threading.Thread(target=self._watch_for_failures, daemon=True)
        watch.start()
        error = None
        try:
            yield
        except Failed as failure:
            error = failure.error
        finally:
            self._agreed.set()
            watch.join()
            handlers.close()
        if error is not None:
            raise error

    @contextmanager
    def sharing_failures(self, is_sound: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Turns an error on this process into `Failed` on all, if the weights are still worth saving.

        The others' next collective call must then be `World.gather`, which is where they get the news.
        """
        try:
            try:
                yield
            except Exception as error:
                if isinstance(error, Diverged) or not is_sound():
                    raise
                self._may_interrupt = False
                if self._store is not None:
                    self._store.set("failure", describe(error).encode(errors="backslashreplace"))
                with suppress(Failed):
                    self.world.gather(Failure(describe(error)))
                raise Failed(error) from None
        except Failed:
            self._agreed.set()
            raise

    @contextmanager
    def abandonable(self) -> Iterator[None]:
        """Work that a stop ends at once. It must make no collective call, and change no lasting state."""
        with self.sharing_failures():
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
            raise KeyboardInterrupt
        self._received = self._received or number
        if self._may_interrupt:
            self._may_interrupt = False
            raise Stopped(self._received)

    def _watch_for_failures(self) -> None:
        """Another process's error ends a slow judge here as a signal would."""
        with suppress(dist.DistError):  # the store ends with its launcher
            while self._store is not None and not self._agreed.wait(POLL_SECONDS):
                if self._store.check(["failure"]):
                    self._failure = self._store.get("failure").decode()
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
                    return

    def _enforce_timeout(self, reader: int, agreed: threading.Event) -> None:
        """Python's handler cannot run while its thread is in a collective, but this pipe is written."""
        with open(reader, "rb", buffering=0) as pipe:
            while (byte := pipe.read(1)) != END:
                while byte[0] in SIGNALS and self.world.size > 1 and not agreed.wait(self.timeout_seconds):
                    if not self._patient:
                        print(
                            f"\n{self._failure}\nNot all processes answered within "
                            f"{self.timeout_seconds:g} s (stop_timeout_seconds), so the last checkpoint "
                            "stands.",
                            file=sys.stderr,
                        )
                        exit_now(1 if self._failure else 128 + byte[0])
