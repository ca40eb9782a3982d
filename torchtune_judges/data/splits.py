"""Drops overlong prompts, and splits the rest into training and held-out ones."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from torchtune_judges.config.schema import DataKeys
from torchtune_judges.data.dataset import PromptDataset
from torchtune_judges.data.mixtures import Mixture
from torchtune_judges.errors import InputError
from torchtune_judges.records import Prompt

log = logging.getLogger(__name__)

# A data set up to this size is tokenized at the start. In a larger one, a prompt is measured in its turn.
MAX_SCREENED_ROWS = 10_000
NUM_MEASURED = 1000


@dataclass(frozen=True)
class PromptSplit:
    dataset: PromptDataset | Mixture
    train_rows: np.ndarray
    held_out: list[Prompt]
    max_prompt_tokens: int
    longest_prompt: int  # in a large data set, of those with the most bytes
    validation: PromptDataset | Mixture | None = None  # where `held_out` is from, if not from `dataset`
    left_out: Sequence[int] = ()  # further rows that are not trained on, as copies of held-out ones
    default_size: int | None = None  # of `held_out`, where `eval.dataset` comes without `eval.num_prompts`

    def some_prompt(self) -> Prompt:
        return next(filter(self.fits, (self.dataset[row] for row in self.train_rows)))

    def fits(self, prompt: Prompt) -> bool:
        [limit] = _token_limits(self.dataset, np.array([prompt.row]))
        return len(prompt.token_ids) <= min(limit, self.max_prompt_tokens)


def _token_limits(dataset: PromptDataset | Mixture, rows: np.ndarray) -> np.ndarray:
    if isinstance(dataset, Mixture):
        return dataset.token_limits(rows)
    return np.full(len(rows), math.inf if dataset.max_prompt_tokens is None else dataset.max_prompt_tokens)


def split_prompts(
    dataset: PromptDataset | Mixture,
    num_held_out: int,
    seed: int,
    context: int,
    max_new_tokens: int,
    distinct: bool = True,
) -> PromptSplit:
    """Drops overlong prompts and holds some out. No copy of a held-out prompt stays in training.

    Unless they must be `distinct`, rows with one prompt count apart, as their columns may differ.
    """
    room = context - max_new_tokens
    limit = dataset.max_prompt_tokens
    if room < 1:
        raise InputError(f"sampling.max_new_tokens: must be below the model's context of {context} tokens.")
    if dataset.num_empty:
        log.warning(f"Skipped {dataset.num_empty} rows with an empty prompt.")

    rows = np.arange(len(dataset))
    screened = len(dataset) <= MAX_SCREENED_ROWS
    # In a large data set: the prompts with the most bytes, and a sample of all, since tokens differ in size.
    largest = np.argsort(dataset.prompt_sizes)[-NUM_MEASURED:]
    measured = rows if screened else np.concatenate([largest, rows[:: len(rows) // NUM_MEASURED + 1]])
    lengths = np.array([len(dataset[row].token_ids) for row in measured])
    limits = _token_limits(dataset, measured)
    if screened:
        rows = rows[lengths <= limits]
        if not len(rows):
            raise InputError(
                f"dataset.max_prompt_tokens: is {limit}, but the shortest prompt has {min(lengths)}."
            )
        if lengths[longest := rows[lengths[rows].argmax()]] > room:
            raise InputError(
                f"sampling.max_new_tokens: {max_new_tokens} and the {lengths[longest]} prompt tokens of "
                f"{dataset[longest].origin} exceed the model's context of {context}. "
                f"Lower it, or set dataset.max_prompt_tokens={room} to drop such prompts."
            )
        if dropped := len(dataset) - len(rows):
            log.warning(
                f"Dropped {dropped} of {len(dataset)} prompts over dataset.max_prompt_tokens={limit}."
            )
    fits = lengths <= np.minimum(limits, room)
    longest_prompt = int(lengths.max(initial=0, where=fits))
    if not screened and not fits[0]:  # prompts that were not measured may reach the limit
        longest_prompt = int(min(limits.max(), room))
    split = PromptSplit(dataset, rows, [], int(min(_token_limits(dataset, rows).max(), room)), longest_prompt)
    return _hold_out(split, num_held_out, seed, distinct)


def _hold_out(split: PromptSplit, count: int, seed: int, distinct: bool) -> PromptSplit:
    """Each part of a mixture gives its share."""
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
    return replace(split, train_rows=train_rows, held_out=list(held_out.values()))


def check_enough_prompts(split: PromptSplit, cfg: DataKeys) -> None:
    if not len(split.train_rows) and split.validation is not None:
        raise InputError(
            "eval.dataset: it holds every row of dataset, so none is left to train on. Give it other rows, "
            "or set eval.num_prompts to hold only so many out."
        )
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
