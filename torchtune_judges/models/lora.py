"""LoRA (arXiv 2106.09685): a low-rank update beside each frozen matrix of the layers."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtune_judges.config.schema import LoraConfig
from torchtune_judges.models.architecture import Architecture
from torchtune_judges.models.decoder import Decoder
from torchtune_judges.models.frozen import dense
from torchtune_judges.models.linear import Linear
from torchtune_judges.models.weights import LazyWeights, hf_names, output_sizes


class AdaptedLinear(nn.Module):
    """A fused projection has an adapter for each of its parts, stacked in `lora_A` and `lora_B`."""

    def __init__(self, base: Any, inputs: int, outputs: list[int], lora: LoraConfig) -> None:
        super().__init__()
        self.base = base
        self.outputs = outputs
        self.scale = lora.alpha / lora.rank
        self.lora_A = nn.Parameter(torch.empty(len(outputs) * lora.rank, inputs, device="meta"))
        self.lora_B = nn.Parameter(torch.empty(sum(outputs), lora.rank, device="meta"))
        self._kept_factor: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        factor = (
            second_factor(self.lora_B, self.outputs, self.scale)
            if self._kept_factor is None
            else self._kept_factor
        )
        return self.base(x, F.linear(F.linear(x, self.lora_A), factor, self.base.bias))

    def keep_factor(self) -> None:
        """Saves a sampler the launches that build it. It changes in place, so captured graphs see it."""
        factor = second_factor(self.lora_B, self.outputs, self.scale)
        self._kept_factor = factor if self._kept_factor is None else self._kept_factor.copy_(factor)


def second_factor(lora_b: Tensor, outputs: list[int], scale: float) -> Tensor:
    """[all outputs, parts * rank], so that one product serves all parts."""
    return scale * torch.block_diag(*lora_b.split(outputs))


class AdaptedDecoder(Decoder):
    """Shares the weights of a frozen `base`. Its parameters are the adapters, on the meta device at first."""

    def __init__(self, base: Decoder, lora: LoraConfig) -> None:
        super().__init__(base.arch, base.frequencies.device, base.kernels)
        self.lora = lora
        object.__setattr__(self, "base", base)  # not as a child, which wrappers would reach into
        for path, module in list(self.named_modules()):
            if isinstance(module, Linear):
                outputs = output_sizes(f"{path}.weight", module.out_features, base.arch)
                self.set_submodule(
                    path, AdaptedLinear(base.get_submodule(path), module.in_features, outputs, lora)
                )
            elif hasattr(module, "weight"):
                self.set_submodule(path, base.get_submodule(path))


def count_parameters(arch: Architecture, rank: int) -> int:
    q_dim, kv_dim = arch.num_heads * arch.head_dim, 2 * arch.num_kv_heads * arch.head_dim
    return arch.num_layers * rank * (7 * arch.dim + 2 * q_dim + kv_dim + 3 * arch.mlp_dim)


def fresh_adapters(model: AdaptedDecoder, seed: int) -> LazyWeights:
    """Under Hugging Face's names. B is 0, so the model starts as its base. A is seeded by its name."""

    def uniform(name: str, inputs: int) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        return (2 * torch.rand(model.lora.rank, inputs, generator=generator) - 1) / math.sqrt(inputs)

    weights: dict[str, Callable[[], Tensor]] = {}
    for path, module in model.named_modules():
        if isinstance(module, AdaptedLinear):
            weights |= {
                name: partial(uniform, name, module.lora_A.shape[1]) for name in hf_names(f"{path}.lora_A")
            }
            sizes = zip(hf_names(f"{path}.lora_B"), module.outputs, strict=True)
            weights |= {name: partial(torch.zeros, size, model.lora.rank) for name, size in sizes}
    return weights


def merged_weights(model: AdaptedDecoder, adapters: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Each of the base's tensors in fp32, with its update from the whole `adapters` added."""
    base: Any = model.base
    for name, stored in base.tensors.items():
        path, _, kind = name.rpartition(".")
        weight = dense(stored).float()
        if kind == "weight" and f"{path}.lora_A" in adapters:
            first, second = (adapters[f"{path}.lora_{letter}"].float() for letter in "AB")
            outputs = output_sizes(name, len(weight), model.arch)
            weight = weight + second_factor(second, outputs, model.lora.alpha / model.lora.rank) @ first
        yield name, weight
