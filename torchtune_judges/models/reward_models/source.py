"""Opens a language model, an encoder or a classifier as a reward model, with a new head if it needs one."""

import zlib
from contextlib import ExitStack
from dataclasses import fields
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
from transformers.utils import logging

from torchtune_judges.errors import InputError
from torchtune_judges.models.base import PREFIX, LazyWeights
from torchtune_judges.models.files import ADAPTER_CONFIG, ModelFiles, naming
from torchtune_judges.models.judge_models import LOADING, READS_PADDING
from torchtune_judges.models.native import Architecture, unsupported_reason
from torchtune_judges.models.reward_models.classifier import ClassifierShape
from torchtune_judges.models.reward_models.native import SCORE, ScorerArchitecture
from torchtune_judges.models.source import HEAD, ModelSource, with_native_names
from torchtune_judges.models.tokenizer import HuggingFaceTokenizer
from torchtune_judges.processes import World

ONE_OUTPUT = {"id2label": {0: "LABEL_0"}, "label2id": {"LABEL_0": 0}, "problem_type": None}


def open_reward_model(
    name: str, revision: str | None, trust_remote_code: bool, seed: int = 0, world: World | None = None
) -> ModelSource:
    """With a `world`, every rank must call this, and later `weights()`. `seed` decides a new head."""
    with naming("pretrained", name):
        files = ModelFiles.find(name, revision, trust_remote_code, world)
        if (files.folder / ADAPTER_CONFIG).is_file():
            raise InputError("It is an adapter. Start a reward model from the merged model in final/.")
        stored, config = files.stored_config(), files.read_config()
        _check_supported(config, stored)
        tokenizer = HuggingFaceTokenizer(files.folder, trust_remote_code)
        pad_id = _pad_id(config, tokenizer)
        config.update(ONE_OUTPUT)
        config.get_text_config().pad_token_id = pad_id

        arch: Any
        if unsupported_reason(config) is None and not (trust_remote_code and "auto_map" in stored):
            plain = Architecture.from_config(config)
            sizes: Any = {field.name: getattr(plain, field.name) for field in fields(plain)}
            arch = ScorerArchitecture(**sizes | {"tied_embeddings": True}, pad_id=pad_id)
            weights, saved_as = partial(_native_weights, files, arch, seed), _class_name(config)
        else:
            arch = ClassifierShape(config, trust_remote_code, tokenizer.inner.model_max_length)
            weights, saved_as = partial(_loaded_weights, files, arch, seed), type(arch.skeleton()).__name__
    tokenizer.embedding_rows = arch.vocab_size
    changes = ONE_OUTPUT | {"architectures": [saved_as], "pad_token_id": pad_id}
    changes |= {key: 1 for key in ("num_labels", "_num_labels") if key in stored}
    if isinstance(stored.get("text_config"), dict):
        changes["text_config"] = stored["text_config"] | {"pad_token_id": pad_id}
    return ModelSource(
        files.folder, config, arch, tokenizer, cache(weights), changes=changes, hub_id=files.hub_id
    )


def _class_name(config: Any) -> str | None:
    return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(config.model_type)


def _check_supported(config: Any, stored: dict[str, Any]) -> None:
    reasons = {
        "transformers has no sequence classifier for it": not (
            _class_name(config) or "AutoModelForSequenceClassification" in stored.get("auto_map", ())
        ),
        "it has both an encoder and a decoder": config.is_encoder_decoder,
        "padding changes its scores": config.model_type in READS_PADDING,
        "it is quantized": stored.get("quantization_config"),
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        raise InputError(f'This model of type "{config.model_type}" cannot become a reward model: {reason}.')


def _pad_id(config: Any, tokenizer: HuggingFaceTokenizer) -> int:
    """A decoder's score is read at its last token that is not this one."""
    own = getattr(config.get_text_config(), "pad_token_id", None)
    candidates = (tokenizer.inner.pad_token_id, own, tokenizer.inner.eos_token_id, 0)
    return next(token for token in candidates if token is not None and token >= 0)


def _new_weight(name: str, shape: torch.Size, seed: int) -> Tensor:
    """The last layer starts near 0, so that no pair begins with a large random margin."""
    if len(shape) == 1:
        return torch.ones(shape) if name.endswith("weight") else torch.zeros(shape)  # a norm's, or a bias
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return torch.randn(shape, generator=generator) * (1 / (shape[1] + 1) if shape[0] == 1 else 0.02)


def _native_weights(files: ModelFiles, arch: ScorerArchitecture, seed: int) -> LazyWeights:
    weights = dict(with_native_names(files.weights(), is_tied=True))
    weights.pop(HEAD, None)
    if SCORE not in weights or len(weights[SCORE]()) != 1:
        weights[SCORE] = partial(_new_weight, SCORE, torch.Size([1, arch.dim]), seed)
    return weights


def _loaded_weights(files: ModelFiles, arch: ClassifierShape, seed: int) -> LazyWeights:
    """Has transformers read the files, since it knows each family's older names."""
    files.weights()  # downloads them, or says what is missing
    with LOADING, torch.random.fork_rng([]), ExitStack() as undo:
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()  # it would warn of the new head
        model, report = AutoModelForSequenceClassification.from_pretrained(
            files.folder,
            config=arch.config,
            trust_remote_code=files.trust_remote_code,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    unset = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if lacking := {name for name in unset if PREFIX + name not in arch.head_parameters}:
        raise InputError(f"pretrained: its files lack {min(lacking)}, or hold it in another shape.")
    return {
        name: partial(_new_weight, name, tensor.shape, seed) if name in unset else tensor.contiguous
        for name, tensor in model.state_dict().items()
    }
