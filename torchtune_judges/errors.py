"""Errors whose message says all that the user needs, so they are shown without a traceback."""

import difflib
import re
from collections.abc import Iterable

from torchtune_judges.redaction import redact, redact_all


def printable(text: str) -> str:
    """Removes secrets, and spells out control characters so that no file or model can steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], redact(text))


def excerpt(value: object, length: int = 80) -> str:
    """The start of a value's `repr`, for a message."""
    return redact(repr(value))[:length]


class _Message(Exception):
    def __init__(self, *args: object) -> None:
        super().__init__(*redact_all(args))

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(_Message, ValueError):
    """A mistake in a config, a file, an argument or a judge's answer."""


class Mistakes(InputError):
    """Several at once, so that one launch is enough to learn of them all."""

    def __init__(self, messages: Iterable[str]) -> None:
        self.messages = list(dict.fromkeys(map(redact, messages)))
        listing = "".join(f"\n- {message}" for message in self.messages)
        count = len(self.messages)
        super().__init__(self.messages[0] if count == 1 else f"There are {count} mistakes:{listing}")

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return Mistakes, (self.messages,)


class RunError(_Message, RuntimeError):
    """A run that cannot go on, such as one whose judge does not answer."""


class Diverged(RunError):
    """The weights compute values that are not finite, so they are not worth saving."""


def suggest(name: str, known: Iterable[str], label: str = "Known keys") -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    known = list(known)
    if nearest := difflib.get_close_matches(name, known, n=1):
        return f'Did you mean "{nearest[0]}"?'
    return f"{label}: {', '.join(known) or 'none'}."
