"""Splits stored rows by prompt into those to train on and those to evaluate on, and drops unusable ones."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from torchtune_judges.config.components import Block
from torchtune_judges.config.schema import DataKeys
from torchtune_judges.data.dataset import RunTokenizer, build_dataset
from torchtune_judges.data.eval_blocks import validation_block
from torchtune_judges.data.splits import (
    MAX_SCREENED_ROWS,
    PromptSplit,
    measured_rows,
    prompt_limits,
    separated,
)
from torchtune_judges.data.stored import SkippedRows, StoredDataset, StoredRow, Unusable
from torchtune_judges.errors import InputError
from torchtune_judges.records import Prompt

log = logging.getLogger(__name__)

MIN_COMMON_ROWS, COMMON_SHARE = 8, 0.05
MAX_ROWS_A_PROMPT = 64  # that are evaluated. Its other rows are not trained on either.


class Encoded(Protocol):
    @property
    def num_tokens(self) -> int:
        """What it adds to a micro-batch."""

    @property
    def longest(self) -> int:
        """The tokens of its longest sequence."""


E = TypeVar("E", bound=Encoded)


@dataclass(frozen=True)
class ExampleSizes:
    """The largest values among a data set's examples, for the memory plan."""

    num_tokens: int = 0
    longest: int = 0

    def including(self, other: Encoded) -> "ExampleSizes":
        return ExampleSizes(max(self.num_tokens, other.num_tokens), max(self.longest, other.longest))


@dataclass(frozen=True)
class ExampleSource(Generic[E]):
    """A data set, with what turns its rows into a model's examples."""

    dataset: StoredDataset
    encode: Callable[[StoredRow], E]
    context: int
    key: str  # the data set's block in the config

    def examples(self, rows: Iterable[int], skipped: SkippedRows) -> list[E]:
        """Returns the usable rows' examples, and notes the others."""
        examples = []
        for row in map(int, rows):
            stored = self.dataset.stored(row)
            try:
                examples.append(self._example(stored))
            except Unusable as reason:
                skipped.add(str(reason), stored.prompt.origin)
            except InputError as error:
                raise InputError(f"{stored.prompt.origin}: {error}") from None
        return examples

    def _example(self, stored: StoredRow) -> E:
        dataset, example = self.dataset, self.encode(stored)
        if example.longest > self.context and (dataset.max_tokens or self.context) >= self.context:
            raise Unusable(f"too long for the model's {self.context:,} tokens")
        for name, size in [
            ("max_tokens", example.longest),
            ("max_prompt_tokens", len(stored.prompt.token_ids)),
        ]:
            if size > (getattr(dataset, name) or size):
                raise Unusable(f"too long for {self.key}.{name}={getattr(dataset, name)}")
        return example

    def screened(self) -> tuple[np.ndarray, ExampleSizes]:
        """Returns the rows to use, and warns of the others. In a large data set, it measures only some."""
        dataset, sizes = self.dataset, ExampleSizes()
        is_small = len(dataset) <= MAX_SCREENED_ROWS
        skipped, usable = SkippedRows(), []
        for row in measured_rows(dataset):
            for example in self.examples([row], skipped):
                usable.append(row)
                sizes = sizes.including(example)
        if not usable:
            raise InputError(" ".join([f"{self.key}: no row can be used.", *skipped.describe()]))
        if is_small:
            for sentence in skipped.describe():
                log.warning(sentence)
            return np.array(usable), sizes
        if any(reason.startswith("too long") for reason in skipped.counts):  # others may reach the limit
            limit = min(self.context, dataset.max_tokens or self.context)
            sizes = ExampleSizes(limit * (2 if dataset.kind == "pairs" else 1), limit)
        return np.arange(len(dataset), dtype=np.int32), sizes


Encoder = Callable[[StoredDataset], Callable[[StoredRow], E]]


def open_stored(
    block: Block,
    key: str,
    tokenizer: RunTokenizer,
    needs: Mapping[str, str],
    encoder: Encoder[E],
    context: int,
) -> ExampleSource[E]:
    try:
        dataset = build_dataset(block, tokenizer, needs, key)
    except InputError as error:
        raise InputError(re.sub(r"(?<= )dataset\.(?=\w)", f"{key}.", str(error))) from None
    if not isinstance(dataset, StoredDataset):
        raise InputError(
            f"{key}: {block['_component_']} has no answers to train on. Use "
            "torchtune_judges.data.pair_dataset or torchtune_judges.data.demonstration_dataset."
        )
    return ExampleSource(dataset, encoder(dataset), context, key)


@dataclass(frozen=True)
class StoredSplit(Generic[E]):
    source: ExampleSource[E]
    prompts: PromptSplit
    held_out: list[list[E]]  # for each of the held-out prompts
    sizes: ExampleSizes


def split_stored(
    cfg: DataKeys,
    open_source: Callable[[Block, str], ExampleSource[E]],
    new_tokens: int,
    seed: int,
    suites: Mapping[str, PromptSplit],
    left_out: Sequence[int] | None,
) -> StoredSplit[E]:
    """Holds prompts out with all their rows. `new_tokens` is what an evaluation samples after each."""
    source = evaluated = open_source(cfg.dataset, "dataset")
    rows, sizes = source.screened()
    candidates = rows
    if cfg.eval.dataset is not None and cfg.eval.num_prompts != 0:
        evaluated = open_source(validation_block(cfg), "eval.dataset")
        if evaluated.dataset.kind != source.dataset.kind:
            raise InputError(f"eval.dataset: must hold {source.dataset.kind}, as dataset does.")
        candidates, _ = evaluated.screened()
    held_out = _hold_out(evaluated, candidates, cfg.eval.num_prompts, seed, evaluated.context - new_tokens)
    if evaluated is source:
        hashes = np.asarray(source.dataset.prompt_hashes)
        rows = rows[~np.isin(hashes, hashes[[prompt.row for prompt, _ in held_out]])[rows]]

    prompts = [prompt for prompt, _ in held_out]
    rows = _without_related(source.dataset, rows, [evaluated.dataset.openings[one.row] for one in prompts])
    longest = max(
        (len(one.token_ids) for own in [prompts, *(s.held_out for s in suites.values())] for one in own),
        default=0,
    )
    validation = None if evaluated is source else evaluated.dataset
    limits = {"": int(min(prompt_limits(source.dataset)[""], source.context))}
    split = PromptSplit(source.dataset, rows, prompts, limits, longest, validation, seed=seed)
    split = separated(replace(split, suites=suites), False, left_out)
    kept = {prompt.row for prompt in split.held_out}
    examples = [own for prompt, own in held_out if prompt.row in kept]
    for example in (example for own in examples for example in own):
        sizes = sizes.including(example)
    return StoredSplit(source, split, examples, sizes)


def _without_related(dataset: StoredDataset, rows: np.ndarray, held_out: Sequence[int]) -> np.ndarray:
    """Drops rows that begin with a held-out prompt's first question, as other turns of its conversation do.

    A question that opens a large share of the rows is a greeting or an example, and relates none of them.
    """
    openings = np.asarray(dataset.openings)[rows]
    shared, counts = np.unique(openings[np.isin(openings, held_out)], return_counts=True)
    is_related = np.isin(openings, shared[counts <= max(MIN_COMMON_ROWS, COMMON_SHARE * len(rows))])
    if is_related.any():
        log.info(f"Leaving {is_related.sum()} more rows out of training, as they begin like a held-out one.")
    return rows[~is_related]


def _hold_out(
    source: ExampleSource[E], rows: np.ndarray, count: int | None, seed: int, room: int
) -> list[tuple[Prompt, list[E]]]:
    """Draws `count` prompts, or all, in the order in which a run on the prompts alone would."""
    dataset, hashes = source.dataset, np.asarray(source.dataset.prompt_hashes)
    is_usable = np.zeros(len(dataset), dtype=bool)
    is_usable[rows] = True
    by_prompt, skipped = np.argsort(hashes, kind="stable"), SkippedRows()
    found: dict[Any, tuple[Prompt, list[E]]] = {}
    for row in np.random.default_rng(seed).permutation(len(dataset)) if count != 0 else ():
        if len(found) == count:
            break
        if hashes[row] in found or not is_usable[row] or len((prompt := dataset[row]).token_ids) > room:
            continue
        start, end = (np.searchsorted(hashes, hashes[row], side, by_prompt) for side in ("left", "right"))
        own = by_prompt[start:end][is_usable[by_prompt[start:end]]]
        if examples := source.examples(own[:MAX_ROWS_A_PROMPT], skipped):
            found[hashes[row]] = prompt, examples
    for sentence in skipped.describe():
        log.warning(f"For the evaluation: {sentence}")
    return list(found.values())
