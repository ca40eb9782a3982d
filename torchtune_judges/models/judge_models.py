"""Loads the transformers models that judges use."""

import copy
import threading
from collections.abc import Callable
from typing import Any

import torch

from torchtune_judges.errors import InputError

# transformers patches its classes while it loads. Two loads at once can leave tied weights unset.
_LOADING = threading.Lock()


def load_pretrained(loader: Callable[..., Any], name: str, **options: Any) -> Any:
    try:
        return loader(name, **options)
    except OSError as error:
        raise InputError(f'The model "{name}" cannot be loaded: {error}') from None


def judge_model_place(device: str | None) -> tuple[torch.device, torch.dtype]:
    """Returns a judge model's device (by default this rank's GPU, if any) and dtype (bf16 on a GPU)."""
    place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    return place, torch.bfloat16 if place.type == "cuda" else torch.float32


def judge_model_bytes(
    auto_class: Any, config: Any, device: str | None, planned: torch.device, tokens: int
) -> int:
    """Estimates a model's memory on the `planned` device, with one layer's activations for `tokens`."""
    place, dtype = judge_model_place(device)
    if place.type != planned.type or place.index not in (None, planned.index):
        return 0
    with _LOADING, torch.device("meta"):
        model = auto_class.from_config(copy.deepcopy(config))
    linears = [module for module in model.base_model.modules() if isinstance(module, torch.nn.Linear)]
    dim = model.get_input_embeddings().embedding_dim
    widest = max((linear.out_features for linear in linears), default=4 * dim)
    return (model.num_parameters() + tokens * (4 * widest + 12 * dim)) * dtype.itemsize


def load_judge_model(auto_class: Any, name: str, device: str | None) -> Any:
    place, dtype = judge_model_place(device)
    with _LOADING:
        model, report = load_pretrained(
            auto_class.from_pretrained, name, dtype=dtype, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them at random, and the judge would be noise.
        raise InputError(f'"{name}" is no trained {type(model).__name__}: it lacks {", ".join(missing[:3])}.')
    return model.to(place).eval()
