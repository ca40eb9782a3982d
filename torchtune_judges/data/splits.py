"""Splits a run's prompts into those to train on and those to evaluate on, and drops overlong ones."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np

from torchtune_judges.config.blocks import SamplingConfig
from torchtune_judges.config.schema import DataKeys
from torchtune_judges.data.dataset import PromptDataset, RunTokenizer, build_dataset
from torchtune_judges.data.eval_blocks import suite_block, validation_block
from torchtune_judges.data.mixtures import Mixture
from torchtune_judges.data.separation import keys_in_chunks, keys_of, occur_among, rows_among
from torchtune_judges.errors import InputError
from torchtune_judges.records import Prompt
from torchtune_judges.storage.fingerprint_keys import Key

log = logging.getLogger(__name__)

# A data set up to this size is tokenized at the start. In a larger one, a prompt is measured when drawn.
MAX_SCREENED_ROWS = 10_000
NUM_MEASURED = 1000


@dataclass(frozen=True)
class PromptSplit:
    dataset: PromptDataset | Mixture
    train_rows: np.ndarray
    held_out: list[Prompt]
    token_limits: Mapping[str, int]  # of a prompt, by its part of a mixture, or else under ""
    longest_prompt: int  # in tokens; a large data set measures only some prompts
    validation: PromptDataset | Mixture | None = None  # where `held_out` is from, if not from `dataset`
    left_out: Sequence[int] = ()  # further rows that are not trained on, as copies of held-out ones
    default_size: int | None = None  # of `held_out`, where `eval.dataset` comes without `eval.num_prompts`
    seed: int = 0  # by which `held_out` was drawn
    suites: Mapping[str, "PromptSplit"] = field(default_factory=dict)  # only their `held_out` is used

    def some_prompt(self) -> Prompt:
        return next(filter(self.fits, (self.dataset[row] for row in self.train_rows)))

    def fits(self, prompt: Prompt) -> bool:
        return len(prompt.token_ids) <= self.token_limits[prompt.part or ""]


def prompt_limits(dataset: PromptDataset | Mixture) -> dict[str, float]:
    """Returns `max_prompt_tokens` by the part of a mixture, or else under ""."""
    own = dataset.max_prompt_tokens
    limits = own if isinstance(own, Mapping) else {"": own}
    return {part: math.inf if limit is None else limit for part, limit in limits.items()}


def _for_rows(dataset: PromptDataset | Mixture, rows: np.ndarray, by_part: Mapping[str, float]) -> np.ndarray:
    """Returns the value of each row's part."""
    return (
        dataset.for_rows(rows, by_part) if isinstance(dataset, Mixture) else np.full(len(rows), by_part[""])
    )


def measured_rows(dataset: PromptDataset | Mixture) -> np.ndarray:
    """Returns all rows or, of many, those with the most bytes and a sample, since tokens differ in size."""
    if (size := len(dataset)) <= MAX_SCREENED_ROWS:
        return np.arange(size)
    largest = np.argsort(dataset.prompt_sizes)[-NUM_MEASURED:]
    return np.concatenate([largest, np.arange(0, size, size // NUM_MEASURED + 1)])


def split_prompts(
    dataset: PromptDataset | Mixture,
    num_held_out: int,
    seed: int,
    context: int,
    samplings: Sequence[SamplingConfig],
    distinct: bool = True,
) -> PromptSplit:
    """Drops overlong prompts and holds some out. No copy of a held-out prompt stays in training.

    A prompt must leave room for a completion under each of `samplings`.
    Unless `distinct`, rows with the same prompt count separately, since their columns may differ.
    """
    limit, limits = dataset.max_prompt_tokens, prompt_limits(dataset)
    rooms = {part: context - max(one.of_part(part).max_new_tokens for one in samplings) for part in limits}

    def key_of(part: str) -> str:
        return f"dataset.parts.{part}.sampling" if part in samplings[0].by_part.own else "sampling"

    if full := [part for part, room in rooms.items() if room < 1]:
        raise InputError(
            f"{key_of(full[0])}.max_new_tokens: must be below the model's context of {context} tokens."
        )
    if dataset.num_empty:
        log.warning(f"Skipped {dataset.num_empty} rows with an empty prompt.")

    rows = np.arange(len(dataset))
    screened = len(dataset) <= MAX_SCREENED_ROWS
    measured = measured_rows(dataset)
    lengths = np.array([len(dataset[row].token_ids) for row in measured])
    if screened:
        rows = rows[lengths <= _for_rows(dataset, rows, limits)]
        if not len(rows):
            raise InputError(
                f"dataset.max_prompt_tokens: is {limit}, but the shortest prompt has {min(lengths)}."
            )
        prompt = dataset[rows[(lengths[rows] - _for_rows(dataset, rows, rooms)).argmax()]]
        if len(prompt.token_ids) > (room := rooms[prompt.part or ""]):
            raise InputError(
                f"{key_of(prompt.part or '')}.max_new_tokens: {context - room} and the "
                f"{len(prompt.token_ids)} prompt tokens of {prompt.origin} exceed the model's context of "
                f"{context}. Lower it, or set dataset.max_prompt_tokens={room} to drop such prompts."
            )
        if dropped := len(dataset) - len(rows):
            log.warning(
                f"Dropped {dropped} of {len(dataset)} prompts over dataset.max_prompt_tokens={limit}."
            )
    token_limits = {part: int(min(limits[part], room)) for part, room in rooms.items()}
    allowed = _for_rows(dataset, measured, token_limits)
    fits = lengths <= allowed
    longest_prompt = int(lengths.max(initial=0, where=fits))
    if not screened and not fits[0]:  # prompts that were not measured may reach the limit
        longest_prompt = int(allowed.max())
    split = PromptSplit(dataset, rows, [], token_limits, longest_prompt)
    return _hold_out(split, num_held_out, seed, distinct)


def _hold_out(split: PromptSplit, count: int, seed: int, distinct: bool) -> PromptSplit:
    """Holds out `count` prompts. Each part of a mixture contributes its share."""
    dataset, rows = split.dataset, split.train_rows
    hashes = np.asarray(dataset.prompt_hashes) if distinct else np.arange(len(dataset))
    order = np.random.default_rng(seed).permutation(rows)
    held_out: dict[int, Prompt] = {}
    for row in map(int, dataset.interleaved(order) if isinstance(dataset, Mixture) and count else order):
        if len(held_out) == count:
            break
        if hashes[row] not in held_out and split.fits(prompt := dataset[row]):
            held_out[hashes[row]] = prompt
    train_rows = rows[~np.isin(hashes[rows], np.array(list(held_out), dtype=np.int64))]
    return replace(split, train_rows=train_rows, held_out=list(held_out.values()), seed=seed)


def check_enough_prompts(split: PromptSplit, cfg: DataKeys) -> None:
    if not len(split.train_rows) and split.validation is not None:
        raise InputError(
            "eval.dataset: it holds every row of dataset, so none is left to train on. Give it other rows, "
            "or set eval.num_prompts to hold only so many out."
        )
    if not len(split.train_rows) and split.suites and split.left_out:
        raise InputError("eval.suites: they hold every row of dataset that could be trained on.")
    if not len(split.train_rows):
        raise InputError(
            f"eval.num_prompts: holding out {cfg.eval.num_prompts} leaves none of the "
            f"{len(split.held_out)} distinct prompts to train on. Lower it, or set it to 0."
        )
    parts = split.dataset.by_part(split.train_rows) if isinstance(split.dataset, Mixture) else {}
    if empty := [name for name, rows in parts.items() if not len(rows)]:
        raise InputError(
            f"dataset.parts.{empty[0]}: none of its prompts is left to train on. They are over its "
            "max_prompt_tokens, or held out: lower eval.num_prompts, or set eval.dataset."
        )


def split_seed(cfg: DataKeys, fingerprint: Mapping[str, Any]) -> int:
    """Returns the seed that picks the prompts to evaluate on: the config's, the stored run's, or 0."""
    return stored_split_seed(fingerprint) if cfg.eval.split_seed is None else cfg.eval.split_seed


def stored_split_seed(fingerprint: Mapping[str, Any]) -> int:
    return fingerprint.get(Key.SPLIT_SEED, fingerprint.get(Key.SEED, 0))


def read_prompts(
    cfg: DataKeys,
    tokenizer: RunTokenizer,
    context: int,
    training_needs: Mapping[str, str],
    evaluation_needs: Mapping[str, str],
    resumed: Mapping[str, Any] | None = None,
    seed: int = 0,
    suites: Mapping[str, PromptSplit] | None = None,
) -> PromptSplit:
    """Reads and splits the prompts. `*_needs` are the judges' columns; `resumed` is a stored fingerprint."""
    left_out = None if resumed is None else resumed.get(Key.LEFT_OUT_ROWS, [])
    # A run that began before format 4 keeps the default of that time, so that its metrics stay comparable.
    default_size = None if resumed is None else resumed.get(Key.DEFAULT_EVAL_SIZE, 32)
    if cfg.eval.num_prompts is None:
        cfg = cfg.model_copy(update={"eval": cfg.eval.model_copy(update={"num_prompts": default_size})})
    if cfg.eval.dataset is None or cfg.eval.num_prompts == 0:
        dataset = build_dataset(cfg.dataset, tokenizer, evaluation_needs)
        split = split_prompts(
            dataset, cfg.eval.num_prompts or 0, seed, context, [cfg.sampling, cfg.eval_sampling]
        )
    else:
        own = validation_split(cfg, tokenizer, context, evaluation_needs, seed)
        dataset = build_dataset(cfg.dataset, tokenizer, training_needs)
        split = split_prompts(dataset, 0, seed, context, [cfg.sampling])
        split = replace(split, held_out=own.held_out, validation=own.dataset)
    suites = suites or {}
    lengths = [len(prompt.token_ids) for one in (split, *suites.values()) for prompt in one.held_out]
    longest = max([split.longest_prompt, *lengths])
    split = replace(split, longest_prompt=longest, default_size=default_size, suites=suites)
    return separated(split, cfg.columns_matter, left_out)


def evaluated_keys(split: PromptSplit) -> dict[str, np.ndarray]:
    """Returns the row keys of the held-out prompts, under "", and those of each suite."""
    return {
        name: keys_of(one.validation or one.dataset)[[prompt.row for prompt in one.held_out]]
        for name, one in {"": split, **split.suites}.items()
    }


def separated(split: PromptSplit, columns_matter: bool, left_out: Sequence[int] | None) -> PromptSplit:
    """Drops rows that are on both sides: from training in a new run, and from evaluation in a resumed one."""
    rows, evaluated = split.train_rows, evaluated_keys(split)
    if left_out is None:
        left_out = rows[rows_among(split.dataset, rows, list(evaluated.values()), columns_matter)].tolist()
        if left_out:
            log.info(f"Leaving {len(left_out)} more rows out of training, as they are evaluated.")
    rows = rows[~np.isin(rows, left_out)]

    def untrained(name: str, one: PromptSplit) -> PromptSplit:
        chunks = keys_in_chunks(split.dataset, rows, columns_matter)
        is_trained = np.any([occur_among(evaluated[name], keys, columns_matter) for keys in chunks], axis=0)
        if is_trained.any():
            which = f"of eval.suites.{name}" if name else "to evaluate on"
            log.warning(
                f"Warning: {is_trained.sum()} of the {len(is_trained)} prompts {which} are among this "
                "run's training rows, so they are not evaluated."
            )
        return replace(one, held_out=list(compress(one.held_out, ~is_trained)))

    suites = {name: untrained(name, one) for name, one in split.suites.items()}
    return replace(untrained("", split), train_rows=rows, left_out=left_out, suites=suites)


def validation_split(
    cfg: DataKeys,
    tokenizer: RunTokenizer,
    context: int,
    needs: Mapping[str, str],
    seed: int,
) -> PromptSplit:
    """Reads `eval.dataset`. The result's `held_out` are the prompts to evaluate on."""
    dataset = build_dataset(validation_block(cfg), tokenizer, needs, "eval.dataset")
    return _to_evaluate(dataset, "eval.dataset", cfg.eval.num_prompts, seed, context, cfg.eval_sampling)


def suite_split(
    cfg: DataKeys, name: str, tokenizer: RunTokenizer, context: int, needs: Mapping[str, str], seed: int
) -> PromptSplit:
    """Reads one of `eval.suites`. The result's `held_out` are the prompts to evaluate on."""
    suite, key = cfg.eval.suites[name], f"eval.suites.{name}.dataset"
    try:
        dataset = build_dataset(suite_block(cfg, name), tokenizer, needs, key)
    except InputError as error:
        message = re.sub(r"(?<=[Ss]et )dataset\.", f"{key}.", str(error))
        raise InputError(message if message.startswith(key) else f"{key}: {message}") from None
    return _to_evaluate(dataset, key, suite.num_prompts, seed, context, cfg.suite_sampling(name))


def _to_evaluate(
    dataset: PromptDataset, key: str, count: int | None, seed: int, context: int, sampling: SamplingConfig
) -> PromptSplit:
    try:
        wanted = count or len(dataset)
        split = split_prompts(dataset, wanted, seed, context, [sampling], distinct=False)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    if not split.held_out:
        raise InputError(f"{key}: all its prompts are too long.")
    if len(split.train_rows) and count:
        size_key = key.removesuffix("dataset") + "num_prompts"
        log.info(f"Evaluating on {len(split.held_out)} of {len(dataset)} rows, as {size_key} says.")
    return split
