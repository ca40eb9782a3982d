"""Runs user functions, synchronous or async, so that one that hangs blocks nothing else."""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

from torchtune_judges.concurrency.event_loop import await_if_needed

T = TypeVar("T")


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Runs a function in a daemon thread, since a pool's thread would keep the process from exiting."""
    future: Future[T] = Future()
    threading.Thread(target=_settle, args=(future, function), name="episode", daemon=True).start()
    return future


def _settle(future: Future[T], function: Callable[[], T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


class CallThread:
    """Runs calls one after another in a single thread, as database connections and the like require."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.is_busy = False
        self._calls: SimpleQueue[Any] | None = None

    def call(self, name: str, function: Callable[[], Any]) -> Any:
        """Returns the awaited result. After a time-out, a synchronous call keeps running and is ignored."""
        if (calls := self._calls) is None:
            calls = self._calls = SimpleQueue()
            in_thread(functools.partial(_serve, calls))
        future: Future[Any] = Future()
        # A little longer than the wait, so that it is always the wait that reports a time-out.
        calls.put((future, lambda: await_if_needed(function(), self.seconds + 0.5)))
        self.is_busy = True
        is_done, self.is_busy = wait([future], self.seconds).done, False
        if not is_done:
            self.end()
            raise TimeoutError(
                f"{name} did not return within {self.seconds:g} s (environment.timeout_seconds)."
            )
        return future.result()

    def end(self) -> None:
        """Ends the thread. A later call starts a new one."""
        calls, self._calls = self._calls, None
        if calls is not None:
            calls.put(None)


def _serve(calls: SimpleQueue[Any]) -> None:
    for future, function in iter(calls.get, None):
        _settle(future, function)


def accepted_kwargs(
    function: Callable[..., Any], offered: Mapping[str, Any], skip: int = 0
) -> dict[str, Any]:
    """Returns the `offered` keywords that the function accepts after its first `skip` arguments."""
    parameters = list(inspect.signature(function).parameters.values())
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        given = [one.name for one in parameters[:skip] if one.kind is not one.POSITIONAL_ONLY]
        return {name: value for name, value in offered.items() if name not in given}
    return {one.name: offered[one.name] for one in parameters[skip:] if one.name in offered}
