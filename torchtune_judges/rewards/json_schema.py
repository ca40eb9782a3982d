"""The reward for JSON that fits its row's schema."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import regex

from torchtune_judges.data.arrow import without_padding
from torchtune_judges.errors import InputError, excerpt
from torchtune_judges.rewards.arguments import LogExtra, answer_texts, check_lists, checks_rows, thread_safe

FENCED = re.compile(r"```(?:json)?[ \t]*\r?\n(.*)```", re.DOTALL | re.IGNORECASE)
HOLDS_DATA = ("const", "default", "enum", "examples")  # the keywords whose values are no schemas
PATTERN_SECONDS = 1.0


@thread_safe
@checks_rows(lambda row: _read_schema(row["schema"]))
def json_schema_reward(
    completions: Sequence[Any],
    schema: Sequence[Any],
    completion_answers: Sequence[str] | None = None,
    log_extra: LogExtra | None = None,
    **kwargs: Any,
) -> list[float | None]:
    """Gives 1.0 if the whole answer is JSON that fits the schema, bare or in one code block, and else 0.0.

    >>> json_schema_reward(["[1, 2]", '[1, "2"]', "Here: [1]"], [{"items": {"type": "integer"}}] * 3)
    [1.0, 0.0, 0.0]
    """
    answers = answer_texts(completions, completion_answers)
    check_lists(completions=answers, schema=schema)
    failures = [
        _failure(answer.strip(), _read_schema(own)) for answer, own in zip(answers, schema, strict=True)
    ]
    if log_extra is not None:
        log_extra("json_failure", [failure[:200] for failure in failures])
    return [float(not failure) for failure in failures]


def _failure(answer: str, validator: Any) -> str:
    """Returns why an answer does not fit, or ""."""
    fenced = FENCED.fullmatch(answer)
    try:
        value = json.loads(fenced[1] if fenced else answer, parse_constant=_refuse, object_pairs_hook=_object)
    except (ValueError, RecursionError) as error:
        return f"It is not JSON: {error}"
    try:
        return next((f"{error.json_path}: {error.message}" for error in validator.iter_errors(value)), "")
    except (RecursionError, OverflowError, ValueError, TimeoutError) as error:
        return f"It cannot be checked: {type(error).__name__}"


def _refuse(constant: str) -> None:
    raise ValueError(f"JSON has no {constant}")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):  # parsers differ on which counts, and only the last would be checked
        raise ValueError("an object has a key twice")
    return dict(pairs)


def _read_schema(cell: Any) -> Any:
    """Returns a validator for a schema or its JSON text."""
    try:
        schema = json.loads(cell) if isinstance(cell, str) else cell
        return _validator(
            json.dumps(without_padding(schema, is_padded=True) if _is_padded(schema) else schema)
        )
    except InputError as error:
        raise InputError(f'the column "schema": {error}') from None
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f'the column "schema" is not JSON ({error}): {excerpt(cell)}.') from None


def _is_padded(schema: Any) -> bool:
    """Returns whether Arrow has given it the keys of other rows' schemas, as nulls where none belongs."""
    if not isinstance(schema, Mapping):
        return isinstance(schema, list) and any(map(_is_padded, schema))
    if schema.get("const", 0) is None and "null" not in str(schema.get("type", "null")):
        return True
    return any(value is None or _is_padded(value) for key, value in schema.items() if key not in HOLDS_DATA)


@lru_cache(maxsize=1024)
def _validator(text: str) -> Any:
    import jsonschema  # it takes a fifth of a second
    from referencing import Registry

    if not isinstance(schema := json.loads(text), dict | bool):
        raise InputError(f"a schema is an object, got {excerpt(schema)}.")
    is_named = isinstance(schema, dict) and isinstance(schema.get("$schema"), str)
    draft: Any = jsonschema.Draft202012Validator
    draft = jsonschema.validators.validator_for(schema, draft) if is_named else draft
    try:
        draft.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise InputError(f"it is no valid schema: at {error.json_path}, {error.message[:200]}.") from None
    if isinstance(schema, dict):
        if schema and not schema.keys() & {*draft.VALIDATORS, "title", "description", "$schema"}:
            raise InputError(f"it has no keyword of JSON Schema, so any JSON would fit: {excerpt(schema)}.")
        _check_references(schema, draft)
        schema.pop("$schema", None)  # or a reference to the root would leave our `pattern` behind
    # With an empty registry in place of the default, no reference is ever fetched.
    validator = jsonschema.validators.extend(draft, {"pattern": _pattern})(schema, registry=Registry())
    if _failure("null", validator).endswith("RecursionError"):
        raise InputError("its references go round in a circle.")
    return validator


def _check_references(schema: dict[str, Any], draft: Any) -> None:
    """Follows every reference now, since validation follows only those that an answer leads to."""
    from jsonschema_specifications import REGISTRY
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import specification_with

    specification = specification_with(draft.ID_OF(draft.META_SCHEMA))
    root = specification.create_resource(schema)
    pending, seen = [(root, REGISTRY.resolver_with_root(root))], {id(schema)}
    for resource, resolver in pending:
        found = [(one, resolver.in_subresource(one)) for one in resource.subresources()]
        contents = resource.contents if isinstance(resource.contents, dict) else {}
        for reference in (contents[key] for key in ("$ref", "$dynamicRef") if key in contents):
            try:
                target = resolver.lookup(reference)
            except Unresolvable:
                raise InputError(
                    f"the reference {excerpt(reference)} is not within the schema, and nothing is fetched. "
                    "Put its target under $defs."
                ) from None
            if not isinstance(target.contents, dict | bool):
                raise InputError(f"the reference {excerpt(reference)} does not lead to a schema.")
            found.append((specification.create_resource(target.contents), target.resolver))
        pending += [one for one in found if id(one[0].contents) not in seen]
        seen |= {id(one.contents) for one, _ in found}


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    """Checks `pattern` with a time limit. On some text, a pattern such as `^(\\w+ ?)*$` never finishes."""
    from jsonschema import ValidationError

    if isinstance(value, str) and not regex.search(pattern, value, timeout=PATTERN_SECONDS):
        yield ValidationError(f"{value!r} does not match {pattern!r}")
