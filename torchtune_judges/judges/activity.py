"""Knows whether a judge is at work in any thread, so that a CUDA graph is never captured meanwhile.

A judge may draw random numbers on the GPU, or wait for it. Either can break another thread's capture.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

LONGEST_WAIT = 600  # seconds. A call that an earlier run in this process abandoned may never end.

_changed = threading.Condition()
_calls: list[int] = []  # the thread of each one in progress


@contextmanager
def judging() -> Iterator[None]:
    """Encloses a call of a judge."""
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
    """Waits until no other thread is judging, and lets none begin within this block."""
    with _changed:
        _changed.wait_for(lambda: set(_calls) <= {threading.get_ident()}, LONGEST_WAIT)
        yield
