"""Reads a rubric's criteria, from the config or from a row's cell."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torchtune_judges.columns import from_text
from torchtune_judges.errors import InputError, excerpt, suggest

TEXT_KEYS = ("criterion", "text", "description")
WEIGHT_KEYS = ("points", "weight")
NOT_WEIGHTS = ("id", "index", "name", *TEXT_KEYS)
NUMBER = re.compile(r"\s*[-+]?\d+(\.\d*)?\s*")
CONFIG_KEYS = ("text", "weight")
LARGEST_WEIGHT = 1e12
MAX_CRITERIA = 256  # of one row. Each is a question about each completion.


@dataclass(frozen=True)
class Criterion:
    text: str
    weight: float = 1.0
    name: str | None = None  # of its metric. A row's own has none.


def config_criteria(block: Mapping[Any, Any]) -> list[Criterion]:
    """Reads `{name: {text: ..., weight: ...}}`, or `{name: text}`. A null removes a criterion."""
    criteria = []
    for name, spec in block.items():
        place = f"criteria.{name}"
        if isinstance(name, bool):
            raise InputError(f"{place}: YAML reads a name such as yes, no or on as {name}. Put it in quotes.")
        if "/" in str(name):
            raise InputError(f"{place}: a name cannot hold a slash, which divides the names of metrics.")
        if isinstance(spec, Mapping) and (unknown := [key for key in spec if key not in CONFIG_KEYS]):
            advice = (
                "A text with a comma needs quotes within braces."
                if spec[unknown[0]] is None
                else suggest(str(unknown[0]), CONFIG_KEYS)
            )
            raise InputError(f"{place}.{unknown[0]}: unknown key. {advice}")
        if spec is not None:
            criteria.append(_criterion(spec, place, str(name)))
    return criteria


def row_criteria(cell: Any, column: str) -> list[Criterion]:
    """Reads a list of texts or of objects, or one of those alone. It may be written as JSON.

    >>> row_criteria('["Is brief.", {"criterion": "Guesses.", "points": -3}]', "rubrics")[1]
    Criterion(text='Guesses.', weight=-3.0, name=None)
    """
    cell, place = from_text(cell.tolist() if hasattr(cell, "tolist") else cell), f'the column "{column}"'
    if cell is None or cell != cell or (isinstance(cell, str) and not cell.strip()):
        return []
    if isinstance(cell, str) and re.match(r"""\s*[\[{]\s*[{"']""", cell):
        raise InputError(f"{place} starts as a list or an object, but cannot be read as one: {excerpt(cell)}")
    if isinstance(cell, str) and len(cell.strip().splitlines()) > 1:
        raise InputError(f"{place} has several lines, which may be one criterion or several. Make it a list.")
    entries = _as_list(cell, place)
    if len(entries) > MAX_CRITERIA:
        raise InputError(f"{place} has {len(entries)} criteria, and the limit is {MAX_CRITERIA}.")
    return [_criterion(spec, f"criterion {n} of {place}") for n, spec in enumerate(entries, start=1)]


def _as_list(cell: Any, place: str) -> list[Any]:
    if isinstance(cell, Mapping) and all(isinstance(value, list) for value in cell.values()):
        # `datasets` stores a sequence of objects as an object of lists.
        if len({len(value) for value in cell.values()}) > 1:
            raise InputError(f"{place} holds lists of different lengths.")
        return [dict(zip(cell, values, strict=True)) for values in zip(*cell.values(), strict=True)]
    if isinstance(cell, Mapping) and not {str(key).lower() for key in cell} <= {*TEXT_KEYS, *WEIGHT_KEYS}:
        raise InputError(f"{place} is an object, which may be one criterion or several. Make it a list.")
    return list(cell) if isinstance(cell, list | tuple) else [cell]


def _criterion(spec: Any, place: str, name: str | None = None) -> Criterion:
    fields = spec if isinstance(spec, Mapping) else {"text": spec}
    names_a_weight = any(str(key).lower() in WEIGHT_KEYS for key in fields)
    fields = {str(key).lower(): value for key, value in fields.items() if value is not None}
    text = next((fields[key] for key in TEXT_KEYS if key in fields), None)
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"{place} has no text: {excerpt(spec)}")
    weights = [_weight(fields[key], place) for key in WEIGHT_KEYS if key in fields]
    if names_a_weight and not weights:
        raise InputError(f"{place} has a weight of null. Give it a number.")
    if len(set(weights)) > 1:
        raise InputError(f"{place} has both points and a weight, which differ.")
    numbers = [
        key for key, value in fields.items() if NUMBER.fullmatch(str(value)) and not key.endswith(NOT_WEIGHTS)
    ]
    if numbers and not weights:
        raise InputError(f'{place} has the number "{numbers[0]}", but no points or weight. Name one so.')
    return Criterion(text.strip(), next(iter(weights), 1.0), name)


def _weight(value: Any, place: str) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.fabs(float(value)) <= LARGEST_WEIGHT:
            return float(value)
    raise InputError(
        f"{place}: its weight must be a number within ±{LARGEST_WEIGHT:g}, got {excerpt(value)}."
    )
