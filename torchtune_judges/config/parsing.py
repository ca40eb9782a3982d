"""Turns a YAML config into typed settings, and names the key of each mistake."""

import dataclasses
import math
import operator
import re
import types
import typing
from typing import Any, Literal, TypeVar

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchtune_judges.config.secrets import public_config, remember_references  # noqa: F401 (a released name)
from torchtune_judges.errors import InputError, suggest

T = TypeVar("T")

BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le}
TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a block of keys",
    types.NoneType: "null",
}


def setting(default: Any, **bounds: float) -> Any:
    """A dataclass field whose value must be `at_least`, `above` or `at_most` some number."""
    return dataclasses.field(default=default, metadata=bounds)


def parse_config(raw: DictConfig, schema: type[T], ignore_others: bool = False) -> T:
    """The config as an instance of the dataclass `schema`. `ignore_others` passes other top-level keys."""
    try:
        values: Any = OmegaConf.to_container(raw, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    # A top-level key that others refer to as ${key} is a variable, not a misspelling.
    variables = set(re.findall(r"\$\{(\w+)", str(OmegaConf.to_container(raw))))
    variables |= values.keys() if ignore_others else set()
    variables -= typing.get_type_hints(schema).keys()
    remember_references(OmegaConf.to_container(raw), values)
    return _parse_section({key: value for key, value in values.items() if key not in variables}, schema, "")


def _parse_section(values: Any, schema: Any, prefix: str) -> Any:
    if not isinstance(values, dict):
        raise InputError(f"{prefix[:-1]}: expected a block of keys, got {values!r}.")
    hints = typing.get_type_hints(schema)
    for key in values:
        if key not in hints:
            raise InputError(f"{prefix}{key}: unknown key. {suggest(str(key), _key_paths(schema))}")
    parsed = {}
    for field in dataclasses.fields(schema):
        key = prefix + field.name
        if field.name in values:
            parsed[field.name] = _parse_value(values[field.name], hints[field.name], key)
            _check_bounds(parsed[field.name], field.metadata, key)
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise InputError(f"{key}: this key is required.")
    return schema(**parsed)


def _key_paths(schema: Any) -> list[str]:
    paths = []
    for name, hint in typing.get_type_hints(schema).items():
        paths.append(name)
        if dataclasses.is_dataclass(hint):
            paths += [f"{name}.{path}" for path in _key_paths(hint)]
    return paths


def _parse_value(value: Any, hint: Any, key: str) -> Any:
    if dataclasses.is_dataclass(hint):
        return _parse_section(value, hint, f"{key}.")
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    expected: list[str] = []
    for option in typing.get_args(hint) if is_union else [hint]:
        kind = typing.get_origin(option) or option
        if kind is Literal:
            if value in typing.get_args(option):
                return value
            expected += map(str, typing.get_args(option))
        elif kind is list and type(value) is list:
            return [_parse_value(item, typing.get_args(option)[0], key) for item in value]
        elif kind is float and (type(value) is int or value == "inf"):  # torchtune's clip_grad_norm: inf
            return float(value)
        elif type(value) is kind and not (kind is float and math.isnan(value)):
            return value
        else:
            expected.append(TYPE_NAMES[kind])
    raise InputError(f"{key}: expected {' or '.join(expected)}, got {value!r}.")


def _check_bounds(value: Any, bounds: typing.Mapping[str, float], key: str) -> None:
    if value is not None and not all(BOUNDS[name](value, bound) for name, bound in bounds.items()):
        allowed = " and ".join(f"{name.replace('_', ' ')} {bound}" for name, bound in bounds.items())
        raise InputError(f"{key}: must be {allowed}, got {value}.")
