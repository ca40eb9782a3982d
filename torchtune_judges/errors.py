"""Errors whose message says all that the user needs, so they are shown without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in a config, a file, an argument or a judge's answer."""


class RunError(RuntimeError):
    """A run that cannot go on, such as one whose loss is not finite."""


def suggest(name: str, known: Iterable[str], label: str = "Known keys") -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    known = list(known)
    if nearest := difflib.get_close_matches(name, known, n=1):
        return f'Did you mean "{nearest[0]}"?'
    return f"{label}: {', '.join(known) or 'none'}."
