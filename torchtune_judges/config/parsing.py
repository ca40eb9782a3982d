"""Turns a YAML config into typed settings, and names the key of each mistake."""

import dataclasses
import logging
import re
import typing
from typing import Any, TypeVar

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic_core import SchemaValidator, ValidationError

from torchtune_judges.config.messages import UNKNOWN_KEY, explain
from torchtune_judges.config.secrets import masked_settings, track_config_secrets
from torchtune_judges.config.validation import validator_of
from torchtune_judges.errors import Mistakes

log = logging.getLogger(__name__)

T = TypeVar("T")


def setting(default: Any, **bounds: float) -> Any:
    """A dataclass field whose value must be `at_least`, `above` or `at_most` some number."""
    return dataclasses.field(default=default, metadata=bounds)


def parse_config(raw: DictConfig, schema: type[T], ignore_others: bool = False) -> T:
    """The config as an instance of the dataclass `schema`. `ignore_others` passes other top-level keys.

    If there are mistakes, it raises them all together.
    """
    validator = validator_of(schema)
    values, mistakes = resolve(raw)
    written: Any = OmegaConf.to_container(raw)
    track_config_secrets(written, values)
    others = values.keys() - typing.get_type_hints(schema).keys()
    for key in others if ignore_others else _variables(raw) & others:
        del values[key]
    if getattr(schema, "takes_any_recipes_config", False):
        _drop_other_recipes_keys(values, schema, validator)
    mistakes |= masked_settings(values)
    complete_default_blocks(values, schema)

    # The checks that span several keys need them all, so a second pass has defaults for the wrong ones.
    for _ in range(2):
        try:
            parsed = validator.validate_python(values)
        except ValidationError as failure:
            for error in failure.errors():
                for key, message in explain(error, schema).items():
                    mistakes.setdefault(key, message)
            for key in mistakes:
                _remove(values, key)
            values = _placeholders(schema) | values
        else:
            break
    if mistakes:
        raise Mistakes(mistakes.values())
    return parsed


def parse_block(values: dict[str, Any], schema: type[T], key: str) -> T:
    """A block whose keys only its reader knows. `key` is its place in the config."""
    try:
        return validator_of(schema).validate_python(values)
    except ValidationError as failure:
        messages = (message for error in failure.errors() for message in explain(error, schema).values())
        raise Mistakes(f"{key}.{message}" for message in messages) from None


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


def complete_default_blocks(values: dict[str, Any], schema: Any) -> None:
    """Lets `loss.beta=0.3` set an argument of the default loss."""
    for field in dataclasses.fields(schema):
        block, make = values.get(field.name), field.default_factory
        if isinstance(block, dict) and "_component_" not in block and callable(make):
            default = make()
            if isinstance(default, dict) and "_component_" in default:
                values[field.name] = default | block


def _placeholders(schema: Any) -> dict[str, Any]:
    """Empty values for the required keys, so that a missing one hides no other mistake."""
    hints = typing.get_type_hints(schema)
    required = (f.name for f in dataclasses.fields(schema) if f.default is f.default_factory)
    kinds = {name: typing.get_origin(hints[name]) or hints[name] for name in required}
    return {name: kind() for name, kind in kinds.items() if kind in (str, dict)}


def _variables(raw: DictConfig) -> set[str]:
    """A top-level key that others refer to as ${key} is no misspelling."""
    return set(re.findall(r"\$\{(\w+)", str(OmegaConf.to_container(raw))))


def _drop_other_recipes_keys(values: dict[str, Any], schema: Any, validator: SchemaValidator) -> None:
    """Any unknown key may be a fork's, so it only gets a warning. Those under `eval` stay mistakes."""
    for key in schema.unused_blocks:
        values.pop(key, None)
    try:
        validator.validate_python(values)
    except ValidationError as failure:
        unknown = [error["loc"] for error in failure.errors() if error["type"] == UNKNOWN_KEY]
        if foreign := sorted(".".join(map(str, key)) for key in unknown if key[0] != "eval"):
            log.warning(f"Unknown keys, taken for another recipe's, play no part here: {', '.join(foreign)}")
        for key in foreign:
            _remove(values, key)


def _remove(values: Any, key: str) -> None:
    first, _, rest = key.partition(".")
    if isinstance(values, dict) and first in values:
        if rest:
            _remove(values[first], rest)
        else:
            del values[first]
