"""Reads a YAML file and its command-line overrides, by torchtune's rules but without loading torch."""

import argparse
import os
from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchtune_judges.config.loading import BLOCKS
from torchtune_judges.config.secrets import track_credentials
from torchtune_judges.errors import InputError


def read_config(argv: list[str]) -> DictConfig:
    """From `--config FILE key=value ...`. With `--config none`, or no such flag, the overrides are all."""
    parser = argparse.ArgumentParser(usage="%(prog)s --config FILE [key=value ...]")
    parser.add_argument("--config", default="none")
    args, overrides = parser.parse_known_args(argv)
    return with_overrides({} if args.config == "none" else args.config, overrides)


def with_overrides(
    config: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str]
) -> DictConfig:
    """`key=value` sets a key, or the `_component_` of a block. `~key` removes one."""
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
                _remove(values, override[1:].partition("=")[0])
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
    """Paths and NumPy's numbers become what YAML would have."""
    if isinstance(value, Mapping) and not isinstance(value, DictConfig):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _assign(config: DictConfig, assignment: str) -> Any:
    """A block that names a component replaces the old one, whose arguments were another component's."""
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
    # Its leading zeros are part of a file's name.
    return f"{key}=!!str {value}" if "max_filename" in key else f"{key}={value}"


def _remove(values: Any, key: str) -> None:
    """A block that this leaves empty goes too."""
    first, _, rest = key.partition(".")
    if not isinstance(values, dict) or first not in values:
        raise ValueError(f"there is no key {key} to remove.")
    if rest:
        _remove(values[first], rest)
    if not rest or not values[first]:
        del values[first]
