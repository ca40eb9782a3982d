"""Streams the rows of a prompt file. Cells keep their written form, which `datasets` would not ensure."""

import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from torchtune_judges.data.streams import (
    OPENERS,
    READ_ERRORS,
    Rows,
    kind_of,
    open_bytes,
    open_text,
    read_lines,
)
from torchtune_judges.data.tables import names_any, read_table, read_workbook
from torchtune_judges.errors import InputError

# A reader gets the columns that the config names.
Reader = Callable[[Path, Collection[str]], Rows]


def _read_bare_lines(path: Path, wanted: Collection[str]) -> Rows:
    return enumerate((line.removesuffix("\n") for line in read_lines(path)), start=1)


def _read_text(path: Path, wanted: Collection[str]) -> Rows:
    """A prompt a line, unless the first line is a header, as in a spreadsheet's tab-separated export."""
    number, first = next(((n, line) for n, line in _read_bare_lines(path, wanted) if line.strip()), (0, ""))
    cells = re.split(r"[\t,;|]", first.replace('"', ""))
    # Words between tabs are a header whatever they say, so that a missing column is reported.
    is_header = all(re.fullmatch(r"\s*[\w.-]*\s*", cell) for cell in cells) and "\t" in first
    if not (is_header or (names_any(cells, wanted) and all(len(cell.split()) <= 3 for cell in cells))):
        return _read_bare_lines(path, wanted)
    if len(cells) > 1:
        return read_table(path, wanted)
    rest = ((n, line) for n, line in _read_bare_lines(path, wanted) if n > number and line.strip())
    return ((n, {cells[0]: line}) for n, line in rest)


def _read_jsonl(path: Path, wanted: Collection[str]) -> Rows:
    for number, line in enumerate(read_lines(path), start=1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{path}, row {number}: not JSON ({_cause(error)}). Give one object a line."
                ) from None


def _read_json(path: Path, wanted: Collection[str]) -> Rows:
    with open_text(path) as file:
        text = file.read()
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", "") == "Extra data":  # `datasets` and pandas write JSON Lines to .json files
            return _read_jsonl(path, wanted)
        raise InputError(f"{path}, line {getattr(error, 'lineno', 1)}: not JSON ({_cause(error)}).") from None
    rows = _rows_of_object(data, wanted, path) if isinstance(data, dict) else data
    if not isinstance(rows, list):
        raise InputError(f"{path}: expected a list of rows, or an object that holds one such list.")
    return enumerate(rows, start=1)


def _rows_of_object(data: dict[str, Any], wanted: Collection[str], path: Path) -> Any:
    """An object may hold a list of rows, be a table in one of pandas' layouts, or be one row."""
    values = list(data.values())
    if not names_any(data, wanted):
        if len(lists := [value for value in values if isinstance(value, list)]) == 1:
            return lists[0]
        if {"columns", "data"} <= data.keys() <= {"columns", "data", "index"}:
            return _zipped(data["columns"], data["data"], path)
        if values and all(isinstance(value, dict) and names_any(value, wanted) for value in values):
            return values
    for key, value in data.items():
        if isinstance(value, list) and value and isinstance(value[0], dict) and names_any(value[0], wanted):
            raise InputError(
                f'{path}: the object could be one row, or hold the rows in "{key}". Save a list of rows.'
            )
    if values and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        return [{name: column[index] for name, column in data.items()} for index in values[0]]
    # The wanted column of one row may be a list too: its chat.
    is_chat = any(
        isinstance(v, list) and v and isinstance(v[0], dict)
        for k, v in data.items()
        if names_any([k], wanted)
    )
    if names_any(data, wanted) and all(isinstance(value, list) for value in values) and not is_chat:
        if len(set(map(len, values))) > 1:
            raise InputError(f"{path}: its columns differ in length.")
        return _zipped(list(data), list(zip(*values, strict=True)), path)
    return [data] if names_any(data, wanted) or not any(isinstance(value, list) for value in values) else None


def _zipped(names: Any, rows: Any, path: Path) -> list[dict[str, Any]]:
    try:
        return [dict(zip(map(str, names), cells, strict=True)) for cells in rows]
    except (TypeError, ValueError):
        raise InputError(f'{path}: each row of "data" must have a cell for each of "columns".') from None


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg}, column {error.colno}"
    return "nested too deeply" if isinstance(error, RecursionError) else str(error)


def _read_parquet(path: Path, wanted: Collection[str]) -> Rows:
    with open_bytes(path) as file:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=1024)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)


def _read_arrow(path: Path, wanted: Collection[str]) -> Rows:
    """pandas writes Arrow's file format, and `datasets` its stream format."""
    with open_bytes(path) as file:
        if file.peek(6).startswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)


READERS: dict[str, Reader] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".xlsx": read_workbook,
    ".parquet": _read_parquet,
    ".arrow": _read_arrow,
    ".feather": _read_arrow,
    ".txt": _read_text,
}
# Under reading rules 1.
OLD_READERS: dict[str, Reader] = {
    **{kind: READERS[kind] for kind in (".jsonl", ".ndjson", ".json", ".csv", ".parquet")},
    ".tsv": lambda path, wanted: read_table(path, wanted, always_quoted=True),
    ".txt": _read_bare_lines,
}


def read_file(path: Path, wanted: Collection[str], old_rules: bool = False, kind: str | None = None) -> Rows:
    """The rows of a file, read as its suffix says, or the suffix `kind`."""
    readers = READERS | OLD_READERS if old_rules else READERS
    kind = kind_of(path) if kind is None or (kind, kind_of(path)) == (".json", ".jsonl") else kind
    if kind not in readers:
        raise InputError(
            f"{path}: unknown kind of file. Its name must end in one of {', '.join(readers)}, which one of "
            f"{', '.join(OPENERS)} may follow."
        )
    try:
        yield from readers[kind](path, wanted)
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 10]
        raise InputError(f"{path}: not UTF-8 text, near {near!r}. Save the file as UTF-8.") from None
    except READ_ERRORS as error:
        raise InputError(f"{path} cannot be read: {error}") from None
