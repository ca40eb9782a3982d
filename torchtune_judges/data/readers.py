"""Streams the rows of a prompt file. Cells keep their written form, which `datasets` would not ensure."""

import csv
import itertools
import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from torchtune_judges.data.columns import fold
from torchtune_judges.errors import InputError

MAX_ROW_CHARACTERS = 1_000_000
HEADER_SEARCH_LINES = 20

# A reader gets the columns that the config names. It yields a row's number and the row: a dict, or a bare
# prompt. In a file of lines, the number is that of the row's first line.
Rows = Iterator[tuple[int, Any]]


def too_long(origin: str) -> InputError:
    return InputError(f"{origin}: a row may hold at most {MAX_ROW_CHARACTERS:,} characters.")


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS + 1:
                raise too_long(f"{path}, row {number}")
            yield line


def _read_text(path: Path, wanted: Collection[str]) -> Rows:
    return enumerate((line.removesuffix("\n") for line in _lines(path)), start=1)


def _read_jsonl(path: Path, wanted: Collection[str]) -> Rows:
    for number, line in enumerate(_lines(path), start=1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = (
                    f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                )
                raise InputError(
                    f"{path}, row {number}: not JSON ({cause}). Give one object a line."
                ) from None


def _read_json(path: Path, wanted: Collection[str]) -> Rows:
    try:
        data = json.loads(path.read_text(encoding="utf-8-sig"))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # `datasets` and pandas write JSON Lines to .json files
            return _read_jsonl(path, wanted)
        raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
    if isinstance(data, dict) and not set(map(fold, data)) & set(map(fold, wanted)):
        lists = [value for value in data.values() if isinstance(value, list)]
        data = lists[0] if len(lists) == 1 else data
    if not isinstance(data, list):
        raise InputError(f"{path}: expected a list of rows, or an object that holds one such list.")
    return enumerate(data, start=1)


def _read_parquet(path: Path, wanted: Collection[str]) -> Rows:
    batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
    return enumerate((row for batch in batches for row in batch.to_pylist()), start=1)


def _find_header(path: Path, wanted: Collection[str]) -> tuple[int, str]:
    """The header's line index and delimiter: the first line that names a wanted column."""
    names = set(map(fold, wanted))
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    readings = [
        (index, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for index, line in enumerate(itertools.islice(_lines(path), HEADER_SEARCH_LINES))
        for delimiter in delimiters
        if line.strip()
    ]
    named = [reading for reading in readings if names & set(map(fold, reading[2]))]
    # With no such line, the first one is the header, so that the error can list its columns.
    candidates = named or readings[: len(delimiters)] or [(0, ",", [])]
    # A line of one cell may be a title, such as "Prompt", with the header just below it.
    first = [reading for reading in candidates if reading[0] == candidates[0][0]]
    if max(map(_width, first)) == 1:
        first += [reading for reading in candidates if reading[0] <= candidates[0][0] + 2]
    return max(first, key=_width)[:2]


def _width(reading: tuple[int, str, list[str]]) -> int:
    return sum(map(bool, reading[2]))


def _read_table(path: Path, wanted: Collection[str]) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    skipped, delimiter = _find_header(path, wanted)
    lines = itertools.islice(_lines(path), skipped, None)
    first = next(lines, "")
    spaced = f"{delimiter} " in first and not first.startswith(" ")
    reader = csv.reader(
        itertools.chain([first], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    number = skipped + 1
    try:
        header = [name.strip() for name in next(reader)]
        width = max((index + 1 for index, name in enumerate(header) if name), default=0)
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise csv.Error(f'the header names "{repeated[0]}" twice')
        number = skipped + reader.line_num + 1
        for cells in reader:
            if any(map(str.strip, cells)) and [cell.strip() for cell in cells] != header:
                if len(cells) < width or any(map(str.strip, cells[len(header) :])):
                    raise csv.Error(f"it has {len(cells)} cells, but the header has {width}")
                yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, row {number}: {error}. A cell that holds {delimiter!r}, a line break or a quote must "
            "stand in quotes, with its own quotes doubled."
        ) from None


READERS: dict[str, Callable[[Path, Collection[str]], Rows]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".parquet": _read_parquet,
    ".txt": _read_text,
}


def read_file(path: Path, wanted: Collection[str]) -> Rows:
    """The rows of a file, read as its suffix says."""
    if path.suffix.lower() not in READERS:
        raise InputError(f"{path}: unknown kind of file. Its name must end in one of {', '.join(READERS)}.")
    try:
        yield from READERS[path.suffix.lower()](path, wanted)
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 10]
        raise InputError(f"{path}: not UTF-8 text, near {near!r}. Save the file as UTF-8.") from None
    except (OSError, pyarrow.ArrowInvalid) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
