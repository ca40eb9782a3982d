"""Lists and objects inside a cell, which a table can hold only as text."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torchtune_judges.errors import InputError

MAX_DEPTH = 50
# numpy, and so pandas and `datasets`, print a list of objects without commas.
STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=\})\s+(?=\{)""")


def from_text(cell: Any) -> Any:
    """The list or object that a text spells out, as JSON or as Python prints it. Any other cell as it is."""
    if isinstance(cell, str) and (text := cell.strip())[:1] + text[-1:] in ("[]", "{}"):
        with suppress(ValueError, RecursionError):
            return checked_depth(json.loads(text))
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return checked_depth(ast.literal_eval(STRING_OR_GAP.sub(lambda match: match[1] or ", ", text)))
    return cell


def checked_depth(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (item for item in level if isinstance(item, dict | list))
        if not (level := [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]):
            return value
    raise InputError(f"lists and objects may be nested at most {MAX_DEPTH} deep.")


def dig(value: Any, column: str, path: Sequence[str]) -> Any:
    """The part of a column's `value` that a name such as `reward_model.ground_truth` or `answers.0` means."""
    for depth, key in enumerate(path):
        value = from_text(value)
        if value is None:
            return None
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, Mapping) and key in value:
            value = value[key]
        else:
            found = ", ".join(map(str, value)) if isinstance(value, Mapping) else repr(value)[:80]
            raise InputError(f'"{".".join([column, *path[:depth]])}" has no part "{key}". It holds: {found}.')
    return value
