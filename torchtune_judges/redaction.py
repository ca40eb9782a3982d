"""Tracks secrets by their values, and removes them from any text that leaves the process.

Like the environment, the tracked values belong to the process. Messages, logs, the run's files and tool
results all pass through `redact`.
"""

import html
import json
import re
from typing import Any

MASK = "<secret>"
# Values this short or common are not tracked, since redacting them would damage unrelated text.
TOO_COMMON = re.compile(r".{0,5}|[A-Za-z]{6,7}", re.DOTALL)

# Each value's mask, and a pattern with a group for each. They are replaced together, as threads may read.
_tracked: tuple[list[tuple[str, str]], re.Pattern[str]] = [], re.compile("(?!)")


def track_secret(value: str, mask: str = MASK) -> None:
    """Makes `redact` replace this value from now on, however a URL, JSON, HTML or Python escapes it."""
    global _tracked
    value, masks = value.strip(), dict(_tracked[0])
    if TOO_COMMON.fullmatch(value) or MASK in value or masks.get(value) in (mask, MASK):
        return
    longest_first = sorted((masks | {value: mask}).items(), key=lambda item: -len(item[0]))
    patterns = ("".join(map(_spellings, secret)) + "()" for secret, _ in longest_first)
    _tracked = longest_first, re.compile("|".join(patterns))


def _spellings(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    escapes = {character, repr(character)[1:-1], json.dumps(character)[1:-1], html.escape(character)}
    escapes |= {rf"\u{ord(character):04x}", "+" if character == " " else character}
    in_url = "".join(f"%(?:25)?(?i:{byte:02x})" for byte in character.encode(errors="replace"))
    plain = "|".join(map(re.escape, sorted(escapes, key=len, reverse=True)))
    # Each level of quoting doubles the backslashes.
    return rf"(?:\\|%5[Cc]){{0,15}}(?:{plain}|{in_url})"


def redact(text: str, only: str | None = None) -> str:
    """Replaces tracked secrets. Call it before truncating, since a partial secret is not recognized.

    With `only`, it replaces just the values that have this mask.
    """
    masks, pattern = _tracked

    def replacement(match: re.Match[str]) -> str:
        mask = masks[(match.lastindex or 1) - 1][1]
        return mask if only in (None, mask) else match[0]

    return pattern.sub(replacement, text)


def redact_all(value: Any) -> Any:
    """Returns a copy of nested lists and dicts, with `redact` applied to each string."""
    if isinstance(value, dict):
        return {_redact_name(key): redact_all(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_all(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def _redact_name(key: Any) -> Any:
    """Redacts only credentials in a key, so that an environment variable's value cannot rename a metric."""
    return redact(key, MASK) if isinstance(key, str) else key
