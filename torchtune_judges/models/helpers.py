"""Loads the transformers models that judges use."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from torchtune_judges.errors import InputError

# transformers patches its classes while it loads. Two loads at once can leave tied weights unset.
_LOADING = threading.Lock()


def open_helper(loader: Callable[..., Any], name: str, **options: Any) -> Any:
    try:
        return loader(name, **options)
    except OSError as error:
        raise InputError(f'The model "{name}" cannot be loaded: {error}') from None


def load_helper(auto_class: Any, name: str, device: str | None) -> Any:
    """By default on this process's GPU, if there is one. On a GPU it is in bf16."""
    place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    dtype = torch.bfloat16 if place.type == "cuda" else torch.float32
    with _LOADING:
        model, report = open_helper(auto_class.from_pretrained, name, dtype=dtype, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them at random, and the judge would be noise.
        raise InputError(f'"{name}" is no trained {type(model).__name__}: it lacks {", ".join(missing[:3])}.')
    return model.to(place).eval()
