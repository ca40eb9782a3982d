"""Errors that are shown without a traceback, and the log handler that prints to the terminal."""

import difflib
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from torchtune_judges.redaction import redact, redact_all


def printable(text: str) -> str:
    """Redacts secrets and escapes control characters, so that no file or model can control the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], redact(text))


def excerpt(value: object, length: int = 80) -> str:
    """Returns the start of a value's redacted `repr`, for a message."""
    return redact(repr(value))[:length]


class _Message(Exception):
    def __init__(self, *args: object) -> None:
        super().__init__(*redact_all(args))

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(_Message, ValueError):
    """A mistake in a config, a file, an argument or a judge's answer."""


class ConfigErrors(InputError):
    """Several input errors, reported together so that one launch reveals them all."""

    def __init__(self, messages: Iterable[str]) -> None:
        self.messages = list(dict.fromkeys(map(redact, messages)))
        listing = "".join(f"\n- {message}" for message in self.messages)
        count = len(self.messages)
        super().__init__(self.messages[0] if count == 1 else f"There are {count} mistakes:{listing}")

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return ConfigErrors, (self.messages,)


class RunError(_Message, RuntimeError):
    """An error that ends a run, such as a judge that does not answer."""


class Diverged(RunError):
    """The model computes non-finite values, so its weights are not worth saving."""


class RequestRefused(RunError):
    """A hosted model gave no usable reply to one question. Others may get one, so the run goes on."""


class BudgetSpent(RunError):
    """The cost has reached `max_cost`."""


class FailureStreak:
    """Warns when a model starts to fail, and ends the run once it has failed on `limit` prompts in a row.

    It calls `on_limit` first. A prompt counts once, however many samples it has, so none ends a run alone.
    """

    def __init__(self, role: str, consequence: str, limit: int, on_limit: Callable[[], None]) -> None:
        self.role, self.consequence, self.limit, self.on_limit = role, consequence, limit, on_limit
        self._prompts: set[str] = set()
        self._lock = threading.Lock()

    def count(self, prompt: str, failure: str | None) -> None:
        """Takes the reason for a failure, or None for a success."""
        with self._lock:
            if failure is None:
                self._prompts.clear()
                return
            if not self._prompts:
                logging.getLogger(__name__).warning(f"The {self.role} {self.consequence}: {failure}")
            self._prompts.add(prompt)
            if len(self._prompts) >= self.limit:
                self.on_limit()
                raise RunError(
                    f"The {self.role} failed on {self.limit} consecutive prompts. Last failure: {failure}"
                )


def suggest(name: str, known: Iterable[str], label: str = "Known keys") -> str:
    """Returns a sentence that suggests the closest known name, or else lists them all."""
    known = list(known)
    if nearest := difflib.get_close_matches(name, known, n=1):
        return f'Did you mean "{nearest[0]}"?'
    return f"{label}: {', '.join(known) or 'none'}."


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@contextmanager
def logging_to_stderr(is_main: bool = True) -> Iterator[None]:
    """Logs to stderr within this block. Ranks other than 0 log only warnings and errors."""
    logger, data_logger = logging.getLogger("torchtune_judges"), logging.getLogger("torchtune_judges.data")
    before = logger.level, logger.propagate, data_logger.level
    handler = logging.StreamHandler()
    handler.setFormatter(_Printable())
    logger.addHandler(handler)
    logger.propagate = False
    logger.setLevel(logging.INFO if is_main else logging.WARNING)
    data_logger.setLevel(logging.NOTSET if is_main else logging.ERROR)  # all ranks read the same prompts
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]
        data_logger.setLevel(before[2])
