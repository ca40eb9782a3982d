"""Writes changed weights in the format of vLLM's `sparse_disk` back end."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from torchtune_judges.models.family import NamedTensors

INDEX_BYTES = 4
FILE_BYTES = 10**9  # after which a new file is begun, since both sides hold one whole


class _Patch(NamedTuple):
    name: str
    shape: list[int]
    indices: Tensor  # flat
    values: Tensor


def write_patches(tensors: NamedTensors, folder: Path, after: int) -> int:
    """NaN marks a weight that is unchanged. It writes one file or more, and returns the last number."""
    waiting: list[_Patch] = []
    for name, tensor in tensors:
        indices = tensor.isnan().logical_not_().flatten().nonzero().squeeze(1)
        if len(indices):
            narrow = torch.int32 if tensor.numel() <= 2**31 else torch.int64
            waiting.append(_Patch(name, list(tensor.shape), indices.to(narrow), tensor.flatten()[indices]))
        if sum(patch.indices.nbytes + patch.values.nbytes for patch in waiting) > FILE_BYTES:
            after += 1
            _write_file(waiting, folder, after)
            waiting = []
    _write_file(waiting, folder, after + 1)
    return after + 1


def _write_file(patches: list[_Patch], folder: Path, number: int) -> None:
    entries = [
        {"name": one.name, "shape": one.shape, "group": 0, "count": len(one.indices)} for one in patches
    ]
    tensors = {
        f"0.{field}": torch.cat([getattr(one, field) for one in patches])
        for field in ("indices", "values")
        if patches
    }
    metadata = {"format": "sparse_disk/1", "patches": json.dumps(entries)}
    # A server that is late may still be reading the file that this replaces.
    save_file(tensors, folder / "partial", metadata)
    (folder / "partial").replace(folder / f"patch-{number:012d}.safetensors")
