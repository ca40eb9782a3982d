"""Reads a row's schema, and refuses one that could not be applied or that checks nothing."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from torchtune_judges.columns import from_text
from torchtune_judges.data.arrow import without_padding
from torchtune_judges.errors import InputError, excerpt

REFERENCES = ("$ref", "$dynamicRef")


def read_schema(cell: Any) -> str:
    """Takes a schema or its text, and returns it as checked JSON."""
    try:
        schema = from_text(cell)
        return _checked(json.dumps(json.loads(schema) if isinstance(schema, str) else schema))
    except InputError as error:
        raise InputError(f'the column "schema": {error}') from None
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f'the column "schema" is not JSON ({error}): {excerpt(cell)}.') from None


def draft_of(schema: Any) -> Any:
    """Returns the validator class of the draft that a schema names, or that of 2020-12."""
    from jsonschema import Draft202012Validator, validators  # it takes a fifth of a second

    named = str(schema.get("$schema")) if isinstance(schema, dict) else ""
    named = named.replace("https://json-schema.org/draft-", "http://json-schema.org/draft-")
    return validators.validator_for({"$schema": named}, Draft202012Validator)


@lru_cache(maxsize=4096)
def _checked(text: str) -> str:
    if not isinstance(schema := json.loads(text), dict | bool):
        raise InputError(f"a schema is an object, got {excerpt(schema)}.")
    draft, is_empty = draft_of(schema), schema == {}
    # Arrow gives each row's schema the keys of all others, as nulls. Few keywords may be null.
    if _mistake(schema, draft) or _has_stray_const(schema, draft):
        schema = without_padding(schema, is_padded=True)
        if mistake := _mistake(schema, draft):
            raise InputError(f"it is no valid schema: {mistake}.")
    if isinstance(schema, dict) and not is_empty:
        if not schema.keys() & draft.VALIDATORS.keys():
            raise InputError(
                f"it has no keyword such as type or properties, so any JSON would fit: {excerpt(schema)}. "
                "For a tool's schema, set dataset.column_map.schema to the part that has its parameters."
            )
        _check_parts(schema, draft)
    return json.dumps(schema)


def _mistake(schema: Any, draft: Any) -> str | None:
    from jsonschema import SchemaError

    try:
        draft.check_schema(schema)
    except SchemaError as error:
        return f"at {error.json_path}, {error.message[:200]}"
    return None


def _objects(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _objects(item)


def _has_stray_const(schema: Any, draft: Any) -> bool:
    """Returns whether `"const": null` stands beside a keyword that it would make pointless."""
    return any(
        one.get("const", 0) is None
        and one.get("type") != "null"
        and len(one.keys() & draft.VALIDATORS.keys()) > 1
        for one in _objects(schema)
    )


def _check_parts(schema: dict[str, Any], draft: Any) -> None:
    """Visits every subschema and follows every reference, since an answer leads only to some."""
    from jsonschema_specifications import REGISTRY
    from referencing.jsonschema import specification_with

    specification = specification_with(draft.ID_OF(draft.META_SCHEMA))
    pending = [(schema, REGISTRY.resolver_with_root(specification.create_resource(schema)))]
    seen = {id(schema)}
    for part, resolver in pending:
        children = [one for one in specification.subresources_of(part) if isinstance(one, dict)]
        found = [(one, resolver.in_subresource(specification.create_resource(one))) for one in children]
        found += [_follow(part[key], resolver, draft) for key in REFERENCES if key in part]
        pending += [(one, own) for one, own in found if isinstance(one, dict) and id(one) not in seen]
        seen |= {id(one) for one, _ in found}
        for pattern in part.get("patternProperties", ()):  # older drafts' own schemas do not check these
            try:
                re.compile(pattern)
            except re.error as error:
                raise InputError(f"the pattern {excerpt(pattern)} is invalid: {error}.") from None


def _follow(reference: str, resolver: Any, draft: Any, passed: tuple[int, ...] = ()) -> tuple[Any, Any]:
    """Returns the schema that a reference leads to, with its resolver."""
    from referencing.exceptions import Unresolvable

    try:
        target = resolver.lookup(reference)
    except (Unresolvable, AttributeError):
        raise InputError(
            f"the reference {excerpt(reference)} is not within the schema, and nothing is fetched. Put its "
            "target under $defs."
        ) from None
    if mistake := _mistake(target.contents, draft):
        raise InputError(f"the reference {excerpt(reference)} does not lead to a schema: {mistake}.")
    if id(target.contents) in passed:
        raise InputError("its references go round in a circle.")
    if isinstance(target.contents, dict) and "$ref" in target.contents:
        _follow(target.contents["$ref"], target.resolver, draft, (*passed, id(target.contents)))
    return target.contents, target.resolver
