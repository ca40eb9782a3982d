"""Awaits a user's coroutines from ordinary threads."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Awaitable
from typing import Any

_STARTING = threading.Lock()


def await_if_needed(value: Any, timeout: float | None = None, loop_name: str = "tools") -> Any:
    """Returns the value, awaiting it first if it is awaitable. The wait is cancelled after `timeout`."""
    if not inspect.isawaitable(value):
        return value
    with _STARTING:
        loop = _event_loop(loop_name)
    return asyncio.run_coroutine_threadsafe(asyncio.wait_for(_caught(value), timeout), loop).result()


async def _caught(value: Awaitable[Any]) -> Any:
    try:
        return await value
    except SystemExit as error:  # it would end the loop
        raise RuntimeError(f"exit({error})") from None


@functools.cache
def _event_loop(name: str) -> asyncio.AbstractEventLoop:
    """Returns a loop that lasts, since an async client or a semaphore works only in its first loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=name, daemon=True).start()
    return loop
