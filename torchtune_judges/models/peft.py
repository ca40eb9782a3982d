"""Reads and writes an adapter in PEFT's format, which vLLM loads too."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from torchtune_judges.config.blocks import LoraConfig
from torchtune_judges.errors import InputError
from torchtune_judges.models.base import ModelShape
from torchtune_judges.models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from torchtune_judges.models.lora import split_adapters
from torchtune_judges.storage.ownership import DTYPE_RECORD, read_record

# Any other key that is set may make an adapter compute something else than standard LoRA.
HONOURED = {"peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora"}
HARMLESS = {
    *["task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config"],
    # These say which tensors are stored, and `fitted_to` checks the tensors themselves.
    *[
        "target_modules",
        "exclude_modules",
        "layers_to_transform",
        "layers_pattern",
        "bias",
        "modules_to_save",
    ],
    # These matter only in PEFT's own training, or beside a key that is refused.
    *[
        "lora_dropout",
        "fan_in_fan_out",
        "eva_config",
        "ensure_weight_tying",
        "megatron_core",
        "qalora_group_size",
    ],
}
# The others, such as PiSSA, OLoRA, CorDA and LoftQ, change the base model's weights too.
INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
TEXT_HALF = "language_model."
PREFIX, SUFFIX = "base_model.model.", ".weight"  # of a stored tensor's name


@dataclass(frozen=True)
class StoredAdapter:
    folder: Path
    base: str
    revision: str | None
    lora: LoraConfig
    base_digest: str | None = None  # a hash of the weights that it was trained on, if we wrote it
    infix: str = ""  # a part of its tensor names that the model's names lack

    @classmethod
    def open(cls, folder: Path) -> "StoredAdapter":
        config = read_record(folder / ADAPTER_CONFIG)
        if config.get("peft_type") != "LORA" or not all(
            map(config.get, ("base_model_name_or_path", "r", "lora_alpha"))
        ):
            raise InputError(f"Its {ADAPTER_CONFIG} must describe a LoRA adapter, and name its base model.")
        if (init := config.pop("init_lora_weights", True)) not in INITS_THAT_KEEP_THE_BASE:
            raise InputError(
                f"An adapter with init_lora_weights={init} belongs to a changed copy of its base model. "
                "Merge it into its base first, with PEFT."
            )
        if unsupported := [key for key, value in config.items() if value and key not in HONOURED | HARMLESS]:
            raise InputError(
                f"An adapter with {unsupported[0]} is not supported. Merge it into its base first."
            )
        alpha = config["lora_alpha"] * (math.sqrt(config["r"]) if config.get("use_rslora") else 1)
        noted = read_record(folder / DTYPE_RECORD).get("base", {})
        lora = LoraConfig(rank=config["r"], alpha=alpha, quantize_base=noted.get("quantized", False))
        base = config["base_model_name_or_path"], config.get("revision")
        if lora.quantize_base:  # PEFT is given a rounded copy, which would change if it were quantized again
            base = noted["name"], noted["revision"]
        return cls(folder, *base, lora, noted.get("weights"))

    def weights(self) -> dict[str, Any]:
        """Returns the tensors as `LazyWeights`, named after the Hugging Face modules that they adapt."""
        try:
            tensors = load_file(self.folder / ADAPTER_WEIGHTS)
        except (OSError, SafetensorError) as error:
            raise InputError(f"{self.folder / ADAPTER_WEIGHTS} cannot be read: {error}") from None
        return {
            name.removeprefix(PREFIX).removesuffix(SUFFIX).replace(self.infix, "", 1): tensor.detach
            for name, tensor in tensors.items()
        }

    def fitted_to(self, arch: ModelShape) -> "StoredAdapter":
        """Matches its names to `arch`. It may be for a multimodal model, whose text part alone we load."""
        known = {f"{module}.lora_{letter}" for module in _modules(arch) for letter in "AB"}
        fitted = self if any(TEXT_HALF in name for name in known) else replace(self, infix=TEXT_HALF)
        if others := fitted.weights().keys() - known:
            raise InputError(
                f"{self.folder} has {min(others)}, but only the layers' projections can be adapted."
            )
        return fitted

    def check_continued_by(self, lora: LoraConfig | None) -> None:
        if lora is None or lora.rank != self.lora.rank or not math.isclose(lora.alpha, self.lora.alpha):
            raise InputError(
                f"lora: {self.folder} is an adapter. To go on from it, set lora.rank={self.lora.rank} and "
                f"lora.alpha={self.lora.alpha:.12g}. For a full finetune, start from a merged model."
            )
        if self.lora.quantize_base and not lora.quantize_base:
            raise InputError(
                f"lora: {self.folder} was trained on a quantized base, and is another model without it. "
                "Set lora.quantize_base=true, or start from the merged model."
            )


def _modules(arch: ModelShape) -> list[str]:
    return [part for projection in arch.projections.values() for part in projection.parts]


def _head_module(parameter: str) -> str:
    return "pooler" if ".pooler." in parameter else parameter.removeprefix("lm.").partition(".")[0]


def write_adapter_config(
    folder: Path, arch: ModelShape, lora: LoraConfig, base: str, revision: str | None
) -> None:
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _modules(arch),
    }
    if heads := sorted({_head_module(name) for name in arch.head_parameters}):
        config |= {"task_type": "SEQ_CLS", "modules_to_save": heads}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def write_adapter_weights(folder: Path, adapters: Mapping[str, Tensor], arch: ModelShape) -> None:
    """Writes a model's unsharded, stacked adapters under PEFT's names."""
    tensors = {PREFIX + name: tensor for name, tensor in split_adapters(adapters, arch)}
    save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})
