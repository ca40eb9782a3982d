"""Random weights of a model's real shapes, in the memory of one matrix, to run it before its own load."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn

from torchtune_judges.models.stock.architecture import StockArchitecture
from torchtune_judges.models.stock.decoder import StockDecoder
from torchtune_judges.models.stock.skeleton import is_fixed

SMALL = 2**16  # a tensor of up to this size has values of its own
ALIGNMENT = 16  # in elements. A GPU's grouped product needs it of each expert's matrix.
SHIFTS = 2**12  # the places in the pool at which a larger one may start


class StandIn:
    """A large tensor is a view of one pool of random numbers. If it exceeds that, its rows overlap."""

    def __init__(self, arch: StockArchitecture, device: torch.device, dtype: torch.dtype, seed: int) -> None:
        self.device = device
        self.dtype = dtype
        self.seed = seed
        parameters = dict(StockDecoder(arch, device, dtype).named_parameters())
        sizes = [shape.inputs * shape.outputs for shape in arch.projections.values()]
        for tensor in parameters.values():
            sizes.append(2 * tensor[0].numel() + len(tensor) * (2 * ALIGNMENT if tensor.ndim > 2 else 2))
        self.size = max(sizes)
        self.pool = self._normal("pool", self.size + ALIGNMENT * SHIFTS) * arch.dim**-0.5

    def read(self, name: str, shape: torch.Size) -> Tensor:
        """The sizes keep attention from being flat, and a deep model from blowing rounding errors up."""
        if len(shape) == 1:
            return 0.1 * self._normal(name, *shape) + (0 if name.endswith("bias") else 0.5)
        if shape.numel() <= SMALL:
            return self._normal(name, *shape) * shape[-1] ** -0.5
        row = torch.empty(shape[1:], device="meta")
        step = min(row.numel(), (self.size - row.numel()) // max(1, shape[0] - 1))
        if len(shape) > 2 and step < row.numel():
            step -= step % ALIGNMENT
        return self.pool.as_strided(
            shape, (step, *row.stride()), ALIGNMENT * (zlib.crc32(name.encode()) % SHIFTS)
        )

    def ours(self, arch: StockArchitecture) -> StockDecoder:
        model = StockDecoder(arch, self.device, self.dtype)
        return _filled(model, lambda name, shape: model.read(self.read, name, shape))

    def plain(self, arch: StockArchitecture) -> Any:
        """The model as transformers has it."""
        return _filled(arch.skeleton(self.dtype), self.read).to(self.device)

    def _normal(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(f"{self.seed} {name}".encode()))
        return torch.randn(shape, generator=generator, device=self.device).to(self.dtype)


def _filled(model: Any, read: Any) -> Any:
    """Tied parameters stay tied."""
    values = {
        id(meta): nn.Parameter(torch.ones(meta.shape) if is_fixed(meta) else read(name, meta.shape))
        for name, meta in model.named_parameters()
    }
    for name, meta in list(model.named_parameters(remove_duplicate=False)):
        path, _, kind = name.rpartition(".")
        setattr(model.get_submodule(path), kind, values[id(meta)])
    return model
