"""Mixes several data sets, each with its share of the prompts drawn."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from torchtune_judges.columns import PART_COLUMN, RequiredColumns
from torchtune_judges.config.components import bind
from torchtune_judges.config.parts import PART_LIMITS, PART_SETTINGS
from torchtune_judges.data.dataset import PromptDataset, RunTokenizer, read_dataset
from torchtune_judges.errors import InputError
from torchtune_judges.records import Prompt

PLAIN_COMPONENT = "torchtune_judges.data.prompt_dataset"
# A part's name prefixes its metrics, so it must not be one of these other prefixes.
RESERVED = ("eval", "start", "change", "rewards", "judge", "training_judge", "seconds")


class Mixture:
    """Concatenates the rows of its parts, and has the attributes of a `PromptDataset`."""

    def __init__(self, parts: Mapping[str, PromptDataset], weights: Mapping[str, float]) -> None:
        self.parts = parts
        self.shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        self.starts = np.cumsum([0, *map(len, parts.values())])
        each = list(parts.values())
        self.tokenizer, self.rules = each[0].tokenizer, each[0].rules
        self.num_empty = sum(part.num_empty for part in each)
        self.prompt_hashes = np.concatenate([part.prompt_hashes for part in each])
        self.prompt_sizes = np.concatenate([part.prompt_sizes for part in each])
        self.prompts_digest = self.format_1_digest = hashlib.sha256(self.prompt_hashes.data).hexdigest()[:16]
        self.preamble, self.chat_template_kwargs, self.max_prompt_tokens = (
            {name: getattr(part, key) for name, part in parts.items()}
            for key in ("preamble", "chat_template_kwargs", "max_prompt_tokens")
        )
        self.column_digests: dict[str, str] = {}
        self.rows_by_file: Counter[str] = Counter()
        for name, part in parts.items():
            self.column_digests |= {f"{name}/{key}": digest for key, digest in part.column_digests.items()}
            self.rows_by_file.update({f"{name}: {file}": count for file, count in part.rows_by_file.items()})

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, row: int) -> Prompt:
        row = range(len(self))[row]
        index = int(np.searchsorted(self.starts, row, side="right")) - 1
        name = list(self.parts)[index]
        prompt = self.parts[name][row - int(self.starts[index])]
        columns = {
            f"row_{key}" if key == PART_COLUMN else key: value for key, value in prompt.columns.items()
        }
        return replace(prompt, row=row, part=name, columns={PART_COLUMN: name, **columns})

    def for_rows(self, rows: np.ndarray, by_part: Mapping[str, float]) -> np.ndarray:
        """Takes a value for each part, and returns that of each row's part."""
        values = np.array([by_part[name] for name in self.parts])
        return values[np.searchsorted(self.starts, rows, side="right") - 1]

    def by_part(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        bounds = zip(self.parts, self.starts, self.starts[1:], strict=False)
        return {name: rows[(start <= rows) & (rows < end)] for name, start, end in bounds}

    def interleaved(self, rows: np.ndarray) -> np.ndarray:
        """Reorders the rows so that the parts alternate by their shares, until each runs out."""
        parts = self.by_part(rows)
        times = [(np.arange(len(own)) + 0.5) / self.shares[name] for name, own in parts.items()]
        return np.concatenate(list(parts.values()))[np.concatenate(times).argsort(kind="stable")]

    def epoch_order(self, rows: np.ndarray, epoch: int, seed: int | None) -> np.ndarray:
        """Returns an epoch's `len(rows)` draws from `rows`. Without a `seed`, nothing is shuffled.

        Each part is an endless series of passes over its rows, continuing from one epoch into the next. Its
        draw number k falls due at the time (k + 0.5) / share, and all draws are taken in order of time.
        """
        first, margin = epoch * len(rows), len(self.parts)  # a draw's place is within `margin` of its time
        times, drawn, num_earlier = [], [], 0
        for index, (name, own) in enumerate(self.by_part(rows).items()):
            edges = (first - margin, first + len(rows) + margin)
            start, stop = (max(0, math.ceil(time * self.shares[name] - 0.5)) for time in edges)
            passes = [
                own if seed is None else np.random.default_rng([seed, number, 2, index]).permutation(own)
                for number in range(start // len(own), stop // len(own) + 1)
            ]
            drawn.append(np.concatenate(passes)[start % len(own) :][: stop - start])
            times.append((np.arange(start, stop) + 0.5) / self.shares[name])
            num_earlier += start
        order = np.concatenate(times).argsort(kind="stable")
        return np.concatenate(drawn)[order[first - num_earlier :][: len(rows)]]


def mixture(
    tokenizer: Any,
    parts: Mapping[str, Any],
    required_columns: Mapping[str, str] | None = None,
    **shared: Any,
) -> Mixture:
    """Builds a mixture. Each part has `prompt_dataset`'s keys and a `weight`. `shared` keys apply to all.

    The run itself reads a part's `sampling` and `environment` from its config.
    """
    if not isinstance(parts, Mapping) or not any(block is not None for block in parts.values()):
        raise InputError(f"parts must map at least one name to a block with a source, got {parts!r}.")
    blocks = {name: block for name, block in parts.items() if block is not None}
    weights = {name: _checked_weight(name, block) for name, block in blocks.items()}
    if all(
        {**shared, **block}.get("_component_", PLAIN_COMPONENT) == PLAIN_COMPONENT
        for block in blocks.values()
    ):
        bind({"_component_": PLAIN_COMPONENT, "source": "", **shared}, "", tokenizer)  # checks `shared` alone
    datasets = {}
    for name, block in blocks.items():
        own = {key: value for key, value in block.items() if key not in ("weight", *PART_SETTINGS)}
        keys = {"_component_": PLAIN_COMPONENT, **shared, **own}
        reading = replace(RunTokenizer.of(tokenizer), part=name)
        try:
            needs = RequiredColumns(reading.with_environment_needs(required_columns or {})).given(
                PART_COLUMN, name
            )
        except InputError as error:
            raise InputError(f"parts.{name}: {error}") from None
        datasets[name] = read_dataset(keys, reading, needs, f"parts.{name}")
    return Mixture(datasets, weights)


def _checked_weight(name: Any, block: Any) -> float:
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name) or name in RESERVED:
        raise InputError(
            f"parts.{name}: a name has letters, digits, _ and -, and is none of {', '.join(RESERVED)}."
        )
    if not isinstance(block, Mapping):
        raise InputError(f"parts.{name} must be a block such as {{source: {name}.jsonl}}, got {block!r}.")
    if misplaced := [key for key in PART_LIMITS if key in block and "_component_" not in block]:
        raise InputError(f"parts.{name}.{misplaced[0]}: write it as parts.{name}.sampling.{misplaced[0]}.")
    weight = block.get("weight", 1)
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 < weight < math.inf:
        raise InputError(
            f"parts.{name}.weight must be above 0, got {weight!r}. To drop a part, set it to null."
        )
    return weight
