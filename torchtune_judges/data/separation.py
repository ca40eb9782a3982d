"""Decides whether two rows are the same row, so that none is both trained on and evaluated.

Rows are compared before any template, and whichever file or part of a mixture they come from. Each has five
64-bit keys. Runs store them in `row_keys.npy`, so their meaning must not change.
"""

import hashlib
import io
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, product
from pathlib import Path
from typing import Any

import numpy as np

from torchtune_judges.records import Message
from torchtune_judges.storage.atomic import replace_bytes

# The stored row; the cells that the template reads; the prompt that it gives; the longest of those cells, or
# a chat's user turns, which another row may ask on their own; and the other columns, for an environment.
STORED, INPUTS, PROMPT, CORE, OTHERS = range(NUM_KEYS := 5)
CHUNK_ROWS = 2**16


def row_keys(
    row: Mapping[str, Any], inputs: Sequence[Any], prompt: str | list[Message], others: Mapping[str, Any]
) -> bytes:
    """Returns a row's five keys. `inputs` must be in the order of their columns' names."""
    cores = [_words(_users_turns(cell) if _is_chat(cell) else cell) for cell in inputs]
    texts = [_cells(row), "\1".join(map(_words, inputs)), _words(prompt), max(cores, key=len), _cells(others)]
    return b"".join(map(_key, texts))


def keys_of(dataset: Any) -> np.ndarray:
    """Returns the keys, [rows, NUM_KEYS]. A custom data set class is identified by its prompts alone."""
    if parts := getattr(dataset, "parts", None):
        return np.concatenate([keys_of(part) for part in parts.values()])
    if keys := getattr(dataset, "row_keys", None):
        stored = np.memmap(keys, dtype="<i8", mode="r").reshape(-1, NUM_KEYS)
        return stored * (np.arange(NUM_KEYS) != OTHERS) if dataset.ignores_columns else stored
    return np.repeat(np.asarray(dataset.prompt_hashes)[:, None], NUM_KEYS, axis=1)


def keys_in_chunks(dataset: Any, rows: np.ndarray, columns_matter: bool = False) -> Iterator[np.ndarray]:
    """Yields these rows' keys, a few at a time. With `columns_matter`, `occur_among` needs all at once."""
    size = max(1, len(rows)) if columns_matter else CHUNK_ROWS
    return (keys_of(dataset)[rows[start : start + size]] for start in range(0, max(1, len(rows)), size))


def rows_among(
    dataset: Any, rows: np.ndarray, others: Sequence[np.ndarray], columns_matter: bool = False
) -> np.ndarray:
    """Returns whether each of a data set's `rows` occurs in any of the arrays of keys in `others`."""
    chunks = keys_in_chunks(dataset, rows, columns_matter)
    return np.concatenate(
        [np.any([occur_among(keys, one, columns_matter) for one in others], axis=0) for keys in chunks]
    )


def occur_among(rows: np.ndarray, others: np.ndarray, columns_matter: bool = False) -> np.ndarray:
    """Returns whether each of `rows` occurs in `others`. Both are arrays of row keys.

    With `columns_matter` (environments), a prompt that recurs with different columns must match in those too.
    """
    is_same = np.isin(rows[:, STORED], others[:, STORED])
    if columns_matter:
        general = np.union1d(_general_prompts(rows), _general_prompts(others))
        rows, others = (
            keys ^ (keys[:, [OTHERS]] * np.isin(keys[:, [INPUTS]], general)) for keys in (rows, others)
        )
    for own, other in [*product((INPUTS, PROMPT), repeat=2), (INPUTS, CORE), (CORE, INPUTS)]:
        is_same |= np.isin(rows[:, own], others[:, other])
    return is_same


def _general_prompts(keys: np.ndarray) -> np.ndarray:
    inputs, counts = np.unique(np.unique(keys[:, [INPUTS, OTHERS]], axis=0)[:, 0], return_counts=True)
    return inputs[counts > 1]


def save_row_keys(dataset: Any, path: Path, rows: np.ndarray | None = None) -> None:
    """Writes the keys of these rows, or of all, as a NumPy file."""
    rows = np.arange(len(dataset)) if rows is None else rows
    header = {"descr": "<i8", "fortran_order": False, "shape": (len(rows), NUM_KEYS)}
    np.lib.format.write_array_header_1_0(start := io.BytesIO(), header)
    replace_bytes(path, chain([start.getvalue()], (keys.tobytes() for keys in keys_in_chunks(dataset, rows))))


@lru_cache(maxsize=8)  # several of a row's keys are usually equal
def _key(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()


def _words(value: Any) -> str:
    """Returns a cell as text with normalized spacing. A chat of one user turn counts as that text."""
    if isinstance(value, str):
        return _normalized(value)
    if _is_chat(value):
        turns = [(turn["role"], _words(turn.get("content")), turn.get("tool_calls")) for turn in value]
        return turns[0][1] if [role for role, *_ in turns] == ["user"] else repr(turns)
    return "" if value is None else _normalized(str(value))


@lru_cache(maxsize=32)  # a cell goes into several keys
def _normalized(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value)


def _users_turns(chat: list[Message]) -> list[Message]:
    return [turn for turn in chat if turn["role"] == "user"]


def _cells(row: Mapping[str, Any]) -> str:
    return "\1".join([f"{name}\1{_words(row[name])}" for name in sorted(row, key=str)])
