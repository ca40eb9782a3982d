"""Builds a transformers model without its weights, and finds its parts."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText


def build_skeleton(
    config: Any, trust_remote_code: bool, dtype: torch.dtype = torch.float32, attention: str = "eager"
) -> Any:
    """Builds the text model with parameters on the meta device. Buffers are real, as files lack RoPE's."""
    with parameters_on_meta():
        model = generator_class(config).from_config(
            copy.deepcopy(config),
            trust_remote_code=trust_remote_code,
            dtype=dtype,
            attn_implementation=attention,
        )
    _drop_other_modalities(model)
    return model.eval()  # without dropout


def generator_class(config: Any) -> Any:
    """Returns the auto class that loads this model. Some multimodal ones are not registered as causal."""
    has_code = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    is_causal = has_code or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForCausalLM if is_causal else AutoModelForImageTextToText


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def _drop_other_modalities(model: Any) -> None:
    """Removes all of a multimodal model's weights but those of its language model and its output layer."""
    if model.config.get_text_config() is model.config:
        return
    kept = [path_of(model, part) for part in (model.get_decoder(), model.get_output_embeddings())]
    for name, _ in [*model.named_parameters(), *model.named_buffers()]:
        if not any(name.startswith(f"{path}.") or not path for path in kept):
            path, _, kind = name.rpartition(".")
            setattr(model.get_submodule(path), kind, None)


def path_of(model: nn.Module, part: nn.Module) -> str:
    return next(path for path, module in model.named_modules() if module is part)


def find_layers(model: nn.Module) -> nn.ModuleList:
    return max(
        (module for module in model.modules() if isinstance(module, nn.ModuleList)), key=count_parameters
    )


def find_mixers(model: nn.Module) -> list[nn.Module]:
    """Returns the recurrent modules, which pass state between tokens. A child Conv1d identifies them."""
    return [
        module
        for module in find_layers(model).modules()
        if any(isinstance(child, nn.Conv1d) for child in module.children())
    ]


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def is_fixed(parameter: nn.Parameter) -> bool:
    """Returns whether a parameter is left untrained. That includes scalars, which FSDP cannot shard."""
    return not parameter.requires_grad or parameter.ndim == 0
