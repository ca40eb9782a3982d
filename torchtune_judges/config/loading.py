"""Checks a whole config, its `_component_` blocks included, and reports all mistakes at once."""

import sys
import typing
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from omegaconf import DictConfig

from torchtune_judges.components import bind
from torchtune_judges.config.parsing import complete_default_blocks, parse_config, resolve
from torchtune_judges.errors import InputError, Mistakes

T = TypeVar("T")

# Each block, with what the run itself will pass: so many arguments, and these keywords.
BLOCKS: dict[str, tuple[int, tuple[str, ...]]] = {
    "dataset": (1, ("required_columns",)),
    "judge": (0, ("rank",)),
    "eval.judge": (0, ("rank",)),
    "loss": (0, ()),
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


def load_config(raw: DictConfig, schema: type[T], given: tuple[str, ...] = ()) -> T:
    """As `parse_config`, but it looks into the blocks too, other than those that are `given` as objects.

    Blocks that would import torch are checked last, and only if all else is right or torch is loaded anyway.
    """
    try:
        cfg, mistakes = parse_config(raw, schema), []
    except Mistakes as found:
        mistakes = found.messages
    known = typing.get_type_hints(schema).keys() - {*given, *getattr(schema, "unused_blocks", ())}
    values = {key: value for key, value in resolve(raw)[0].items() if key in known}
    complete_default_blocks(values, schema)
    mistakes += out_of_range(values)
    blocks = {key: block for key in BLOCKS if isinstance(block := _at(values, key), dict)}
    slow = [key for key, block in blocks.items() if str(block.get("_component_")).startswith(SLOW_IMPORTS)]
    for key in [*(key for key in blocks if key not in slow), *slow]:
        if key not in slow or not mistakes or "torchtune" in sys.modules:
            mistakes += _block_mistakes(blocks[key], key)
    if mistakes:
        raise Mistakes(mistakes)
    return cfg


def out_of_range(values: Mapping[str, Any]) -> Iterator[str]:
    for key, (allowed, holds) in RANGES.items():
        value = _at(values, key)
        if value is not None and not (isinstance(value, int | float) and holds(value)):
            yield f"{key}: must be a number {allowed}, got {value!r}."


def _block_mistakes(block: dict[str, Any], key: str) -> list[str]:
    if str(block.get("_component_")).startswith("bitsandbytes."):  # whether it can work depends on the dtype
        return []
    num_arguments, keywords = BLOCKS[key]
    try:
        bind(block, key, *[None] * num_arguments, **dict.fromkeys(keywords))
    except InputError as error:
        return error.messages if isinstance(error, Mistakes) else [str(error)]
    return []


def _at(values: Any, key: str) -> Any:
    for name in key.split("."):
        values = values.get(name) if isinstance(values, Mapping) else None
    return values
