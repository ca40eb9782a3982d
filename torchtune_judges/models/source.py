"""A pretrained model before its weights are read, and the Hugging Face folder that it is saved to."""

import copy
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig

from torchtune_judges.errors import InputError
from torchtune_judges.files import draft_of, publish
from torchtune_judges.models.architecture import FAMILIES, Architecture
from torchtune_judges.models.hub import fetch
from torchtune_judges.models.tokenizer import ChatTokenizer, HuggingFaceTokenizer
from torchtune_judges.models.weights import LazyWeights
from torchtune_judges.processes import World

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]
WEIGHT_FILES = ["model*.safetensors"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class ModelSource:
    """Opening one is quick, so a config can be checked before `weights()` downloads or reads anything."""

    folder: Path
    config: Any  # a transformers config
    arch: Architecture
    tokenizer: ChatTokenizer
    weights: Callable[[], LazyWeights]
    export_dtype: torch.dtype | None = None  # if not the type that the run computes in

    def save(self, weights: dict[str, torch.Tensor], folder: Path) -> None:
        """Writes a Hugging Face folder with these weights. It appears only once it is whole."""
        draft = draft_of(folder)
        shutil.rmtree(draft, ignore_errors=True)
        self.save_description(draft, next(iter(weights.values())).dtype)
        save_torch_state_dict(weights, draft)
        publish(folder)

    def save_description(self, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        """Writes all of a Hugging Face folder but its weights, which are to be in `dtype`."""
        config = copy.deepcopy(self.config)
        config.dtype = dtype
        config.save_pretrained(folder)
        self.tokenizer.save(folder)
        if (generation := self.folder / "generation_config.json").exists():
            shutil.copyfile(generation, folder / generation.name)


def open_pretrained(
    name: str, key: str = "pretrained", revision: str | None = None, world: World | None = None
) -> ModelSource:
    """The model in a folder, or at a hub id.

    With a `world`, one process asks the hub for all. Each must then call this, and later `weights()`.
    """
    local = Path(name).expanduser()
    is_local = local.is_dir()
    try:
        folder = local if is_local else fetch(name, revision, SMALL_FILES, world)
        config = read_config(folder)
        arch, tokenizer = Architecture.from_config(config), HuggingFaceTokenizer(folder)
    except InputError as error:
        raise InputError(f'{key}: "{name}": {error}') from None

    @cache
    def weights() -> LazyWeights:
        # A snapshot's folder is named after its commit, so the weights belong to the config that was read.
        return _open_weights(folder if is_local else fetch(name, folder.name, WEIGHT_FILES, world))

    return ModelSource(folder, config, arch, tokenizer, weights)


def read_config(folder: Path) -> Any:
    """The folder's transformers config, if it is of a supported family."""
    path = folder / "config.json"
    if not path.is_file():
        raise InputError("The folder has no config.json.")
    raw = json.loads(path.read_text(encoding="utf-8"))
    family, [kind, *_] = raw.get("model_type"), raw.get("architectures") or ["ForCausalLM"]
    if family not in FAMILIES or not kind.endswith("ForCausalLM"):
        raise InputError(
            f'The architecture {raw.get("architectures") or ""} of type "{family}" is not supported. '
            f"Supported: causal language models of the types {', '.join(FAMILIES)}."
        )
    return AutoConfig.from_pretrained(folder)


def _open_weights(folder: Path) -> LazyWeights:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        files = {"model.safetensors"}
    elif index.exists():
        files = set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values())
    else:
        raise InputError(f"{folder} has no model.safetensors. Save the model with save_pretrained().")
    weights: dict[str, Callable[[], torch.Tensor]] = {}
    for file in files:
        try:
            with safe_open(folder / file, "pt") as reader:
                weights |= {name: partial(_read_tensor, folder / file, name) for name in reader.keys()}  # noqa: SIM118
        except (SafetensorError, FileNotFoundError) as error:
            raise InputError(f"{folder / file} cannot be read: {error}. Download it again.") from None
    return weights


def _read_tensor(path: Path, name: str) -> torch.Tensor:
    with safe_open(path, "pt") as reader:
        return reader.get_tensor(name)
