"""Computes and checks a run's fingerprint: what must not change on a resume, such as model and prompts."""

import json
from typing import Any

from torchtune_judges.config.schema import RunConfig, StoredConfig
from torchtune_judges.data import PromptDataset
from torchtune_judges.data.mixtures import Mixture
from torchtune_judges.data.splits import PromptSplit, stored_split_seed
from torchtune_judges.data.stored import StoredDataset
from torchtune_judges.errors import InputError
from torchtune_judges.models import ModelSource
from torchtune_judges.models.source import dtype_name
from torchtune_judges.models.tokenizer import HuggingFaceTokenizer
from torchtune_judges.models.weights import combined_digest, digest, tensor_digests
from torchtune_judges.processes import World
from torchtune_judges.redaction import redact_all
from torchtune_judges.storage.fingerprint_keys import (
    COLUMN_PREFIX,
    INHERITED_KEYS,
    MODEL_PREFIX,
    REWARD_MODEL,
    Key,
)

Fingerprint = dict[str, Any]


def run_fingerprint(cfg: RunConfig, source: ModelSource, split: PromptSplit, world: World) -> Fingerprint:
    """Fingerprints contents, not paths, so files may move. It is stored, so keys must keep their meaning."""
    dataset, lora = split.dataset, cfg.lora
    tags = source.tokenizer.answer_tags
    inner = source.tokenizer.inner if isinstance(source.tokenizer, HuggingFaceTokenizer) else None
    adapter = tensor_digests(source.adapter.weights(), world) if source.adapter else {}
    plain_ids = [token for token in range(min(source.arch.vocab_size, 2000)) if token not in tags]
    fingerprint = {
        **{MODEL_PREFIX + name: value for name, value in source.arch.fingerprint.items()},
        Key.WEIGHTS: combined_digest(source.tensor_digests(world) | adapter),
        Key.NUM_ROWS: len(dataset),
        Key.PROMPTS: dataset.prompts_digest,
        **_column_digests(dataset),
        Key.READING_RULES: dataset.rules.number,
        Key.PREAMBLE: dataset.preamble,
        Key.MAX_PROMPT_TOKENS: dataset.max_prompt_tokens,
        Key.TEMPLATE_OPTIONS: dataset.chat_template_kwargs,
        # Not a rendered prompt: some chat templates write today's date into it.
        Key.TOKENIZER: digest(source.tokenizer.decode(plain_ids).encode()),
        Key.CHAT_TEMPLATE: template_digest(source.chat_template),
        Key.VOCABULARY: inner and digest(json.dumps(inner.get_vocab(), sort_keys=True).encode()),
        Key.LEFT_OUT_ROWS: split.left_out,
        Key.DEFAULT_EVAL_SIZE: split.default_size,
        Key.MIXTURE_SHARES: getattr(dataset, "shares", None),
        Key.NUM_HELD_OUT: cfg.eval.num_prompts if split.validation is None else 0,  # those held out
        Key.LORA: lora and {"rank": lora.rank, "alpha": lora.alpha, "quantize_base": lora.quantize_base},
        Key.DTYPE: dtype_name(world.dtype),
        Key.SEED: cfg.seed,
        Key.SPLIT_SEED: split.seed,
        Key.SHUFFLE: cfg.shuffle,
        Key.OPTIMIZER: cfg.optimizer["_component_"].rpartition(".")[2],
    }
    if isinstance(cfg, StoredConfig) and isinstance(dataset, StoredDataset):
        trains_on = REWARD_MODEL if source.arch.head_parameters else dataset.kind
        fingerprint |= {Key.TRAINS_ON: trains_on, Key.MAX_TOKENS: dataset.max_tokens}
    return json.loads(json.dumps(fingerprint))


def template_digest(template: Any) -> str:
    return digest(json.dumps(template, sort_keys=True).encode())


def storable(fingerprint: Fingerprint) -> Fingerprint:
    """Replaces each value that holds a secret, as a system prompt may, with its digest."""
    return {
        key: value if redact_all(value) == value else _hidden(value) for key, value in fingerprint.items()
    }


def _hidden(value: Any) -> str:
    return f"digest {digest(json.dumps(value).encode())}"


def _column_digests(dataset: PromptDataset | Mixture) -> Fingerprint:
    return {COLUMN_PREFIX + repr(name): value for name, value in dataset.column_digests.items()}


def has_the_same_rows(stored: Fingerprint, dataset: PromptDataset | Mixture) -> bool:
    """Whether `dataset` has the stored run's rows, though perhaps under another chat template."""
    same_prompts = stored[Key.PROMPTS] in (dataset.prompts_digest, dataset.format_1_digest)
    shared = [value == stored[key] for key, value in _column_digests(dataset).items() if key in stored]
    return stored[Key.NUM_ROWS] == len(dataset) and (same_prompts or (bool(shared) and all(shared)))


def check_same_run(stored: Fingerprint, current: Fingerprint, place: object, split: PromptSplit) -> None:
    """Refuses to resume if a stored value has changed, or if a stored key is unknown."""
    known = {*Key}
    if unknown := [k for k in stored if k not in known and not k.startswith((MODEL_PREFIX, COLUMN_PREFIX))]:
        raise InputError(
            f'resume_from_checkpoint: {place} holds the key "{unknown[0]}", which this version does not know '
            "and so cannot check. If a later version wrote it, upgrade torchtune-judges."
        )
    if Key.READING_RULES not in stored:  # format 1 has one digest of prompts and columns
        current = current | {Key.PROMPTS: split.dataset.format_1_digest}
    online: Fingerprint = {Key.TRAINS_ON: "its own samples"}
    stored, current, changes = online | stored, online | current, []
    for key, old in ({Key.LORA: None, Key.SPLIT_SEED: stored_split_seed(stored)} | stored).items():
        # A column may come or go, since another judge may need other columns.
        if key in INHERITED_KEYS or (key.startswith(COLUMN_PREFIX) and key not in current):
            continue
        if key not in current:
            changes.append(f"{key} (was {old!r}, is absent)")
        elif old not in (current[key], _hidden(current[key])):
            changes.append(f"{key} (was {old!r}, is {current[key]!r})")
    if changes:
        raise InputError(
            f"resume_from_checkpoint: {place} is from a different run. What changed: {'; '.join(changes)}. "
            "Undo that, or choose another output_dir."
        )
