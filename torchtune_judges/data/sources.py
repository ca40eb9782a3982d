"""Resolves `dataset.source` to rows: a file, a folder, bundled prompts or a hub data set."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets

from torchtune_judges.data.bundled import BUNDLED
from torchtune_judges.data.readers import READERS, Rows, read_file
from torchtune_judges.errors import InputError, suggest

SPLITS = {"train", "test", "validation", "valid", "val", "dev", "eval"}


def read_rows(
    source: str, wanted: Collection[str], split: str, hub_options: Mapping[str, Any]
) -> Iterator[tuple[str, Any]]:
    """Each row with its origin, such as "prompts.csv, row 3"."""
    for name, rows in _parts(source, wanted, split, hub_options):
        for number, row in rows:
            yield f"{name}, row {number}", row


def _parts(
    source: str, wanted: Collection[str], split: str, hub_options: Mapping[str, Any]
) -> list[tuple[str, Rows]]:
    path = Path(source).expanduser()
    if source.startswith("bundled:"):
        if source not in BUNDLED:
            raise InputError(f'source "{source}" is unknown. {suggest(source, BUNDLED, "Bundled prompts")}')
        return [(source, enumerate(BUNDLED[source](), start=1))]
    if (path / "state.json").exists():  # written by Dataset.save_to_disk
        return [(source, enumerate(datasets.load_from_disk(path), start=1))]
    if (path / "dataset_dict.json").exists():
        return _parts(str(path / split), wanted, split, hub_options)
    if path.exists():
        return [(str(file), read_file(file, wanted)) for file in _files(path, split)]
    if path.suffix.lower() in READERS or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
        raise InputError(f'source "{source}" does not exist. The working folder is {Path.cwd()}.')
    try:
        return [(source, enumerate(datasets.load_dataset(source, split=split, **hub_options), start=1))]
    except OSError as error:
        raise InputError(f'source "{source}" is no file, and the hub did not serve it: {error}') from None


def _files(path: Path, split: str) -> list[Path]:
    """A folder's data files. Where their names tell splits apart, only those of `split`."""
    if not path.is_dir():
        return [path]
    words = {
        file: set(re.split(r"[\W_]+", str(file.relative_to(path)).lower()))
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in READERS and not any(p.startswith(".") for p in file.relative_to(path).parts)
    }
    has_splits = any(SPLITS & found for found in words.values())
    files = [file for file, found in words.items() if split in found or not has_splits]
    if not files:
        raise InputError(f'{path} holds no {", ".join(READERS)} file of the split "{split}".')
    if len(suffixes := {file.suffix.lower() for file in files}) > 1:
        raise InputError(f"{path} mixes {' and '.join(sorted(suffixes))} files. Name one, or keep one kind.")
    return files
