"""Worker processes for checks that can hang in ways that only killing them stops, as sympy and `re` can.

They are plain subprocesses. Unlike with multiprocessing, the caller's script is not imported again, so it
needs no `__main__` guard.
"""

import ctypes
import json
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from torchtune_judges.errors import RunError

MEMORY_BYTES = 2 * 2**30
PR_SET_PDEATHSIG = 1


class GaveUp(Exception):
    """A call ran out of time or memory."""


class Worker:
    """A module that runs `serve`, and the one thread that may call it. Linux ends it with that thread."""

    def __init__(self, module: str, role: str) -> None:
        self.module, self.role = module, role
        self.thread = ThreadPoolExecutor(1, "grader")
        self._process: Any = None

    def call(self, seconds: float, name: str, *args: str) -> Any:
        if self._process is None or self._process.poll() is not None:
            self._start()
        print(json.dumps([seconds, name, args]), file=self._process.stdin, flush=True)
        if reply := self._process.stdout.readline():
            return json.loads(reply)
        self._process.communicate()
        raise GaveUp

    def stop(self) -> None:
        self.thread.shutdown(cancel_futures=True)
        if self._process is not None:
            with self._process:  # which closes its pipes, and waits for it
                self._process.kill()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", self.module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        if not self._process.stdout.readline():
            raise RunError(f"The {self.role}'s process did not start. Its own error is printed above.")


W = TypeVar("W", bound=Worker)

_lock = threading.Lock()
_pools_by_process: dict[int, dict[Any, list[Any]]] = {}  # a forked child must not use its parent's


def shared_workers(make: Callable[[], list[W]]) -> list[W]:
    """Returns what `make` returned when this process first asked."""
    with _lock:
        pools = _pools_by_process.setdefault(os.getpid(), {})
        if make not in pools:
            pools[make] = make()
        return pools[make]


def stop_workers() -> None:
    """Stops this process's workers. A later check starts new ones."""
    with _lock:
        for pool in _pools_by_process.pop(os.getpid(), {}).values():
            for worker in pool:
                worker.stop()


def serve(calls: Mapping[str, Callable[..., Any]], warm_up: Callable[[], object]) -> None:
    """Answers one JSON line with another, and dies if a call takes too long."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    # With no handler the kernel ends the process, even inside one endless multiplication.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    logging.disable(logging.WARNING)
    replies, sys.stdout = sys.stdout, sys.stderr
    warm_up()
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        seconds, name, args = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            reply = json.dumps(calls[name](*args))
        except (MemoryError, RecursionError, OverflowError, ValueError):  # too large to hold or print
            return
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(reply, file=replies, flush=True)
