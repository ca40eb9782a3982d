"""A run's prompts: those to train on, and those to evaluate on, which may have a data set of their own."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from torchtune_judges.components import Block
from torchtune_judges.config.schema import DataKeys
from torchtune_judges.data.separation import keys_of, occur_among
from torchtune_judges.data.splits import PromptSplit, split_prompts
from torchtune_judges.data.torchtune_datasets import build_dataset
from torchtune_judges.errors import InputError
from torchtune_judges.fingerprint_keys import Key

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
    resumed: Mapping[str, Any] | None = None,
) -> PromptSplit:
    """The needs are the columns that the judges require. `resumed` is the identity of a run to go on with."""
    left_out = None if resumed is None else resumed.get(Key.LEFT_OUT_ROWS, [])
    # A run that began before format 4 keeps the default of that time, so that its figures stay comparable.
    default_size = None if resumed is None else resumed.get(Key.DEFAULT_EVAL_SIZE, 32)
    if cfg.eval.num_prompts is None:
        cfg = replace(cfg, eval=replace(cfg.eval, num_prompts=default_size))
    new_tokens = max(cfg.sampling.max_new_tokens, cfg.eval_sampling.max_new_tokens)
    if cfg.eval.dataset is None or cfg.eval.num_prompts == 0:
        dataset = build_dataset(cfg.dataset, tokenizer, evaluation_needs, environment=environment)
        split = split_prompts(dataset, cfg.eval.num_prompts or 0, cfg.seed, context, new_tokens)
    else:
        own = validation_split(cfg, tokenizer, context, evaluation_needs, cfg.seed, environment)
        dataset = build_dataset(cfg.dataset, tokenizer, training_needs, environment=environment)
        split = split_prompts(dataset, 0, cfg.seed, context, cfg.sampling.max_new_tokens)
        longest = max(split.longest_prompt, *(len(prompt.token_ids) for prompt in own.held_out))
        split = replace(split, held_out=own.held_out, longest_prompt=longest, validation=own.dataset)
    return _separated(replace(split, default_size=default_size), cfg.columns_matter, left_out)


def _separated(split: PromptSplit, columns_matter: bool, left_out: Sequence[int] | None) -> PromptSplit:
    """Training gives up a row that is on both sides. Once it has begun, the evaluation has to."""
    keys, rows = keys_of(split.dataset), split.train_rows
    evaluated = keys_of(split.validation or split.dataset)[[prompt.row for prompt in split.held_out]]
    if left_out is None:
        left_out = rows[occur_among(keys[rows], evaluated, columns_matter)].tolist()
        if left_out:
            log.info(f"Leaving {len(left_out)} more rows out of training, as they are evaluated.")
    rows = rows[~np.isin(rows, left_out)]
    is_trained = occur_among(evaluated, keys[rows], columns_matter)
    if is_trained.any():
        log.warning(
            f"Warning: {is_trained.sum()} of the {len(evaluated)} prompts to evaluate on are among this "
            "run's training rows, so they are not evaluated."
        )
    held_out = [prompt for prompt, trained in zip(split.held_out, is_trained, strict=True) if not trained]
    return replace(split, train_rows=rows, held_out=held_out, left_out=left_out)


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
        count = cfg.eval.num_prompts or len(dataset)
        split = split_prompts(dataset, count, seed, context, cfg.eval_sampling.max_new_tokens, distinct=False)
    except InputError as error:
        raise InputError(f"eval.dataset: {error}") from None
    if not split.held_out:
        raise InputError("eval.dataset: all its prompts are too long.")
    if len(split.train_rows) and cfg.eval.num_prompts:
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
