"""What must stay the same for a run to be resumed: the model that is its reference, and its prompts."""

import json
from typing import Any

from torchtune_judges.config import OnlineConfig
from torchtune_judges.data import PromptDataset
from torchtune_judges.data.mixtures import Mixture
from torchtune_judges.data.splits import PromptSplit
from torchtune_judges.errors import InputError
from torchtune_judges.models import ModelSource
from torchtune_judges.models.digests import combined_digest, digest, tensor_digests
from torchtune_judges.models.tokenizer import HuggingFaceTokenizer
from torchtune_judges.ownership import DEFAULT_SIZE_KEY, LEFT_OUT_KEY, RULES_KEY, WEIGHTS_KEY
from torchtune_judges.processes import World
from torchtune_judges.redaction import redact_all
from torchtune_judges.training.precision import DTYPE_KEY, dtype_name

Identity = dict[str, Any]
ROWS_KEY, PROMPTS_KEY = "the dataset's number of rows", "the dataset's prompts or columns"
TEMPLATE_KEY = "the chat template"


def run_identity(cfg: OnlineConfig, source: ModelSource, split: PromptSplit, world: World) -> Identity:
    """Contents, not paths, so files may move. Checkpoints store this: a key's value must keep its meaning."""
    dataset = split.dataset
    tags = getattr(source.tokenizer, "answer_tags", ())
    inner = source.tokenizer.inner if isinstance(source.tokenizer, HuggingFaceTokenizer) else None
    adapter = tensor_digests(source.adapter.weights(), world) if source.adapter else {}
    plain_ids = [token for token in range(min(source.arch.vocab_size, 2000)) if token not in tags]
    identity = {
        **{f"the model's {name}": value for name, value in source.arch.identity.items()},
        WEIGHTS_KEY: combined_digest(source.tensor_digests(world) | adapter),
        ROWS_KEY: len(dataset),
        PROMPTS_KEY: dataset.prompts_digest,
        **_column_digests(dataset),
        RULES_KEY: dataset.reading_rules,
        "dataset.system_prompt or dataset.examples": dataset.preamble,
        "dataset.max_prompt_tokens": dataset.max_prompt_tokens,
        "dataset.chat_template_kwargs": dataset.chat_template_kwargs,
        # Not a rendered prompt: some chat templates write today's date into it.
        "the tokenizer": digest(source.tokenizer.decode(plain_ids).encode()),
        TEMPLATE_KEY: template_digest(source.chat_template),
        "the tokenizer's vocabulary": inner
        and digest(json.dumps(inner.get_vocab(), sort_keys=True).encode()),
        LEFT_OUT_KEY: split.left_out,
        DEFAULT_SIZE_KEY: split.default_size,
        "dataset.parts, by their shares": getattr(dataset, "shares", None),
        "eval.num_prompts": cfg.eval.num_prompts if split.validation is None else 0,  # those held out
        "lora": cfg.lora and {key: value for key, value in vars(cfg.lora).items() if key != "merge"},
        DTYPE_KEY: dtype_name(world.dtype),
        "seed": cfg.seed,
        "shuffle": cfg.shuffle,
        "optimizer": cfg.optimizer["_component_"].rpartition(".")[2],
    }
    return json.loads(json.dumps(identity))


def template_digest(template: Any) -> str:
    return digest(json.dumps(template, sort_keys=True).encode())


def storable(identity: Identity) -> Identity:
    """A value that holds a secret, as a system prompt may, gives way to its digest."""
    return {key: value if redact_all(value) == value else _hidden(value) for key, value in identity.items()}


def _hidden(value: Any) -> str:
    return f"digest {digest(json.dumps(value).encode())}"


def _column_digests(dataset: PromptDataset | Mixture) -> Identity:
    return {f"the dataset's column {name!r}": value for name, value in dataset.column_digests.items()}


def has_the_same_rows(stored: Identity, dataset: PromptDataset | Mixture) -> bool:
    """Whether these are that run's rows, though perhaps under another template."""
    same_prompts = stored[PROMPTS_KEY] in (dataset.prompts_digest, dataset.fingerprint)
    shared = [value == stored[key] for key, value in _column_digests(dataset).items() if key in stored]
    return stored[ROWS_KEY] == len(dataset) and (same_prompts or (bool(shared) and all(shared)))


def check_same_run(
    stored: Identity, current: Identity, place: object, split: PromptSplit | None = None
) -> None:
    """A column may come or go, as another judge may need others."""
    if RULES_KEY not in stored and split is not None:  # format 1 has one digest of prompts and columns
        current = current | {PROMPTS_KEY: split.dataset.fingerprint}
    stored = {"lora": None} | stored
    if changes := [
        f"{key} (was {old!r}, is {current[key]!r})"
        for key, old in stored.items()
        if key in current
        and key not in (LEFT_OUT_KEY, DEFAULT_SIZE_KEY)
        and old not in (current[key], _hidden(current[key]))
    ]:
        raise InputError(
            f"resume_from_checkpoint: {place} is from a different run. What changed: {'; '.join(changes)}. "
            "Undo that, or choose another output_dir."
        )
