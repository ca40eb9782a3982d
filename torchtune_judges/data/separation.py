"""Decides whether two rows are the same row, so that none is both trained on and evaluated.

Rows are compared before any template, and whichever file or part of a mixture they come from. Each has five
64-bit keys. Runs store them in `row_keys.npy`, so their meaning must not change.
"""

import hashlib
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from torchtune_judges.files import replace_bytes
from torchtune_judges.records import Message

# The stored row; the cells that the template reads; the prompt that it gives; the longest of those cells,
# which another template may ask on its own; and the other columns, which an environment may read.
STORED, INPUTS, PROMPT, LONGEST_INPUT, OTHERS = range(NUM_KEYS := 5)


def row_keys(
    row: Mapping[str, Any], inputs: Iterable[Any], prompt: str | list[Message], others: Mapping[str, Any]
) -> bytes:
    asked = sorted(filter(None, map(_words, inputs)), key=lambda text: (-len(text), text))
    texts = [
        _cells(row),
        "\0".join(asked),
        _words(prompt),
        asked[0] if asked else _words(prompt),
        _cells(others),
    ]
    return b"".join(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest() for text in texts)


def keys_of(dataset: Any) -> np.ndarray:
    """[rows, NUM_KEYS]. A data set of a user's own class is known by its prompts alone."""
    if parts := getattr(dataset, "parts", None):
        return np.concatenate([keys_of(part) for part in parts.values()])
    if keys := getattr(dataset, "row_keys", None):
        return np.frombuffer(keys, dtype="<i8").reshape(-1, NUM_KEYS)
    return np.repeat(np.asarray(dataset.prompt_hashes)[:, None], NUM_KEYS, axis=1)


def occur_among(rows: np.ndarray, others: np.ndarray, columns_matter: bool = False) -> np.ndarray:
    """For the keys of each of `rows`, whether it is one of the `others`.

    Where `columns_matter`, as to an environment, one prompt with other columns is another task.
    """
    is_same = np.isin(rows[:, STORED], others[:, STORED])
    if columns_matter:
        rows, others = rows ^ rows[:, [OTHERS]], others ^ others[:, [OTHERS]]
    is_same |= np.isin(rows[:, [INPUTS, PROMPT]], others[:, [INPUTS, PROMPT, LONGEST_INPUT]]).any(axis=1)
    return is_same | np.isin(rows[:, LONGEST_INPUT], others[:, [INPUTS, PROMPT]])


def save_row_keys(dataset: Any, path: Path) -> None:
    np.save(buffer := io.BytesIO(), keys_of(dataset))
    replace_bytes(path, buffer.getvalue())


def _words(value: Any) -> str:
    """A cell without its spacing. A chat counts by its user's turns, whatever its system prompt is."""
    if isinstance(value, list) and value and all(isinstance(item, dict) and "role" in item for item in value):
        return "\0".join(_words(item.get("content")) for item in value if item["role"] == "user")
    return "" if value is None else " ".join(str(value).split())


def _cells(row: Mapping[str, Any]) -> str:
    return "\1".join(f"{name}\1{_words(row[name])}" for name in sorted(row, key=str))
