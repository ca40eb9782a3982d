"""Turns a YAML config into typed settings, and names the key of each mistake. pydantic does the checking."""

import dataclasses
import difflib
import logging
import math
import re
import typing
from collections.abc import Collection
from typing import Any, TypeVar

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import SchemaValidator, ValidationError, core_schema

from torchtune_judges.config.messages import explain, key_paths, schemas_in
from torchtune_judges.config.secrets import public_config, remember_references  # noqa: F401 (a released name)
from torchtune_judges.errors import InputError, Mistakes

log = logging.getLogger(__name__)

T = TypeVar("T")
BOUNDS = {"at_least": "ge", "above": "gt", "at_most": "le"}


def setting(default: Any, **bounds: float) -> Any:
    """A dataclass field whose value must be `at_least`, `above` or `at_most` some number."""
    return dataclasses.field(
        default=default, metadata={BOUNDS[name]: bound for name, bound in bounds.items()}
    )


def parse_config(raw: DictConfig, schema: type[T], ignore_others: bool = False) -> T:
    """The config as an instance of the dataclass `schema`. `ignore_others` passes other top-level keys.

    If there are mistakes, it raises them all together.
    """
    validator = _validator(schema)
    values, mistakes = resolve(raw)
    remember_references(OmegaConf.to_container(raw), values)
    others = values.keys() - typing.get_type_hints(schema).keys()
    for key in others if ignore_others else _harmless(others, raw, schema):
        del values[key]

    # The checks that span several keys need them all, so a second pass has defaults for the wrong ones.
    for _ in range(2):
        try:
            parsed = validator.validate_python(values)
        except ValidationError as failure:
            for error in failure.errors():
                mistakes = mistakes | explain(error, schema) | mistakes
            for key in mistakes:
                _remove(values, key)
        else:
            break
    if mistakes:
        raise Mistakes(mistakes.values())
    return parsed


def resolve(raw: DictConfig) -> tuple[dict[str, Any], dict[str, str]]:
    """The values with each `${...}` filled in, and a message for each top-level key that is left out."""
    values, mistakes = {}, {}
    for key in map(str, raw):
        try:
            value = raw[key]
            is_container = OmegaConf.is_config(value)
            values[key] = (
                OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if is_container else value
            )
        except OmegaConfBaseException as error:
            mistakes[key] = f"{error.full_key or key}: {str(error).splitlines()[0]}"
    return values, mistakes


def _harmless(others: Collection[str], raw: DictConfig, schema: Any) -> set[str]:
    """Of the keys that the schema lacks, those that are no mistake."""
    # A key that others refer to as ${key} is a variable.
    variables = set(re.findall(r"\$\{(\w+)", str(OmegaConf.to_container(raw)))) & set(others)
    if not getattr(schema, "takes_any_recipes_config", False):
        return variables
    foreign = {key for key in others if not difflib.get_close_matches(key, key_paths(schema), cutoff=0.85)}
    if foreign - variables:
        log.warning(f"Another recipe's keys play no part here: {', '.join(sorted(foreign - variables))}")
    return variables | foreign


def _remove(values: Any, key: str) -> None:
    first, _, rest = key.partition(".")
    if isinstance(values, dict) and first in values:
        if rest:
            _remove(values[first], rest)
        else:
            del values[first]


def _validator(schema: Any) -> SchemaValidator:
    try:
        _decorate(schema)
        return SchemaValidator(_tightened(TypeAdapter(schema).core_schema))
    except (PydanticUserError, NameError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"The config class {schema.__name__} has a field that no YAML can fill: {cause}"
        ) from None


def _decorate(schema: Any) -> None:
    """Without its own `@dataclass`, a subclass's new keys would be no fields."""
    if "__dataclass_fields__" not in vars(schema):
        dataclasses.dataclass(frozen=schema.__dataclass_params__.frozen, kw_only=True)(schema)
    for hint in typing.get_type_hints(schema).values():
        for nested in schemas_in(hint):
            if nested is not schema:
                _decorate(nested)


def _tightened(node: Any) -> Any:
    """pydantic's description of a type, changed to refuse unknown keys, and "1" or true for a number.

    Its strict mode would also refuse a block for a dataclass, a list for a tuple, and text for a path.
    """
    if isinstance(node, list):
        return [_tightened(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: item if key in ("default", "metadata") else _tightened(item) for key, item in node.items()}
    if node.get("type") == "dataclass-args":
        return node | {"extra_behavior": "forbid"}
    if node.get("type") == "float":
        return core_schema.no_info_before_validator_function(_read_float, node | {"strict": True})
    return node | {"strict": True} if node.get("type") in ("int", "bool", "str") else node


def _read_float(value: Any) -> Any:
    """YAML reads torchtune's `clip_grad_norm: inf` as text. NaN becomes text, and so is refused."""
    if isinstance(value, float) and math.isnan(value):
        return "nan"
    return math.inf if value == "inf" else value
