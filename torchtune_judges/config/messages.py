"""Puts pydantic's findings into the words of a config's author."""

import dataclasses
import difflib
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from torchtune_judges.config.foreign_keys import ADVICE, ADVICE_ON_NULL
from torchtune_judges.errors import InputError, Mistakes

BOUND_WORDS = {"ge": "at least", "gt": "above", "le": "at most"}
TYPE_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    dict: "a block of keys",
    types.NoneType: "null",
}
EXAMPLES = {"judge": "judge: {_component_: torchtune_judges.judges.LengthPairwiseJudge}"}


def explain(error: Mapping[str, Any], schema: Any) -> dict[str, str]:
    """By key. It is one message, unless the error comes from a dataclass's own `__post_init__`."""
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        messages = cause.messages if isinstance(cause, Mistakes) else [str(cause)]
        return {message.partition(":")[0]: message for message in messages}
    key, section, field = _locate(error["loc"], schema)
    if error["type"] == "unexpected_keyword_argument":
        problem = ADVICE.get(key) or f"unknown key. {_nearest(str(error['loc'][-1]), section)}"
    elif error["type"] == "missing" and field is not None and error["loc"][-1] == field.name:
        problem = "this key is required." + (f" For example, {EXAMPLES[key]}" if key in EXAMPLES else "")
    elif field is None or error["type"] == "value_error":
        problem = error["msg"]
    elif error["type"].startswith(("greater_than", "less_than")) and field.metadata:
        allowed = " and ".join(f"{BOUND_WORDS[name]} {bound}" for name, bound in field.metadata.items())
        problem = f"must be {allowed}, got {error['input']}."
    else:
        problem = f"expected {_words(typing.get_type_hints(section)[field.name])}, got {error['input']!r}."
        problem += f" {ADVICE_ON_NULL[key]}" if error["input"] is None and key in ADVICE_ON_NULL else ""
    return {key: f"{key or 'the config'}: {problem}"}


def schemas_in(hint: Any) -> Iterator[Any]:
    """The dataclasses in a type such as `Block | None` or `list[Block]`."""
    if dataclasses.is_dataclass(hint):
        yield hint
    for argument in typing.get_args(hint):
        yield from schemas_in(argument)


def key_paths(schema: Any) -> list[str]:
    hints, paths = typing.get_type_hints(schema), []
    for field in dataclasses.fields(schema):
        paths.append(field.name)
        for nested in filter(lambda nested: nested is not schema, schemas_in(hints[field.name])):
            paths += [f"{field.name}.{path}" for path in key_paths(nested)]
    return paths


def _locate(location: tuple[int | str, ...], schema: Any) -> tuple[str, Any, Any]:
    """The key, the dataclass that it is in, and its field there. A location may go on into a union."""
    names: list[str] = []
    section, inner = schema, schema
    field: Any = None
    for name in location:
        if inner is None:
            break
        names.append(str(name))
        if not isinstance(name, int):  # which is a place in a list
            section, field = inner, next((one for one in dataclasses.fields(inner) if one.name == name), None)
            inner = field and next(schemas_in(typing.get_type_hints(section)[field.name]), None)
    return ".".join(names), section, field


def _nearest(name: str, section: Any) -> str:
    paths = key_paths(section)
    misplaced = [path for path in paths if path.endswith(f".{name}")]
    if nearest := misplaced or difflib.get_close_matches(name, paths, n=1, cutoff=0.75):
        return f'Did you mean "{nearest[0]}"?'
    return f"Known keys: {', '.join(path for path in paths if '.' not in path)}."


def _words(hint: Any) -> str:
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (typing.Union, types.UnionType):
        return " or ".join(map(_words, arguments))
    if kind is Literal:
        return " or ".join(map(str, arguments))
    if kind is tuple and arguments and ... not in arguments:
        return f"a list of {len(arguments)}: {', '.join(map(_words, arguments))}"
    if kind in (list, tuple, set):
        return f"a list (of {_words(arguments[0])})" if arguments else "a list"
    return TYPE_WORDS.get(
        dict if dataclasses.is_dataclass(kind) else kind, getattr(kind, "__name__", str(kind))
    )
