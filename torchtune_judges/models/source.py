"""Opens a pretrained model from a folder or the hub, picks its back end, and saves it as a new folder."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers.models.auto import modeling_auto

from torchtune_judges.config.blocks import LoraConfig
from torchtune_judges.errors import InputError
from torchtune_judges.models.base import LazyWeights, ModelShape, NamedTensors
from torchtune_judges.models.config_files import (
    copy_config_files,
    copy_tokenizer,
    read_json,
    with_legacy_rope_keys,
)
from torchtune_judges.models.files import ADAPTER_CONFIG, ModelFiles, naming
from torchtune_judges.models.hf import HFArchitecture, probe_model
from torchtune_judges.models.native import Architecture, unsupported_reason
from torchtune_judges.models.peft import StoredAdapter, write_adapter_config
from torchtune_judges.models.quantized import check_quantization, dequantized
from torchtune_judges.models.tokenizer import ChatTokenizer, HuggingFaceTokenizer, has_tokenizer
from torchtune_judges.models.weights import combined_digest, tensor_digests, write_shards
from torchtune_judges.processes import World
from torchtune_judges.storage.atomic import publishing
from torchtune_judges.storage.ownership import DTYPE_RECORD, read_record

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}

GENERATORS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
GENERATOR_ENDINGS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True, eq=False)
class ModelSource:
    """A pretrained model with lazy weights, so a config can be checked before they are downloaded or read."""

    folder: Path
    config: Any  # a transformers config
    arch: ModelShape
    tokenizer: ChatTokenizer
    weights: Callable[[], LazyWeights]
    export_dtype: torch.dtype | None = None  # if it differs from the run's compute dtype
    stop_ids: frozenset[int] = frozenset()  # the run's stop tokens, in addition to the tokenizer's
    changes: Mapping[str, Any] = field(default_factory=dict)  # where `config` departs from the folder's
    hub_id: str | None = None
    adapter: StoredAdapter | None = None  # to apply on top of these weights
    quantized_base: Path | None = None  # where a QLoRA run writes these weights, as NF4 rounds them
    _digests: dict[str, str] = field(default_factory=dict)  # filled on first use

    @property
    def origin(self) -> tuple[str, str | None]:
        """The name and the revision under which the model can be found from anywhere."""
        return (self.hub_id, self.folder.name) if self.hub_id else (str(self.folder.resolve()), None)

    @property
    def chat_template(self) -> Any:
        """The chat template, or a dict of named templates. It is None for a torchtune tokenizer."""
        return (
            self.tokenizer.inner.chat_template if isinstance(self.tokenizer, HuggingFaceTokenizer) else None
        )

    def trained_under_lora(self) -> LazyWeights:
        """Returns the stored values of what LoRA trains: an earlier adapter, or a reward model's head."""
        if self.arch.head_parameters:
            return self.weights()
        return self.adapter.weights() if self.adapter else {}

    def tensor_digests(self, world: World | None = None) -> dict[str, str]:
        """Hashes each base tensor, not the adapter's. With a `world`, every rank must make the first call."""
        if not self._digests:
            self._digests.update(tensor_digests(self.weights(), world))
        return self._digests

    def describe_adapter(self, folder: Path, lora: LoraConfig, dtype: str) -> None:
        """Writes PEFT's config for an adapter of this model, and our note of what it was trained on."""
        name, revision = self.origin
        for_peft = (str(self.quantized_base), None) if self.quantized_base else (name, revision)
        write_adapter_config(folder, self.arch, lora, *for_peft)
        base = {"weights": combined_digest(self.tensor_digests()), "quantized": lora.quantize_base}
        note = {"dtype": dtype, "base": {"name": name, "revision": revision, **base}}
        if self.arch.head_parameters:  # it decides which token a decoder's score is read at
            note["pad_token_id"] = self.changes["pad_token_id"]
        (folder / DTYPE_RECORD).write_text(json.dumps(note), encoding="utf-8")

    def save_tokenizer(self, folder: Path) -> None:
        own = self.tokenizer
        loaded = own if isinstance(own, HuggingFaceTokenizer) else HuggingFaceTokenizer(self.folder)
        copy_tokenizer(self.folder, folder, type(loaded.inner).__name__)

    def save_tensors(
        self, tensors: NamedTensors, dtype: torch.dtype, folder: Path, notes: Mapping[str, str] | None = None
    ) -> None:
        """Writes a copy of the source's folder with these weights. It appears only once it is complete."""
        with publishing(folder, notes) as draft:
            self.save_config_files(draft, dtype)
            write_shards(tensors, draft)

    def save_config_files(self, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        """Writes all of a Hugging Face folder but its weights, which are to be in `dtype`."""
        changes = {**self.changes, "dtype": str(dtype).removeprefix("torch.")}
        if "rope_parameters" in changes:
            changes = with_legacy_rope_keys(changes)
        copy_config_files(self.folder, folder, changes, self.tokenizer.stop_ids | self.stop_ids)


def open_pretrained(
    name: str,
    key: str = "pretrained",
    revision: str | None = None,
    world: World | None = None,
    may_untie: bool = True,
    trust_remote_code: bool = False,
    will_run: bool = True,
) -> ModelSource:
    """Opens the model in a folder or at a hub id. For an adapter's folder, it also opens the base model.

    With a `world`, rank 0 resolves the hub's files for all. Every rank must call this, and later `weights()`.
    A model on the Hugging Face back end is probed only if `will_run` is true.
    """
    with naming(key, name):
        files = ModelFiles.find(name, revision, trust_remote_code, world)
        return (
            _open_adapter(files, may_untie)
            if files.is_adapter
            else open_model_files(files, may_untie, will_run)
        )


def open_model_files(files: ModelFiles, may_untie: bool, will_run: bool) -> ModelSource:
    if (files.folder / ADAPTER_CONFIG).is_file():
        raise InputError(
            "It holds both a whole model and an adapter, which transformers would apply on top. If the "
            f"weights include it already, remove {ADAPTER_CONFIG}. If not, give the adapter its own folder."
        )
    config = read_generator_config(files)
    may_untie = may_untie and getattr(config, "tie_word_embeddings", False)
    changes = {"tie_word_embeddings": False} if may_untie and _has_own_output_layer(files) else {}
    config.update(changes)
    arch = read_shape(config, files.folder, files.trust_remote_code, files.world, will_run)
    tokenizer = HuggingFaceTokenizer(files.folder, files.trust_remote_code, arch.vocab_size)

    @cache
    def weights() -> LazyWeights:
        stored = dequantized(files.weights())
        return with_native_names(stored, arch.tied_embeddings) if isinstance(arch, Architecture) else stored

    return ModelSource(files.folder, config, arch, tokenizer, weights, changes=changes, hub_id=files.hub_id)


def with_native_names(weights: LazyWeights, is_tied: bool) -> LazyWeights:
    """Accepts what transformers does: a model saved without its head, or either one of two tied tensors."""
    if "embed_tokens.weight" in weights:
        return {name if name == HEAD else f"model.{name}": read for name, read in weights.items()}
    if is_tied and EMBEDDING not in weights:
        return {EMBEDDING if name == HEAD else name: read for name, read in weights.items()}
    return weights


def _open_adapter(files: ModelFiles, may_untie: bool) -> ModelSource:
    adapter, world, trust = StoredAdapter.open(files.folder), files.world, files.trust_remote_code
    role = f"its base model, as {DTYPE_RECORD} names it" if adapter.lora.quantize_base else "its base model"
    with naming(role, adapter.base):
        source = open_model_files(files.find_base(adapter.base, adapter.revision), may_untie, will_run=True)
    source = replace(source, adapter=adapter.fitted_to(source.arch))
    is_pinned = source.hub_id is not None and adapter.revision is not None
    if adapter.base_digest and not is_pinned:
        _check_same_weights(adapter, combined_digest(source.tensor_digests(world)))
    if has_tokenizer(files.folder):
        _check_same_tokenizer(HuggingFaceTokenizer(files.folder, trust), source.tokenizer, adapter)
    return source


def _check_same_weights(adapter: StoredAdapter, digest: str) -> None:
    if digest != adapter.base_digest:
        raise InputError(
            f"It was trained on other weights than those that are now in {adapter.base}. "
            "Put that model back, or use the run's merged model."
        )


def _check_same_tokenizer(own: Any, base: Any, adapter: StoredAdapter) -> None:
    # Our adapters copy the base's tokenizer. With a config.json beside it, transformers may add tokens.
    has_other_tokens = adapter.base_digest is None and len(own.inner) != len(base.inner)
    if has_other_tokens or own.inner.chat_template != base.inner.chat_template:
        raise InputError(
            "The adapter has another chat template or other tokens than its base. "
            "Merge it into its base, and save the result with the adapter's tokenizer."
        )


def _has_own_output_layer(files: ModelFiles) -> bool:
    """Returns whether the stored output layer differs from the embedding. transformers then unties them."""
    if not {HEAD, EMBEDDING} <= set(files.tensor_names()):
        return False
    weights = files.weights()
    return not torch.equal(weights[HEAD](), weights[EMBEDDING]())


def read_generator_config(files: ModelFiles) -> Any:
    """Reads the transformers config, which must describe a causal language model that can be finetuned."""
    stored = files.stored_config()
    check_quantization(stored)
    family, classes = stored.get("model_type"), stored.get("architectures") or []
    own_classes = [names[family] for names in GENERATORS if family in names]
    has_code = "AutoModelForCausalLM" in stored.get("auto_map", ())
    config = files.read_config(needs_own_code=has_code and not own_classes)
    generates = all(name.endswith(GENERATOR_ENDINGS) or name in own_classes for name in classes[:1])
    if not (has_code or (own_classes and generates)) or stored.get("is_encoder_decoder"):
        raise InputError(
            f'The architecture {classes or ""} of type "{family}" is not supported. '
            "Supported: causal language models."
        )
    return config


def read_shape(
    config: Any, folder: Path, trust_remote_code: bool, world: World | None, will_run: bool
) -> ModelShape:
    """Picks the back end and returns the shape. The native one is preferred, as more of its work is fused."""
    runs_own_code = trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if not runs_own_code and unsupported_reason(config) is None:
        return Architecture.from_config(config)
    try:
        arch = HFArchitecture.from_config(config, read_json(folder / "config.json"), runs_own_code)
        if not will_run:
            return arch
        if world is None:
            return probe_model(arch, torch.device("cpu"), torch.float32)
        return probe_model(arch, world.device, world.dtype, warn=world.is_main)
    except (InputError, ImportError, ValueError) as error:
        raise InputError(f'The type "{config.model_type}" is not supported: {error}.') from None


def dtype_name(dtype: torch.dtype) -> str:
    return "bf16" if dtype == torch.bfloat16 else "fp32"


def dtype_note(dtype: torch.dtype) -> dict[str, str]:
    """Returns the name and text of the file that records a saved model's or adapter's training dtype."""
    return {DTYPE_RECORD: json.dumps({"dtype": dtype_name(dtype)})}


def noted_dtype(model: Path) -> torch.dtype | None:
    return DTYPES.get(read_record(model / DTYPE_RECORD).get("dtype", ""))
