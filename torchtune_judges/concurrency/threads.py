"""Starts judges' threads, and tracks the calls in progress so that no CUDA graph is captured meanwhile."""

import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

MAX_THREADS = 32

LONGEST_WAIT = 600  # seconds. A call that an earlier run in this process abandoned may never end.

_changed = threading.Condition()
_calls: list[int] = []  # the thread id of each call in progress


def no_grad() -> AbstractContextManager[Any]:
    """Turns autograd off in this thread, without loading torch for a judge that has no use for it."""
    torch = sys.modules.get("torch")
    return torch.no_grad() if torch else nullcontext()


def uses_gpu() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.cuda.is_initialized()


def thread_pool(size: int = MAX_THREADS) -> ThreadPoolExecutor:
    """Returns a pool whose threads use the caller's GPU. By default they would use GPU 0 on every rank."""
    if not uses_gpu():
        return ThreadPoolExecutor(size, "judge")
    cuda = sys.modules["torch"].cuda
    return ThreadPoolExecutor(size, "judge", cuda.set_device, (cuda.current_device(),))


@contextmanager
def judging() -> Iterator[None]:
    """Marks a judge's call as in progress, for `judges_paused`."""
    with _changed:
        _calls.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _calls.remove(threading.get_ident())
            _changed.notify_all()


@contextmanager
def judges_paused() -> Iterator[None]:
    """Waits until no other thread is judging, and lets none begin within this block.

    A judge may draw random numbers on the GPU, or wait for it. Either can break a CUDA graph's capture.
    """
    with _changed:
        _changed.wait_for(lambda: set(_calls) <= {threading.get_ident()}, LONGEST_WAIT)
        yield
