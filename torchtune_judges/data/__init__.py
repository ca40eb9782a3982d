"""Reads prompt files and turns them into batches of token ids."""

import importlib
from typing import TYPE_CHECKING, Any

from torchtune_judges.data.dataset import PromptDataset, build_dataset, prompt_dataset
from torchtune_judges.data.mixtures import mixture
from torchtune_judges.data.stored import demonstration_dataset, pair_dataset

if TYPE_CHECKING:
    from torchtune_judges.data.loader import Position, PromptBatch, PromptLoader

__all__ = [
    "Position",
    "PromptBatch",
    "PromptDataset",
    "PromptLoader",
    "build_dataset",
    "demonstration_dataset",
    "mixture",
    "pair_dataset",
    "prompt_dataset",
]


def __getattr__(name: str) -> Any:
    """Imports the loader lazily, so that checking a `dataset` block does not import torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.loader"), name)
