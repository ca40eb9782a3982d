"""Moves weights between Hugging Face's names and the decoder's fused, and perhaps sharded, parameters."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from torchtune_judges.errors import InputError
from torchtune_judges.models.architecture import HF_MODULES, Architecture
from torchtune_judges.models.family import LanguageModel, LazyWeights, Reader


def hf_names(name: str) -> list[str]:
    """The Hugging Face tensors that a parameter stacks."""
    *layer, module, kind = name.split(".")
    prefix = f"model.layers.{layer[1]}." if layer else ""
    return [f"{prefix}{part}.{kind}" for part in HF_MODULES[module]]


def output_sizes(name: str, total: int, arch: Architecture) -> list[int]:
    """The rows of each tensor that a parameter stacks."""
    if ".qkv." in name:
        return [count * arch.head_dim for count in (arch.num_heads, arch.num_kv_heads, arch.num_kv_heads)]
    count = len(hf_names(name))
    return [total // count] * count


def read_stacked(name: str, shape: torch.Size, weights: LazyWeights) -> Tensor:
    return read_parts(hf_names(name), shape, weights)


def read_parts(parts: Sequence[str], shape: torch.Size, weights: LazyWeights) -> Tensor:
    """The tensors with these names, stacked."""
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
    """Fills the model, or this process's shard of it. There is no collective call."""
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


def whole_weights(
    model: LanguageModel | Mapping[str, Tensor], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Each parameter, unsharded, one at a time. Every process must run through all of them."""
    for name, parameter in (model.state_dict() if isinstance(model, LanguageModel) else model).items():
        # Activation checkpointing's wrapper drops its own prefix from a state dict's names.
        weight = parameter.to(dtype)
        yield name, weight.full_tensor() if isinstance(weight, DTensor) else weight


def to_hf(name: str, weight: Tensor, arch: Architecture) -> dict[str, Tensor]:
    """Splits one whole parameter into Hugging Face's tensors, on the CPU."""
    parts = weight.split(output_sizes(name, len(weight), arch))
    return {key: part.to("cpu", copy=True) for key, part in zip(hf_names(name), parts, strict=True)}
