"""Writes a model's tensors as safetensors files, while holding no more than one file's worth."""

import json
from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from torchtune_judges.models.family import NamedTensors

SHARD_BYTES = 2 * 10**9
INDEX = "model.safetensors.index.json"


def write_shards(tensors: NamedTensors, folder: Path) -> None:
    contents: list[list[str]] = []
    total = 0
    for shard in _in_shards(tensors):
        save_file(shard, folder / f"{len(contents)}.partial", {"format": "pt"})
        contents.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()

    # A file's name holds their number, which is known only now.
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
