"""Tracks secrets by their values, and removes them from any text that leaves the process.

Like the environment, the tracked values belong to the process. Messages, logs, the run's files and tool
results all pass through `redact`.
"""

import json
import re
from typing import Any
from urllib.parse import quote, quote_plus, unquote

MASK = "<secret>"
# Removing such a value from every text would damage texts that have nothing to do with it.
TOO_COMMON = re.compile(r".{0,5}|[A-Za-z]{6,7}", re.DOTALL)

# Each spelling of each value, with what replaces it. It is swapped whole, as other threads may be reading.
_tracked: tuple[dict[str, str], re.Pattern[str]] = {}, re.compile("(?!)")


def track_secret(value: str, mask: str = MASK) -> None:
    """From now on, `redact` replaces this value: as it is, and as a URL, JSON or Python would spell it."""
    global _tracked
    value = value.strip()
    masks = _tracked[0]
    if TOO_COMMON.fullmatch(value) or MASK in value or masks.get(value) in (mask, MASK):
        return
    in_json, raw = json.dumps(value)[1:-1], value.encode(errors="replace")
    spellings = [value, in_json, in_json.replace("/", r"\/"), repr(value)[1:-1], unquote(value)]
    spellings += [quote(raw), quote(raw, safe=""), quote_plus(raw)]
    masks = masks | dict.fromkeys(spellings, mask)
    _tracked = masks, re.compile("|".join(map(re.escape, sorted(masks, key=len, reverse=True))))


def redact(text: str) -> str:
    """Call it before cutting a text short, since part of a secret is no longer recognized."""
    masks, pattern = _tracked
    return pattern.sub(lambda match: masks[match[0]], text)


def redact_all(value: Any) -> Any:
    """A copy of nested lists and dicts, with `redact` applied to each text."""
    if isinstance(value, dict):
        return {redact_all(key): redact_all(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_all(item) for item in value]
    return redact(value) if isinstance(value, str) else value
