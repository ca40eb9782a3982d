"""Ends all processes when one fails, and reports the cause once.

The others may be deep in a slow judge or stuck in NCCL, so each has threads that can end it from outside.
"""

import json
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from torchtune_judges.errors import InputError, RunError, printable

POLL_SECONDS = 0.5


def exit_now(status: int) -> NoReturn:
    """Exits without waiting for threads, which may be in a judge that hangs."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def open_store() -> Any:
    """torchrun's store, which works whatever the processes are busy with. None without torchrun."""
    if "RANK" not in os.environ:
        return None
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"torchtune_judges/{attempt}", next(dist.rendezvous("env://"))[0])


def describe(error: BaseException) -> str:
    """Our own errors say all that is needed. Any other comes with its traceback."""
    if isinstance(error, InputError | RunError):
        return str(error)
    return printable("".join(traceback.format_exception(error)).rstrip())


class FailureWatch:
    """The first process to count itself in torchrun's store reports. The rest see that, and leave quietly."""

    def __init__(self) -> None:
        self._store = open_store()
        self._lifeline: Any = None
        self._done = threading.Event()
        self._threads: list[threading.Thread] = []
        self.rank, self.size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if self._store is not None:
            self._start(self._watch_store)

    def _start(self, target: Any) -> None:
        self._threads.append(threading.Thread(target=target, daemon=True))
        self._threads[-1].start()

    def hold_lifeline(self) -> None:
        """A killed process reports nothing, so each one listens on an idle connection to its neighbour."""
        if self.size > 1:
            self._lifeline = dist.new_group(backend="gloo", timeout=timedelta(days=3650))
            self._start(self._watch_neighbour)

    def stand_down(self) -> None:
        """Ends the watch. Every process must call this."""
        self._done.set()
        if self._lifeline is not None:
            dist.send(torch.zeros(1, dtype=torch.uint8), (self.rank + 1) % self.size, self._lifeline)
        for thread in self._threads:
            thread.join()

    def fail(self, error: BaseException) -> NoReturn:
        if isinstance(error, KeyboardInterrupt):
            exit_now(130)
        if isinstance(error, InputError | RunError):
            self._report(f"Error: {error}")
        if self.size > 1:
            # This may be a collective that broke because another process died. Let that be reported first.
            time.sleep(2 * POLL_SECONDS)
        self._report(describe(error))

    def _report(self, message: str) -> NoReturn:
        try:
            if self._store is not None and self._store.add("failures", 1) > 1:
                time.sleep(5)  # `_watch_store` ends this process sooner, once the first one has reported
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
            dist.recv(torch.zeros(1, dtype=torch.uint8), neighbour, self._lifeline)
        except RuntimeError:
            self._report(f"Error: process {neighbour} ended without a word. Was it killed, or out of memory?")
