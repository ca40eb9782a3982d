"""What must stay the same for a run to be resumed: the model that is its reference, and its prompts."""

import hashlib
import json
from typing import Any

import torch

from torchtune_judges.config import OnlineConfig
from torchtune_judges.data import PromptDataset
from torchtune_judges.data.mixtures import Mixture
from torchtune_judges.data.splits import PromptSplit
from torchtune_judges.errors import InputError
from torchtune_judges.models import ModelSource
from torchtune_judges.ownership import RULES_KEY, WEIGHTS_KEY
from torchtune_judges.processes import World
from torchtune_judges.training.precision import DTYPE_KEY, dtype_name

Identity = dict[str, Any]
ROWS_KEY, PROMPTS_KEY = "the dataset's number of rows", "the dataset's prompts or columns"


def run_identity(cfg: OnlineConfig, source: ModelSource, split: PromptSplit, world: World) -> Identity:
    """Contents, not paths, so files may move. Checkpoints store this: a key's value must keep its meaning."""
    dataset = split.dataset
    tags = getattr(source.tokenizer, "answer_tags", ())
    plain_ids = [token for token in range(min(source.arch.vocab_size, 2000)) if token not in tags]
    identity = {
        **{f"the model's {name}": value for name, value in source.arch.identity.items()},
        WEIGHTS_KEY: _weights_digest(source, world),
        ROWS_KEY: len(dataset),
        PROMPTS_KEY: dataset.prompts_digest,
        **_column_digests(dataset),
        RULES_KEY: dataset.reading_rules,
        "dataset.system_prompt or dataset.examples": dataset.preamble,
        "dataset.max_prompt_tokens": dataset.max_prompt_tokens,
        "dataset.chat_template_kwargs": dataset.chat_template_kwargs,
        # Not a rendered prompt: some chat templates write today's date into it.
        "the tokenizer": _digest(source.tokenizer.decode(plain_ids).encode()),
        "dataset.parts, by their shares": getattr(dataset, "shares", None),
        "eval.num_prompts": cfg.eval.num_prompts if split.validation is None else 0,  # those held out
        "lora": cfg.lora and {key: value for key, value in vars(cfg.lora).items() if key != "merge"},
        DTYPE_KEY: dtype_name(world.dtype),
        "seed": cfg.seed,
        "shuffle": cfg.shuffle,
        "optimizer": cfg.optimizer["_component_"].rpartition(".")[2],
    }
    return json.loads(json.dumps(identity))


def _column_digests(dataset: PromptDataset | Mixture) -> Identity:
    return {f"the dataset's column {name!r}": digest for name, digest in dataset.column_digests.items()}


def has_the_same_rows(stored: Identity, dataset: PromptDataset | Mixture) -> bool:
    """Whether these are that run's rows, though perhaps under another template."""
    same_prompts = stored[PROMPTS_KEY] in (dataset.prompts_digest, dataset.fingerprint)
    shared = [digest == stored[key] for key, digest in _column_digests(dataset).items() if key in stored]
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
        if old != current.get(key, old)
    ]:
        raise InputError(
            f"resume_from_checkpoint: {place} is from a different run. What changed: {'; '.join(changes)}. "
            "Undo that, or choose another output_dir."
        )


def _weights_digest(source: ModelSource, world: World) -> str:
    """The processes share the reading."""
    weights = {**source.weights(), **(source.adapter.weights() if source.adapter else {})}
    names = sorted(weights)[world.rank :: world.size]
    own = [(name, _digest(weights[name]().flatten().view(torch.uint8).numpy())) for name in names]
    return _digest(repr(sorted(world.gather_lists(own))).encode())


def _digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
