"""Lets small updates count when fp32 weights compute in bf16, and measures how many did.

Pretrained weights sit exactly on the bf16 grid, so an update of under half a grid step would change nothing
in the forward pass. A weight that starts at a random place within its rounding interval instead crosses to
the next bf16 value with a probability proportional to the update, so rounded weights follow on average.
"""

import math
import zlib

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torchtune_judges.processes import World

HALF_STEP = 2**15  # of the bf16 grid, in units of fp32's last bit
BELOW_FP16 = 2**13 - 1  # the bits of an fp32 value that are 0 if it came from bf16 or fp16
CHUNK = 2**22
WATCHED_WEIGHTS = 2**20


@torch.no_grad()
def dither_within_bf16(model: nn.Module, seed: int) -> None:
    """Moves each fp32 weight within its own rounding interval, so that the bf16 model stays the same.

    A draw depends on the seed, the parameter's name and the weight's index in it, not on the sharding.
    """
    for name, parameter in model.state_dict().items():
        generator = np.random.PCG64([seed, zlib.crc32(name.encode())]).advance(_shard_start(parameter))
        for chunk in _flat_shard(parameter).split(CHUNK):
            draws = generator.random_raw(len(chunk)) % (2 * HALF_STEP - 1)
            offsets = torch.from_numpy(draws.astype(np.int32)).to(chunk.device) - (HALF_STEP - 1)
            rounded = chunk.bfloat16().float()
            scattered = (rounded.view(torch.int32) + offsets).view(torch.float32)
            # Skip weights with finer bits, which are off the grid already, and 0, which has no real interval.
            is_coarse = (chunk.view(torch.int32) & BELOW_FP16 == 0) & (rounded != 0)
            chunk.copy_(torch.where(is_coarse, scattered, chunk))


class WeightMonitor:
    """Tracks about a million evenly spaced weights, or all of a smaller model, in the compute dtype."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self.parameters = list(model.parameters())
        self.world = world
        size = sum(parameter.numel() for parameter in self.parameters)
        # The stride is odd, since an even one would hit only a few columns of each matrix.
        self.spacing = math.ceil(size / WATCHED_WEIGHTS) // 2 * 2 + 1
        self.offsets = [-_shard_start(parameter) % self.spacing for parameter in self.parameters]
        self.start = self._watched()

    def share_moved(self) -> float:
        """Returns the share of tracked weights that have changed, over all ranks. Every rank must call it."""
        moved = int((self._watched() != self.start).sum())
        return self.world.total(moved) / self.world.total(len(self.start))

    @torch.no_grad()
    def _watched(self) -> Tensor:
        parts = zip(map(_flat_shard, self.parameters), self.offsets, strict=True)
        return torch.cat([weights[offset :: self.spacing] for weights, offset in parts]).to(self.world.dtype)


def _flat_shard(parameter: Tensor) -> Tensor:
    return (parameter.to_local() if isinstance(parameter, DTensor) else parameter).view(-1)


def _shard_start(parameter: Tensor) -> int:
    """Returns the index in the flattened, full parameter at which this rank's shard starts."""
    if not isinstance(parameter, DTensor):
        return 0
    # FSDP splits rows as `torch.chunk` does, over the mesh's last dimension.
    mesh = parameter.device_mesh
    rows = math.ceil(len(parameter) / mesh.shape[-1])
    return rows * mesh.get_local_rank(mesh.ndim - 1) * parameter.shape[1:].numel()
