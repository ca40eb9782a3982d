"""Checks an answer against a schema, in a worker process."""

import json
import math
import re
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any

from jsonschema import ValidationError, validators
from referencing import Registry

from torchtune_judges.concurrency.workers import serve
from torchtune_judges.rewards.json_schema.schemas import draft_of

FENCED = re.compile(r"```(?:json)?[ \t]*\r?\n(.*)```", re.DOTALL | re.IGNORECASE)


def failure(answer: str, schema: str) -> str:
    """Returns why an answer does not fit, or ""."""
    fenced = FENCED.fullmatch(answer.strip())
    try:
        strictly: dict[str, Any] = {
            "parse_float": _finite,
            "parse_constant": _finite,
            "object_pairs_hook": _object,
        }
        value = json.loads(fenced[1] if fenced else answer, **strictly)
    except (ValueError, RecursionError) as error:
        return f"It is not JSON: {error}"[:200]
    errors = _validator(schema).iter_errors(value)
    return next((f"{error.json_path}: {error.message}"[:200] for error in errors), "")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is no finite number")
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):  # parsers differ on which counts, and only the last would be checked
        raise ValueError("an object has a key twice")
    return dict(pairs)


@lru_cache(maxsize=1024)
def _validator(text: str) -> Any:
    draft = draft_of(schema := json.loads(text))
    if isinstance(schema, dict):
        schema.pop("$schema", None)  # or a reference to the root would leave our `multipleOf` behind
    # With an empty registry in place of the default, no reference is ever fetched.
    return validators.extend(draft, {"multipleOf": _multiple_of})(schema, registry=Registry())


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Divides the decimals as written. In floats, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


if __name__ == "__main__":
    serve({"failure": failure}, warm_up=lambda: failure("0", "{}"))
