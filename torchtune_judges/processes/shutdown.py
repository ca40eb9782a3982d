"""Ends all ranks together: on a signal, on one rank's error, or when a rank dies.

A rank may be deep in a slow judge or stuck in NCCL, so each has threads that can end it from outside.
"""

import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from torchtune_judges.errors import Diverged, InputError, RunError, printable
from torchtune_judges.processes.timing import PhaseTimer
from torchtune_judges.processes.world import Failed, Failure, Stopped, World

POLL_SECONDS = 0.5

SIGNALS = (signal.SIGTERM, signal.SIGINT)
END = b"\0"  # no signal has this number


def exit_now(status: int) -> NoReturn:
    """Exits without waiting for threads, which may be in a judge that hangs."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def open_store() -> Any:
    """Returns torchrun's store, which answers even while ranks are busy, or None without torchrun."""
    if "RANK" not in os.environ:
        return None
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"torchtune_judges/{attempt}", next(dist.rendezvous("env://"))[0])


def describe(error: BaseException) -> str:
    """Formats an error: only the message for our own errors, and the traceback for any other."""
    if isinstance(error, InputError | RunError):
        return str(error)
    return printable("".join(traceback.format_exception(error)).rstrip())


class FailureMonitor:
    """Ends all ranks when one fails. The first to register in torchrun's store prints the error."""

    def __init__(self) -> None:
        self._store = open_store()
        self._heartbeat: Any = None
        self._done = threading.Event()
        self._threads: list[threading.Thread] = []
        self.rank, self.size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if self._store is not None:
            self._start(self._watch_store)

    def _start(self, target: Any) -> None:
        self._threads.append(threading.Thread(target=target, daemon=True))
        self._threads[-1].start()

    def start_heartbeat(self) -> None:
        """Watches an idle connection to the neighbouring rank, since a killed rank reports nothing."""
        if self.size > 1:
            self._heartbeat = dist.new_group(backend="gloo", timeout=timedelta(days=3650))
            self._start(self._watch_neighbour)

    def close(self) -> None:
        """Stops monitoring. Every rank must call this."""
        self._done.set()
        if self._heartbeat is not None:
            dist.send(torch.zeros(1, dtype=torch.uint8), (self.rank + 1) % self.size, self._heartbeat)
        for thread in self._threads:
            thread.join()

    def fail(self, error: BaseException) -> NoReturn:
        if isinstance(error, KeyboardInterrupt):
            exit_now(130)
        if isinstance(error, InputError | RunError):
            self._report(f"Error: {error}")
        if self.size > 1:
            # This may be a collective that broke because another rank died. Let that be reported first.
            time.sleep(2 * POLL_SECONDS)
        self._report(describe(error))

    def _report(self, message: str) -> NoReturn:
        try:
            if self._store is not None and self._store.add("failures", 1) > 1:
                time.sleep(5)  # `_watch_store` ends this rank sooner, once the first rank has reported
                exit_now(1)
            self._done.set()
            print(f"\n{message}", file=sys.stderr, flush=True)
            if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
                # torchrun shows the earliest of these files as the Root Cause.
                details = {"py_callstack": message, "timestamp": str(int(time.time()) - 1)}
                Path(path).write_text(json.dumps({"message": {"message": message, "extraInfo": details}}))
            if self._store is not None:
                self._store.set("reported", "1")
        finally:
            exit_now(1)

    def _watch_store(self) -> None:
        with suppress(dist.DistError):  # the store ends with its launcher, and so must this process
            while not self._store.check(["reported"]):
                if self._done.wait(POLL_SECONDS):
                    return
        time.sleep(POLL_SECONDS)
        exit_now(1)

    def _watch_neighbour(self) -> None:
        neighbour = (self.rank - 1) % self.size
        try:
            dist.recv(torch.zeros(1, dtype=torch.uint8), neighbour, self._heartbeat)
        except RuntimeError:
            self._report(f"Error: rank {neighbour} exited unexpectedly. Was it killed, or out of memory?")


class StopSignal:
    def __init__(self, world: World, timeout_seconds: float, clock: PhaseTimer) -> None:
        self.world = world
        self.timeout_seconds = timeout_seconds
        self.clock = clock
        self._received = 0
        self._may_interrupt = False
        self._timeout_suspended = False
        self._agreed = threading.Event()
        self._store = open_store() if world.size > 1 else None
        self._failure = ""  # a rank's error, as read from the store

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handles SIGTERM and SIGINT within this block, and re-raises a `Failed` as its original error."""
        self._agreed = threading.Event()
        handlers = ExitStack()
        if threading.current_thread() is threading.main_thread():  # only it may handle signals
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
        """Turns an error on this rank into `Failed` on all ranks, if the weights are still worth saving.

        The other ranks' next collective call must be `World.gather`, where they learn of the error.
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
    def interruptible(self) -> Iterator[None]:
        """Wraps work that a stop interrupts. It must make no collective call and change no lasting state."""
        with self.sharing_failures():
            self.check()
            with suppress(Stopped):
                self._may_interrupt = True
                yield
                self._may_interrupt = False
            self.check()

    @contextmanager
    def no_timeout(self) -> Iterator[None]:
        """Wraps work that all ranks do together, and that the stop time-out must not interrupt."""
        self._timeout_suspended = True
        yield
        self._timeout_suspended = False

    def check(self) -> None:
        """Raises `Stopped` on all ranks if any has received a signal. Every rank must call this."""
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
        """Sends this rank SIGTERM when any rank reports an error, so that a slow judge is interrupted."""
        with suppress(dist.DistError):  # the store ends with its launcher
            while self._store is not None and not self._agreed.wait(POLL_SECONDS):
                if self._store.check(["failure"]):
                    self._failure = self._store.get("failure").decode()
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
                    return

    def _enforce_timeout(self, reader: int, agreed: threading.Event) -> None:
        """Exits if ranks do not stop in time. It reads a pipe, as a collective blocks Python's handlers."""
        with open(reader, "rb", buffering=0) as pipe:
            while (byte := pipe.read(1)) != END:
                while byte[0] in SIGNALS and self.world.size > 1 and not agreed.wait(self.timeout_seconds):
                    if not self._timeout_suspended:
                        print(
                            f"\n{self._failure}\nNot all ranks answered within "
                            f"{self.timeout_seconds:g} s (stop_timeout_seconds), so the last checkpoint "
                            "stands.",
                            file=sys.stderr,
                        )
                        exit_now(1 if self._failure else 128 + byte[0])
