"""Writes weights where the servers can read them: in full, as `sparse_disk` patches, or as an adapter."""

import hashlib
import json
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from torchtune_judges.config.blocks import LoraConfig
from torchtune_judges.errors import RunError
from torchtune_judges.models import LanguageModel, ModelSource
from torchtune_judges.models.base import NamedTensors
from torchtune_judges.models.peft import write_adapter_config, write_adapter_weights
from torchtune_judges.models.weights import full_weights, write_shards
from torchtune_judges.processes import World
from torchtune_judges.sampling.vllm.server import VERSION_PREFIX

INDEX_BYTES = 4
FILE_BYTES = 10**9  # start a new patch file past this size, since writer and server each hold one in memory


@dataclass(frozen=True)
class WeightFiles:
    name: str
    full: Path | None = None  # the full weights. None means the model that the server was started with.
    first_patch: int = 0  # the patches up to this number are empty
    last_patch: int = 0
    adapter: Path | None = None

    @property
    def patches(self) -> Path:
        assert self.full is not None
        return self.full.with_name("patches")


class WeightWriter:
    """Writes each weight version, one file at a time. Only rank 0 writes, but every rank must call it."""

    def __init__(self, weights_dir: Path, run: Path, source: ModelSource, world: World) -> None:
        self.source = source
        self.world = world
        self.token = world.from_main(secrets.token_hex(4))
        # A run's folders share a stem, so that it can find those that it left behind when it was killed.
        self._stem = VERSION_PREFIX + hashlib.sha256(bytes(run.resolve())).hexdigest()[:8]
        self.folder = weights_dir.resolve() / f"{self._stem}-visitor-{self.token}"
        self._num_emptied = 0  # how many of the first patch files have been emptied
        self._bytes_written = 0
        self._count = 0
        self._newest = WeightFiles("")
        self._sent: dict[str, Tensor] = {}  # this rank's shards as the servers have them, on the CPU
        self._patch_bytes = 0  # since full weights were last written

    def as_started(self) -> WeightFiles:
        """Returns a version for the servers' initial model plus the source's adapter. It writes nothing."""
        adapter = self.source.adapter.folder.resolve() if self.source.adapter else None
        return WeightFiles(self._next_name(), adapter=adapter)

    def stored(self) -> WeightFiles:
        """Returns a version with the source's weights, copied from its files."""
        if self.source.adapter is not None:
            return self.as_started()
        name, tensors = self._next_name(), ((key, read()) for key, read in self.source.weights().items())
        self._on_main(lambda: self._write_full(tensors, self.folder / name))
        return WeightFiles(name, self.folder / name)

    def adapters(self, state: Mapping[str, Tensor], lora: LoraConfig) -> WeightFiles:
        name, adapters = self._next_name(), dict(full_weights(state, self.world.dtype))

        def write() -> int:
            write_adapter_config(self.folder / name, self.source.arch, lora, *self.source.origin)
            write_adapter_weights(self.folder / name, adapters, self.source.arch)
            return _size(self.folder / name)

        self._bytes_written += self._on_main(write)
        return WeightFiles(name, adapter=self.folder / name)

    def weights(self, state: Mapping[str, Tensor], may_patch: bool, last_patch: int) -> WeightFiles:
        """Writes a version as patches, or in full if the patches since the last full write would be as large.

        `last_patch` is the highest patch number that a server has seen, perhaps from another run.
        """
        dtype, newest, name = self.world.dtype, self._newest, self._next_name()
        if may_patch and self._sent and last_patch <= newest.last_patch:
            changed = sum(
                int((_shard(state[key]).to(dtype).cpu() != old).sum()) for key, old in self._sent.items()
            )
            size = self.world.total(changed) // self.world.replicas * (INDEX_BYTES + dtype.itemsize)
            if self._patch_bytes + size < self.source.arch.num_parameters * dtype.itemsize:
                changes = self._changes(state)
                number = self._on_main(lambda: self._write_patches(changes, newest), changes)
                self._bytes_written += size
                self._patch_bytes += size
                self._newest = replace(newest, name=name, last_patch=number)
                return self._newest

        self._sent = {key: _shard(state[key]).to("cpu", dtype, copy=True) for key in state if may_patch}
        tensors, folder, number = (
            full_weights(state, dtype),
            self.folder / name,
            max(last_patch, newest.last_patch),
        )
        size = self._on_main(
            lambda: self._write_full(self._as_stored(tensors, with_untrained=True), folder), tensors
        )
        self._bytes_written += size
        self._patch_bytes = 0
        self._newest = WeightFiles(name, folder, number, number)
        return self._newest

    def take_bytes_written(self) -> int:
        """Returns the bytes written since the last call."""
        count, self._bytes_written = self._bytes_written, 0
        return count

    def remove_all_but(self, *versions: WeightFiles) -> None:
        kept = [path for one in versions for path in (one.adapter, one.full)]
        for path in self.folder.glob(f"{VERSION_PREFIX}*"):
            if path not in kept:
                shutil.rmtree(path, ignore_errors=True)

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def take_over_run(self) -> None:
        """Removes the folders that a killed run left. Only the trainer may, as it holds the run's lock."""
        self.folder = self.folder.with_name(f"{self._stem}-{self.token}")
        for path in self.folder.parent.glob(f"{self._stem}-{'[0-9a-f]' * len(self.token)}"):
            if self.world.is_main:
                shutil.rmtree(path, ignore_errors=True)
        self.world.barrier()

    def _changes(self, state: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yields each unsharded parameter with NaN where it is unchanged, so one gather is enough."""
        for name, old in self._sent.items():
            marked = state[name].to(self.world.dtype, copy=True)
            new = _shard(marked).to("cpu", copy=True)
            _shard(marked).masked_fill_((new == old).to(marked.device), torch.nan)
            self._sent[name] = new
            yield name, marked.full_tensor() if isinstance(marked, DTensor) else marked

    def _as_stored(self, tensors: NamedTensors, with_untrained: bool) -> Iterator[tuple[str, Tensor]]:
        stored = self.source.weights()
        if not with_untrained:
            stored = dict.fromkeys(stored, lambda: torch.empty(0))
        return self._skeleton.as_stored(tensors, lambda: stored)

    @cached_property
    def _skeleton(self) -> LanguageModel:
        return self.source.arch.build_model(torch.device("cpu"), self.world.dtype)

    def _write_full(self, tensors: NamedTensors, folder: Path) -> int:
        self.source.save_config_files(folder, self.world.dtype)
        write_shards(tensors, folder)
        return _size(folder)

    def _write_patches(self, changes: NamedTensors, version: WeightFiles) -> int:
        """Writes the changes as patch files, and returns the last file's number."""
        version.patches.mkdir(exist_ok=True)
        # vLLM reads all patches, from the first. Those for earlier full weights, which are no longer sampled,
        # must therefore be empty.
        for earlier in range(self._num_emptied, version.first_patch):
            write_patches([], version.patches, earlier)
        self._num_emptied = version.first_patch
        return write_patches(
            self._as_stored(changes, with_untrained=False), version.patches, version.last_patch
        )

    def _on_main(self, write: Callable[[], int], gathers: Iterable[object] = ()) -> int:
        """Runs `write` on rank 0 and broadcasts its result. All ranks exhaust `gathers`, even if it fails."""
        try:
            result = write() if self.world.is_main else 0
        except (OSError, SafetensorError) as error:
            raise RunError(
                f"sampling.server.weights_dir: {self.folder} could not be written: {error}"
            ) from None
        finally:
            for _ in gathers:
                pass
        return self.world.from_main(result)

    def _next_name(self) -> str:
        self._count += 1
        return f"{VERSION_PREFIX}{self.token}-{self._count}"


def _shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


class _Patch(NamedTuple):
    name: str
    shape: list[int]
    indices: Tensor  # flat
    values: Tensor


def write_patches(tensors: NamedTensors, folder: Path, after: int) -> int:
    """Writes one or more patch files, and returns the last number. NaN marks an unchanged weight."""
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
    # A slow server may still be reading the file that this replaces.
    save_file(tensors, folder / "partial", metadata)
    (folder / "partial").replace(folder / f"patch-{number:012d}.safetensors")
