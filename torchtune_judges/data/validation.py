"""A run's prompts: those to train on, and those to evaluate on, which may have a data set of their own."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from torchtune_judges.components import Block
from torchtune_judges.config.schema import DataKeys
from torchtune_judges.data.splits import PromptSplit, split_prompts
from torchtune_judges.data.torchtune_datasets import build_dataset
from torchtune_judges.errors import InputError

if TYPE_CHECKING:
    from torchtune_judges.environments import EnvironmentSpec
    from torchtune_judges.models import ChatTokenizer

log = logging.getLogger(__name__)

HUB_KEYS = ("split", "name", "revision", "data_dir", "data_files")  # they belong to one source


def read_prompts(
    cfg: DataKeys,
    tokenizer: "ChatTokenizer",
    context: int,
    training_needs: Mapping[str, str],
    evaluation_needs: Mapping[str, str],
    environment: "EnvironmentSpec | None" = None,
) -> PromptSplit:
    """The needs are the columns that the judges require."""
    new_tokens = max(cfg.sampling.max_new_tokens, cfg.eval_sampling.max_new_tokens)
    if cfg.eval.dataset is None or not cfg.eval.num_prompts:
        dataset = build_dataset(cfg.dataset, tokenizer, evaluation_needs, environment=environment)
        return split_prompts(dataset, cfg.eval.num_prompts, cfg.seed, context, new_tokens)
    own = validation_split(cfg, tokenizer, context, evaluation_needs, cfg.seed, environment)
    dataset = build_dataset(cfg.dataset, tokenizer, training_needs, environment=environment)
    split = split_prompts(dataset, 0, cfg.seed, context, cfg.sampling.max_new_tokens)
    hashes = np.asarray(own.dataset.prompt_hashes)[[prompt.row for prompt in own.held_out]]
    if shared := np.isin(hashes, np.intersect1d(hashes, dataset.prompt_hashes)).sum():
        log.warning(
            f"Warning: {shared} of the {len(hashes)} prompts of eval.dataset are among those to train on, "
            "so their figures will flatter the model."
        )
    longest = max(split.longest_prompt, *(len(prompt.token_ids) for prompt in own.held_out))
    return replace(split, held_out=own.held_out, longest_prompt=longest, validation=own.dataset)


def validation_split(
    cfg: DataKeys,
    tokenizer: "ChatTokenizer",
    context: int,
    needs: Mapping[str, str],
    seed: int,
    environment: "EnvironmentSpec | None" = None,
) -> PromptSplit:
    """Of `eval.dataset`, whose `held_out` are the prompts to evaluate on."""
    dataset = build_dataset(validation_block(cfg), tokenizer, needs, "eval.dataset", environment)
    try:
        split = split_prompts(
            dataset, cfg.eval.num_prompts, seed, context, cfg.eval_sampling.max_new_tokens, distinct=False
        )
    except InputError as error:
        raise InputError(f"eval.dataset: {error}") from None
    if not split.held_out:
        raise InputError("eval.dataset: all its prompts are too long.")
    if len(split.train_rows):
        log.info(f"Evaluating on {len(split.held_out)} of {len(dataset)} rows, as eval.num_prompts says.")
    return split


def validation_block(cfg: DataKeys) -> Block:
    """`eval.dataset` laid over `dataset`. Of a mixture, it takes only the parts that it names."""
    base, over = cfg.dataset, cfg.eval.dataset or {}
    if "parts" not in base or over.get("_component_", base["_component_"]) != base["_component_"]:
        return _laid_over(base, over)
    shared = {key: value for key, value in base.items() if key != "parts"}
    if "source" in over:
        raise InputError(
            "eval.dataset.source: the data set is a mixture, whose parts each have their own keys and judge. "
            f"Name the part, as in eval.dataset.parts.{next(iter(base['parts']))}.source."
        )
    own = {key: value for key, value in over.items() if key != "parts"}
    named = over.get("parts") or {name: {} for name, part in base["parts"].items() if part is not None}
    if not isinstance(named, Mapping):
        return shared | over  # for `mixture` to refuse
    parts = {
        name: _laid_over(base["parts"].get(name) or {}, own | part) if isinstance(part, dict) else part
        for name, part in named.items()
    }
    return shared | {"parts": parts}


def _laid_over(base: Block, over: Mapping[str, Any]) -> Block:
    if over.get("_component_", base.get("_component_")) != base.get("_component_"):
        return dict(over)
    has_moved = over.get("source", base.get("source")) != base.get("source")
    return {key: value for key, value in base.items() if not (has_moved and key in HUB_KEYS)} | dict(over)
