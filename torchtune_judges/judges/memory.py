"""The memory that the judges' own models take on a process's device, for the memory plan."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch


def judge_bytes(judges: Sequence[Any], device: torch.device, row_tokens: int) -> float:
    """`row_tokens` is the length of the longest prompt with its completion.

    A part that loads its model later tells its size by a method `memory_bytes(device, row_tokens)`. A torch
    module that a part holds already is measured.
    """
    parts = {id(part): part for judge in judges for part in _parts(judge)}.values()
    planned = [part for part in parts if hasattr(part, "memory_bytes")]
    holders = [part for part in parts if not hasattr(part, "memory_bytes")]
    held = (one for part in holders for one in (part, *getattr(part, "__dict__", {}).values()))
    weights = {id(w): w for one in held if isinstance(one, torch.nn.Module) for w in one.parameters()}
    loaded = sum(weight.nbytes for weight in weights.values() if weight.device == device)
    return loaded + sum(part.memory_bytes(device, row_tokens) for part in planned)


def _parts(judge: Any) -> Iterator[Any]:
    yield getattr(judge, "__self__", judge)  # a reward may be a method
    for part in getattr(judge, "named_parts", {}).values():
        yield from _parts(part)
