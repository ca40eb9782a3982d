"""Reads YAML and its overrides into a typed config, and reports all errors at once.

Overrides follow torchtune's rules. Blocks that would import torch are checked last.
"""

import argparse
import logging
import os
import re
import sys
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from torchtune_judges.config.components import bind
from torchtune_judges.config.messages import UNKNOWN_KEY_ERRORS, explain
from torchtune_judges.config.secrets import masked_settings, track_config_secrets, track_credentials
from torchtune_judges.config.settings import Settings
from torchtune_judges.errors import ConfigErrors, InputError

log = logging.getLogger(__name__)

T = TypeVar("T", bound=Settings)

# For each block, what the run itself passes: the number of positional arguments, and the keywords.
BLOCKS: dict[str, tuple[int, tuple[str, ...]]] = {
    "dataset": (1, ("required_columns",)),
    "judge": (0, ("rank",)),
    "eval.judge": (0, ("rank",)),
    "loss": (0, ()),
    "replay.dataset": (1, ("required_columns",)),
    "replay.loss": (0, ()),
    "optimizer": (1, ()),
    "lr_scheduler": (1, ("num_training_steps",)),
    "metric_logger": (0, ()),
    "model": (0, ()),
    "tokenizer": (0, ()),
    "checkpointer": (0, ()),
}
SLOW_IMPORTS = ("torch.", "torchao.", "torchtune.", "transformers.", "torchtune_judges.losses.")
# torchtune's losses take any value, and a negative beta would train towards the rejected completion.
RANGES = {
    "loss.beta": ("above 0", lambda value: value > 0),
    "loss.gamma": ("at least 0", lambda value: value >= 0),
    "loss.label_smoothing": ("from 0 to below 0.5", lambda value: 0 <= value < 0.5),
    "optimizer.lr": ("of at least 0", lambda value: value >= 0),
}


def read_config(argv: list[str]) -> DictConfig:
    """Reads `--config FILE key=value ...`. Without a file, or with `none`, the overrides are the config."""
    parser = argparse.ArgumentParser(usage="%(prog)s --config FILE [key=value ...]")
    parser.add_argument("--config", default="none")
    args, overrides = parser.parse_known_args(argv)
    return with_overrides({} if args.config == "none" else args.config, overrides)


def with_overrides(
    config: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str]
) -> DictConfig:
    """Loads a config and applies overrides. `key=value` sets a key or `_component_`; `~key` removes one."""
    try:
        loaded: object
        if isinstance(config, Mapping):
            loaded = OmegaConf.create(_plain(config))
        else:
            loaded = OmegaConf.load(os.path.expanduser(config))
        if not isinstance(loaded, DictConfig):
            raise ValueError("it must be a block of keys, and is a list.")
        values: Any = OmegaConf.to_container(loaded)
        for override in overrides:
            if override.startswith("~"):
                _remove_overridden(values, override[1:].partition("=")[0])
        merged = OmegaConf.create(values)
        for override in overrides:
            if not override.startswith("~"):
                merged = _assign(merged, _assignment(override, values))
        return merged
    except (OSError, ValueError, TypeError, AttributeError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(
            f"The config or an override cannot be read: {error}\n"
            """An override is key=value. A value with braces needs two pairs of quotes: 'key="{a} {b}"'."""
        ) from None


def _plain(value: Any) -> Any:
    """Converts paths and NumPy values to the plain types that YAML would give."""
    if isinstance(value, Mapping) and not isinstance(value, DictConfig):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _assign(config: DictConfig, assignment: str) -> Any:
    """Applies one override. A block with `_component_` replaces the old block and all its arguments."""
    key, change = assignment.partition("=")[0], OmegaConf.from_dotlist([assignment])
    block: Any = OmegaConf.to_container(change)
    for name in key.split("."):
        block = block.get(name) if isinstance(block, dict) else None
    if isinstance(block, dict) and "_component_" in block:
        OmegaConf.update(config, key, None)
    return OmegaConf.merge(config, change)


def _assignment(override: str, values: Mapping[str, Any]) -> str:
    key, equals, value = override.partition("=")
    track_credentials(key, value)  # an error in its syntax would quote it
    if not equals or key.startswith("-"):
        raise ValueError(f"got {override}")
    if value == "None":
        value = "null"
    is_block = key in BLOCKS or (isinstance(values.get(key), dict) and "_component_" in values[key])
    if is_block and value != "null" and not value.startswith(("{", "${")):
        key += "._component_"
    # Keep it a string, since its leading zeros are part of a file name.
    return f"{key}=!!str {value}" if "max_filename" in key else f"{key}={value}"


def _remove_overridden(values: Any, key: str) -> None:
    """Removes a dotted key, and any block that this leaves empty."""
    first, _, rest = key.partition(".")
    if not isinstance(values, dict) or first not in values:
        raise ValueError(f"there is no key {key} to remove.")
    if rest:
        _remove_overridden(values[first], rest)
    if not rest or not values[first]:
        del values[first]


def parse_config(raw: DictConfig, schema: type[T], ignore_others: bool = False) -> T:
    """Returns the config as an instance of `schema`. `ignore_others` skips unknown top-level keys.

    If there are errors, it raises them all together.
    """
    values, errors = resolve(raw)
    written: Any = OmegaConf.to_container(raw)
    track_config_secrets(written, values)
    others = values.keys() - schema.model_fields.keys()
    for key in others if ignore_others else _variables(raw) & others:
        del values[key]
    if getattr(schema, "takes_any_recipes_config", False):
        _drop_other_recipes_keys(values, schema)
    errors |= masked_settings(values)
    complete_default_blocks(values, schema)

    # Checks across keys run only if all are valid, so a second pass uses defaults for the invalid ones.
    for _ in range(2):
        try:
            parsed = schema.model_validate(values)
        except ValidationError as failure:
            for error in failure.errors():
                for key, message in explain(error, schema).items():
                    errors.setdefault(key, message)
            for key in errors:
                _remove(values, key)
            values = _placeholders(schema) | values
        else:
            break
    if errors:
        raise ConfigErrors(errors.values())
    return parsed


def parse_block(values: dict[str, Any], schema: type[T], key: str = "") -> T:
    """Validates one nested block against `schema`. `key` is the block's path in the config."""
    try:
        return schema.model_validate(values)
    except ValidationError as failure:
        messages = (message for error in failure.errors() for message in explain(error, schema).values())
        raise ConfigErrors(f"{key}.{message}" if key else message for message in messages) from None


def resolve(raw: DictConfig) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the values with each `${...}` resolved, and an error for each top-level key that failed."""
    values, errors = {}, {}
    for key in map(str, raw):
        try:
            value = raw[key]
            is_container = OmegaConf.is_config(value)
            values[key] = (
                OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if is_container else value
            )
        except OmegaConfBaseException as error:
            errors[key] = f"{error.full_key or key}: {str(error).splitlines()[0]}"
    return values, errors


def complete_default_blocks(values: dict[str, Any], schema: Any) -> None:
    """Lets `loss.beta=0.3` set an argument of the default loss."""
    for name, field in schema.model_fields.items():
        if isinstance(block := values.get(name), dict) and "_component_" not in block:
            default = field.get_default(call_default_factory=True)
            if isinstance(default, dict) and "_component_" in default:
                values[name] = default | block


def _placeholders(schema: Any) -> dict[str, Any]:
    """Returns empty values for the required keys, so that a missing key hides no other error."""
    required = {name: field.annotation for name, field in schema.model_fields.items() if field.is_required()}
    kinds = {name: typing.get_origin(hint) or hint for name, hint in required.items()}
    return {name: kind() for name, kind in kinds.items() if kind in (str, dict)}


def _variables(raw: DictConfig) -> set[str]:
    """Returns the names used as ${key}. Such a top-level key is a variable, and not a misspelling."""
    return set(re.findall(r"\$\{(\w+)", str(OmegaConf.to_container(raw))))


def _drop_other_recipes_keys(values: dict[str, Any], schema: Any) -> None:
    """Drops unknown keys with a warning, since they may be a fork's. Those under `eval` stay errors."""
    for key in schema.unused_blocks:
        values.pop(key, None)
    try:
        schema.model_validate(values)
    except ValidationError as failure:
        unknown = [error["loc"] for error in failure.errors() if error["type"] in UNKNOWN_KEY_ERRORS]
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


def load_config(raw: DictConfig, schema: type[T], given: tuple[str, ...] = ()) -> T:
    """Works like `parse_config`, and also checks the component blocks, except those `given` as objects.

    Blocks that would import torch are checked last, and only if all else is right or torch is loaded anyway.
    """
    try:
        cfg, errors = parse_config(raw, schema), []
    except ConfigErrors as found:
        errors = found.messages
    known = schema.model_fields.keys() - {*given, *getattr(schema, "unused_blocks", ())}
    values = {key: value for key, value in resolve(raw)[0].items() if key in known}
    complete_default_blocks(values, schema)
    errors += out_of_range(values)
    blocks = {key: block for key in BLOCKS if isinstance(block := _at(values, key), dict)}
    slow = [key for key, block in blocks.items() if str(block.get("_component_")).startswith(SLOW_IMPORTS)]
    for key in [*(key for key in blocks if key not in slow), *slow]:
        if key not in slow or not errors or "torchtune" in sys.modules:
            errors += _block_errors(blocks[key], key)
    if errors:
        raise ConfigErrors(errors)
    return cfg


def out_of_range(values: Mapping[str, Any]) -> Iterator[str]:
    """A user's own loss may mean something else by the same names, so it is left to check them itself."""
    is_known_loss = str(_at(values, "loss._component_")).startswith(("torchtune.", "torchtune_judges."))
    for key, (allowed, holds) in RANGES.items():
        value = _at(values, key) if is_known_loss or not key.startswith("loss.") else None
        if value is not None and not (isinstance(value, int | float) and holds(value)):
            yield f"{key}: must be a number {allowed}, got {value!r}."


def _block_errors(block: dict[str, Any], key: str) -> list[str]:
    if str(block.get("_component_")).startswith("bitsandbytes."):  # whether it can work depends on the dtype
        return []
    num_arguments, keywords = BLOCKS[key]
    try:
        bind(block, key, *[None] * num_arguments, **dict.fromkeys(keywords))
    except InputError as error:
        return error.messages if isinstance(error, ConfigErrors) else [str(error)]
    return []


def _at(values: Any, key: str) -> Any:
    for name in key.split("."):
        values = values.get(name) if isinstance(values, Mapping) else None
    return values
