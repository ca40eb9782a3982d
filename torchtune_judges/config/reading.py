"""Reads a YAML file and its command-line overrides, by torchtune's rules."""

import os
from itertools import pairwise

import yaml
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException
from torchtune.config._parse import TuneRecipeArgumentParser
from torchtune.config._utils import _merge_yaml_and_cli_args

from torchtune_judges.errors import InputError


def read_config(argv: list[str]) -> DictConfig:
    """From `--config FILE key=value ...`. This is torchtune's `config.parse`, with its errors as messages.

    With `--config none`, or with no `--config`, the overrides are all there is.
    """
    if not any(word.startswith("--config") for word in argv):
        argv = ["--config", "none", *argv]
    argv = [os.devnull if pair == ("--config", "none") else pair[1] for pair in pairwise(["", *argv])]
    try:
        return _merge_yaml_and_cli_args(*TuneRecipeArgumentParser().parse_known_args(argv))
    except (OSError, ValueError, TypeError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(
            f"The config or an override cannot be read: {error}\n"
            """An override is key=value. A value with braces needs two pairs of quotes: 'key="{a} {b}"'."""
        ) from None
