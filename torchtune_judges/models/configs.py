"""Reads a folder's config.json, and chooses the family that is to compute its model."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig
from transformers import __version__ as transformers_version
from transformers.models.auto import modeling_auto

from torchtune_judges.errors import InputError
from torchtune_judges.models.architecture import Architecture, obstacle
from torchtune_judges.models.description import read_json
from torchtune_judges.models.family import ModelShape
from torchtune_judges.models.stock import StockArchitecture, survey
from torchtune_judges.processes import World

GENERATORS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
GENERATOR_ENDINGS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def read_config(folder: Path, trust_remote_code: bool = False) -> Any:
    """The folder's transformers config, if it is a causal language model's."""
    if not (folder / "config.json").is_file():
        raise InputError("The folder has no config.json.")
    try:
        stored = read_json(folder / "config.json")
    except json.JSONDecodeError as error:
        raise InputError(f"Its config.json is not JSON: {error}") from None
    family, classes = stored.get("model_type"), stored.get("architectures") or []
    own_classes = [names[family] for names in GENERATORS if family in names]
    has_code = "AutoModelForCausalLM" in stored.get("auto_map", ())
    if has_code and not own_classes and not trust_remote_code:
        raise InputError(
            f'The type "{family}" is computed by Python files that come with the model. They would run with '
            "your rights, so read them, then set trust_remote_code=true (for export, --trust-remote-code)."
        )
    if not has_code and family not in CONFIG_MAPPING:
        raise InputError(
            f'transformers {transformers_version} does not know the type "{family}". Upgrade it.'
        )
    generates = all(name.endswith(GENERATOR_ENDINGS) or name in own_classes for name in classes[:1])
    if not (has_code or (own_classes and generates)) or stored.get("is_encoder_decoder"):
        raise InputError(
            f'The architecture {classes or ""} of type "{family}" is not supported. '
            "Supported: causal language models."
        )
    if stored.get("quantization_config"):
        raise InputError("A quantized model cannot be finetuned. Use its unquantized weights.")
    return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def read_shape(
    config: Any, folder: Path, trust_remote_code: bool, world: World | None, will_run: bool
) -> ModelShape:
    """Our own decoder's where that computes the same, since more of its work is fused."""
    runs_own_code = trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if not runs_own_code and obstacle(config) is None:
        return Architecture.from_config(config)
    try:
        arch = StockArchitecture.from_config(config, read_json(folder / "config.json"), runs_own_code)
        if not will_run:
            return arch
        if world is None:
            return survey(arch, torch.device("cpu"), torch.float32)
        return survey(arch, world.device, world.dtype, warn=world.is_main)
    except (InputError, ImportError, ValueError) as error:
        raise InputError(f'The type "{config.model_type}" is not supported: {error}.') from None
