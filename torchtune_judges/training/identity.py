"""What must stay the same for a run to be resumed: the model that is its reference, and its prompts."""

import dataclasses
import hashlib
import json
from typing import Any

import torch

from torchtune_judges.config import Config
from torchtune_judges.data.loader import PromptSplit
from torchtune_judges.errors import InputError
from torchtune_judges.models import ModelSource
from torchtune_judges.processes import World

Identity = dict[str, Any]


def run_identity(cfg: Config, source: ModelSource, split: PromptSplit, world: World) -> Identity:
    """Contents, not paths, so files may move. Checkpoints store this: a key's value must keep its meaning."""
    dataset, shape = split.dataset, dataclasses.asdict(source.arch)
    # Another machine may round these differently.
    shape["rope_frequencies"] = f"{shape['rope_frequencies'][-1]:.3e}"
    shape["rope_scale"] = f"{shape['rope_scale']:.4f}"
    identity = {
        **{f"the model's {name}": value for name, value in shape.items()},
        "the pretrained model's weights": _weights_digest(source, world),
        "the dataset's number of rows": len(dataset),
        "the dataset's prompts or columns": dataset.fingerprint,
        "dataset.system_prompt or dataset.examples": dataset.preamble,
        "dataset.max_prompt_tokens": dataset.max_prompt_tokens,
        "dataset.chat_template_kwargs": dataset.chat_template_kwargs,
        # Not a rendered prompt: some chat templates write today's date into it.
        "the tokenizer": _digest(source.tokenizer.decode(range(min(source.arch.vocab_size, 2000))).encode()),
        "eval.num_prompts": cfg.eval.num_prompts,
        "seed": cfg.seed,
        "shuffle": cfg.shuffle,
        "optimizer": cfg.optimizer["_component_"].rpartition(".")[2],
    }
    return json.loads(json.dumps(identity))


def check_same_run(stored: Identity, current: Identity, place: object) -> None:
    if changes := [
        f"{key} (was {old!r}, is {current[key]!r})" for key, old in stored.items() if old != current[key]
    ]:
        raise InputError(
            f"resume_from_checkpoint: {place} is from a different run. What changed: {'; '.join(changes)}. "
            "Undo that, or choose another output_dir."
        )


def _weights_digest(source: ModelSource, world: World) -> str:
    """The processes share the reading."""
    weights = source.weights()
    names = sorted(weights)[world.rank :: world.size]
    own = [(name, _digest(weights[name]().flatten().view(torch.uint8).numpy())) for name in names]
    return _digest(repr(sorted(world.gather_lists(own))).encode())


def _digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
