"""Opens a pretrained model from a folder or the hub, picks its back end, and saves it as a new folder."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import filter_repo_objects, tqdm
from safetensors import SafetensorError, safe_open
from transformers import CONFIG_MAPPING, AutoConfig
from transformers import __version__ as transformers_version
from transformers.models.auto import modeling_auto

from torchtune_judges.config.schema import LoraConfig
from torchtune_judges.errors import InputError
from torchtune_judges.models.base import LazyWeights, ModelShape, NamedTensors
from torchtune_judges.models.config_files import (
    copy_config_files,
    copy_tokenizer,
    read_json,
    with_legacy_rope_keys,
)
from torchtune_judges.models.hf import HFArchitecture, probe_model
from torchtune_judges.models.native import Architecture, unsupported_reason
from torchtune_judges.models.peft import ADAPTER_CONFIG, StoredAdapter, write_adapter_config
from torchtune_judges.models.tokenizer import ChatTokenizer, HuggingFaceTokenizer, has_tokenizer
from torchtune_judges.models.weights import INDEX, combined_digest, tensor_digests, write_shards
from torchtune_judges.processes import World
from torchtune_judges.storage.atomic import publishing
from torchtune_judges.storage.ownership import CONFIG_FILES, DTYPE_RECORD, read_record

SMALL_FILES = [*CONFIG_FILES, INDEX]
WEIGHT_FILES = ["model*.safetensors"]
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
    local = Path(name).expanduser()
    is_local = local.is_dir()
    try:
        if (local / ADAPTER_CONFIG).is_file() and not any(local.glob(WEIGHT_FILES[0])):
            adapter = StoredAdapter.open(local)
            if Path(adapter.base, ADAPTER_CONFIG).is_file():
                raise InputError(f"Its base model, {adapter.base}, is an adapter too.")
            role = (
                f"its base model, as {DTYPE_RECORD} names it"
                if adapter.lora.quantize_base
                else "its base model"
            )
            source = open_pretrained(
                adapter.base, role, adapter.revision, world, may_untie, trust_remote_code
            )
            source = replace(source, adapter=adapter.fitted_to(source.arch))
            is_pinned = source.hub_id is not None and adapter.revision is not None
            if adapter.base_digest and not is_pinned:
                _check_same_weights(adapter, combined_digest(source.tensor_digests(world)))
            if has_tokenizer(local):
                _check_same_tokenizer(
                    HuggingFaceTokenizer(local, trust_remote_code), source.tokenizer, adapter
                )
            return source
        folder = (
            local
            if is_local
            else fetch(name, revision, SMALL_FILES + (["*.py"] if trust_remote_code else []), world)
        )
        config = read_model_config(folder, trust_remote_code)
        may_untie = may_untie and getattr(config, "tie_word_embeddings", False)
        is_untied = may_untie and is_local and _has_own_output_layer(folder)
        changes = {"tie_word_embeddings": False} if is_untied else {}
        config.update(changes)
        arch = read_shape(config, folder, trust_remote_code, world, will_run)
        tokenizer = HuggingFaceTokenizer(folder, trust_remote_code, arch.vocab_size)
    except InputError as error:
        raise InputError(f'{key}: "{name}": {error}') from None

    @cache
    def weights() -> LazyWeights:
        if is_local:
            return _open_weights(folder)
        # A snapshot's folder is named after its commit, so the weights belong to the config that was read.
        snapshot = fetch(name, folder.name, WEIGHT_FILES, world)
        if may_untie and _has_own_output_layer(snapshot):
            raise InputError(
                f'{key}: "{name}" has an output layer of its own, though its config says that it is tied. '
                f"To train it untied, as transformers reads it, name the download: {key}={snapshot}"
            )
        return _open_weights(snapshot)

    return ModelSource(
        folder, config, arch, tokenizer, weights, changes=changes, hub_id=None if is_local else name
    )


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


def _has_own_output_layer(folder: Path) -> bool:
    """Returns whether the stored output layer differs from the embedding. transformers then unties them."""
    weights = tensors_in(folder.glob(WEIGHT_FILES[0]))
    names = ("lm_head.weight", "model.embed_tokens.weight")
    return all(name in weights for name in names) and not torch.equal(*(weights[name]() for name in names))


def _open_weights(folder: Path) -> LazyWeights:
    index = folder / INDEX
    if (folder / "model.safetensors").exists():
        files = {"model.safetensors"}
    elif index.exists():
        files = set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values())
    else:
        raise InputError(f"{folder} has no model.safetensors. Save the model with save_pretrained().")
    return tensors_in(folder / file for file in files)


def tensors_in(paths: Iterable[Path]) -> LazyWeights:
    weights: dict[str, Callable[[], torch.Tensor]] = {}
    for path in paths:
        try:
            with safe_open(path, "pt") as reader:
                weights |= {name: partial(_read_tensor, path, name) for name in reader.keys()}  # noqa: SIM118
        except (SafetensorError, FileNotFoundError) as error:
            raise InputError(f"{path} cannot be read: {error}. Download it again.") from None
    return weights


def _read_tensor(path: Path, name: str) -> torch.Tensor:
    with safe_open(path, "pt") as reader:
        return reader.get_tensor(name)


def read_model_config(folder: Path, trust_remote_code: bool = False) -> Any:
    """Reads the folder's transformers config, which must describe a causal language model."""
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


class _LateBar(tqdm):
    """A progress bar that shows only after two seconds, and so never for cached files."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 2})


def fetch(name: str, revision: str | None, patterns: list[str], world: World | None) -> Path:
    """Downloads a snapshot and returns its folder. All ranks of a `world` must call, and get one commit."""
    try:
        listing = None
        if world is None or world.is_main:
            folder = Path(
                snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=_LateBar)
            )
            files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            listing = folder.name, list(filter_repo_objects(files, allow_patterns=patterns))
        if world is not None:
            [(commit, files)] = filter(None, world.gather(listing))
            # A commit's file that is in this node's cache is returned with no request.
            paths = [Path(hf_hub_download(name, file, revision=commit)) for file in files]
            if not paths:
                raise InputError(f"On the hub, {name} has no {' or '.join(patterns)}.")
            folder = next(parent for parent in paths[0].parents if parent.name == commit)
    except (OSError, HFValidationError) as error:
        raise InputError(f"It is no folder, and the hub did not serve it: {error}") from None
    return folder


def dtype_name(dtype: torch.dtype) -> str:
    return "bf16" if dtype == torch.bfloat16 else "fp32"


def dtype_note(dtype: torch.dtype) -> dict[str, str]:
    """Returns the name and text of the file that records a saved model's or adapter's training dtype."""
    return {DTYPE_RECORD: json.dumps({"dtype": dtype_name(dtype)})}


def noted_dtype(model: Path) -> torch.dtype | None:
    return DTYPES.get(read_record(model / DTYPE_RECORD).get("dtype", ""))
