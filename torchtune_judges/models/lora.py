"""LoRA (arXiv 2106.09685): a low-rank update beside each frozen matrix of the layers."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from torchtune_judges.config.schema import LoraConfig
from torchtune_judges.models.builders import build_model
from torchtune_judges.models.family import LanguageModel, LazyWeights, ModelShape, Projection, Reader
from torchtune_judges.models.frozen import FrozenLinear, dense
from torchtune_judges.models.linear import linear
from torchtune_judges.models.weights import read_parts, set_plain


class AdaptedLinear(nn.Module):
    """A fused projection has an adapter for each of its parts, stacked in `lora_A` and `lora_B`."""

    def __init__(self, base: FrozenLinear, shape: Projection, lora: LoraConfig) -> None:
        super().__init__()
        self.base = base
        self.weight = base.weight  # some transformers models look up its type
        self.outputs = list(shape.parts.values())
        self.scale = lora.alpha / lora.rank
        self.lora_A = nn.Parameter(torch.empty(len(self.outputs) * lora.rank, shape.inputs, device="meta"))
        self.lora_B = nn.Parameter(torch.empty(shape.outputs, lora.rank, device="meta"))
        self._kept_factor: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        factor = (
            second_factor(self.lora_B, self.outputs, self.scale)
            if self._kept_factor is None
            else self._kept_factor
        )
        rows = x.flatten(0, -2)
        low_rank = linear(rows, self.lora_A)
        if x.dtype == torch.float32:
            out = self.base(rows).addmm_(low_rank, factor.T)
        else:  # added before the product is rounded. Afterwards, a small update would round away.
            out = self.base(rows, linear(low_rank, factor, self.base.bias))
        return out.unflatten(0, x.shape[:-1])

    def keep_factor(self) -> None:
        """Saves a sampler the launches that build it. It changes in place, so captured graphs see it."""
        factor = second_factor(self.lora_B, self.outputs, self.scale)
        self._kept_factor = factor if self._kept_factor is None else self._kept_factor.copy_(factor)


def second_factor(lora_b: Tensor, outputs: list[int], scale: float) -> Tensor:
    """[all outputs, parts * rank], so that one product serves all parts."""
    return scale * torch.block_diag(*lora_b.split(outputs))


def with_adapters(base: LanguageModel, lora: LoraConfig) -> LanguageModel:
    """A model that shares the weights of a frozen `base`. Its parameters are the adapters, as yet empty."""
    model = build_model(base.arch, base.device, base.head.weight.dtype, base.kernels)
    model.lora = lora
    vars(model)["base"] = base  # not as a child, which wrappers would reach into
    model.copy_constants(base)
    for name, tensor in base.frozen.items():
        set_plain(model, name, tensor)
    for path, shape in base.arch.projections.items():
        model.set_submodule(path, AdaptedLinear(base.get_submodule(path), shape, lora))  # type: ignore[arg-type]
    return model


def count_parameters(arch: ModelShape, rank: int) -> int:
    return rank * sum(len(shape.parts) * shape.inputs + shape.outputs for shape in arch.projections.values())


def fresh_adapters(arch: ModelShape, rank: int, seed: int) -> LazyWeights:
    """Under Hugging Face's names. B is 0, so the model starts as its base. A is seeded by its name."""

    def uniform(name: str, inputs: int) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        return (2 * torch.rand(rank, inputs, generator=generator) - 1) / math.sqrt(inputs)

    weights: dict[str, Callable[[], Tensor]] = {}
    for shape in arch.projections.values():
        for part, outputs in shape.parts.items():
            weights[f"{part}.lora_A"] = partial(uniform, f"{part}.lora_A", shape.inputs)
            weights[f"{part}.lora_B"] = partial(torch.zeros, outputs, rank)
    return weights


def adapter_reader(arch: ModelShape, weights: LazyWeights) -> Reader:
    def read(name: str, shape: torch.Size) -> Tensor:
        path, _, kind = name.rpartition(".")
        return read_parts([f"{part}.{kind}" for part in arch.projections[path].parts], shape, weights)

    return read


def starting_adapters(arch: ModelShape, rank: int, seed: int, stored: LazyWeights) -> Reader:
    """Those that are `stored`, and fresh ones for the other projections."""
    return adapter_reader(arch, {**fresh_adapters(arch, rank, seed), **stored})


def split_adapters(adapters: Mapping[str, Tensor], arch: ModelShape) -> Iterator[tuple[str, Tensor]]:
    """From the whole, stacked parameters to one tensor for each Hugging Face module."""
    for name, stacked in adapters.items():
        path, _, kind = name.rpartition(".")
        parts = arch.projections[path].parts
        pieces = stacked.chunk(len(parts)) if kind == "lora_A" else stacked.split(list(parts.values()))
        for part, piece in zip(parts, pieces, strict=True):
            yield f"{part}.{kind}", piece.to("cpu", copy=True)


def merged_weights(
    base: LanguageModel, adapters: Mapping[str, Tensor], lora: LoraConfig
) -> Iterator[tuple[str, Tensor]]:
    """Each of the base's tensors in fp32, with its update from the whole `adapters` added."""
    for name, stored in base.frozen.items():
        weight, path = dense(stored).float(), name.removesuffix(".weight")
        if shape := base.arch.projections.get(path):
            first, second = (adapters[f"{path}.lora_{letter}"].float() for letter in "AB")
            weight = (
                weight + second_factor(second, list(shape.parts.values()), lora.alpha / lora.rank) @ first
            )
        yield name, weight
