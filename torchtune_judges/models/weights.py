"""Reads, gathers, hashes and writes a model's weights, one tensor or one file at a time."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from torchtune_judges.errors import InputError
from torchtune_judges.models.base import LanguageModel, LazyWeights, NamedTensors, Reader
from torchtune_judges.processes import World

SHARD_BYTES = 2 * 10**9
INDEX = "model.safetensors.index.json"


def read_parts(parts: Sequence[str], shape: torch.Size, weights: LazyWeights) -> Tensor:
    """Reads the tensors with these names, concatenates them, and checks the result's shape."""
    if missing := [part for part in parts if part not in weights]:
        raise InputError(f"The model's files lack the tensor {missing[0]}, which its config calls for.")
    whole = torch.cat([weights[part]() for part in parts]) if len(parts) > 1 else weights[parts[0]]().clone()
    if whole.shape != shape:
        raise InputError(
            f"{' + '.join(parts)} has the shape {tuple(whole.shape)} in the model's files, "
            f"but its config calls for {tuple(shape)}."
        )
    return whole


def load_weights(model: LanguageModel, weights: LazyWeights) -> None:
    """Loads the weights into the model, or into this rank's shard of it. It makes no collective call."""
    read = model.reader(weights)
    load_parameters(model, read)
    load_constants(model, read)


@torch.no_grad()
def load_parameters(model: LanguageModel, read: Reader) -> None:
    for name, parameter in model.state_dict().items():
        whole = read(name, parameter.shape)
        if isinstance(parameter, DTensor):
            whole = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
        parameter.copy_(whole)


def load_constants(model: LanguageModel, read: Reader) -> None:
    for name, constant in model.constants.items():
        constant.copy_(read(name, constant.shape))


def set_plain(model: LanguageModel, name: str, tensor: Tensor) -> None:
    """Puts a plain attribute in place of a parameter or a buffer."""
    path, _, kind = name.rpartition(".")
    module = model.get_submodule(path)
    module._parameters.pop(kind, None)
    module._buffers.pop(kind, None)
    vars(module)[kind] = tensor


def full_weights(
    model: LanguageModel | Mapping[str, Tensor], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Yields each parameter unsharded, one at a time. Every rank must exhaust the iterator."""
    # Activation checkpointing's wrapper drops its own prefix from a state dict's names.
    for name, parameter in (model.state_dict() if isinstance(model, LanguageModel) else model).items():
        if not isinstance(parameter, DTensor):
            yield name, parameter.to(dtype)
        elif parameter.device_mesh.size() == 1:  # the shard is whole, and a gather would cost the host time
            yield name, parameter.to_local().to(dtype)
        else:
            yield name, cast(DTensor, parameter.to(dtype)).full_tensor()


def digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def tensor_digests(weights: LazyWeights, world: World | None) -> dict[str, str]:
    """Hashes each tensor. With a `world`, the ranks share the reading, and every rank must call this."""
    names = sorted(weights) if world is None else sorted(weights)[world.rank :: world.size]
    own = [(name, digest(weights[name]().flatten().view(torch.uint8).numpy())) for name in names]
    return dict(own if world is None else world.gather_lists(own))


def combined_digest(digests: dict[str, str]) -> str:
    return digest(repr(sorted(digests.items())).encode())


def write_shards(tensors: NamedTensors, folder: Path) -> None:
    contents: list[list[str]] = []
    total = 0
    for shard in _in_shards(tensors):
        save_file(shard, folder / f"{len(contents)}.partial", {"format": "pt"})
        contents.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()

    # Each file's name includes the number of files, which is known only now.
    count = len(contents)
    files = [f"model-{number + 1:05d}-of-{count:05d}.safetensors" for number in range(count)]
    for number, file in enumerate(files if count > 1 else ["model.safetensors"]):
        (folder / f"{number}.partial").rename(folder / file)
    if count > 1:
        places = {name: file for file, names in zip(files, contents, strict=True) for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _in_shards(tensors: NamedTensors) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.cpu().contiguous()
        size += tensor.nbytes
    yield shard
