"""Streams the rows of a data file. Cells keep their written form, which `datasets` would not ensure.

In CSV, tab-separated text and workbooks, the header is the first line that names a wanted column.
"""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from torchtune_judges.data.arrow import batch_rows
from torchtune_judges.data.reading_rules import CURRENT_RULES, ReadingRules
from torchtune_judges.data.rows import fold
from torchtune_judges.errors import InputError

MAX_ROW_CHARACTERS = 1_000_000
# A row's number and the row: a dict, or a bare prompt. In a file of lines, the number is of its first line.
Rows = Iterator[tuple[int, Any]]

HEADER_SEARCH_LINES = 20
QUOTING_RULE = (
    "A cell that holds {!r}, a line break or a quote must stand in quotes, with its own quotes doubled."
)

Reading = tuple[int, str, list[str]]  # a line's index, a delimiter, and the cells that it gives

# A reader gets the columns that the config names.
Reader = Callable[[Path, Collection[str]], Rows]


def _open_zip(path: Path) -> Any:
    archive = zipfile.ZipFile(path)
    if len(names := [name for name in archive.namelist() if not name.startswith("__MACOSX/")]) != 1:
        raise InputError(f"{path} holds {len(names)} files. Unpack it, and name the folder.")
    return archive.open(names[0])


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pyarrow.input_stream(path, compression="zstd"),
    ".zip": _open_zip,
}
READ_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, pyarrow.ArrowException)


def kind_of(path: Path) -> str:
    """Returns the file's suffix, ignoring any compression suffix."""
    return (Path(path.stem) if path.suffix.lower() in OPENERS else path).suffix.lower()


def open_bytes(path: Path) -> Any:
    return OPENERS[suffix](path) if (suffix := path.suffix.lower()) in OPENERS else path.open("rb")


def open_text(path: Path) -> io.TextIOWrapper:
    return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig")


def too_long(origin: str) -> InputError:
    return InputError(f"{origin}: a row may hold at most {MAX_ROW_CHARACTERS:,} characters.")


def text_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS + 1:
                raise too_long(f"{path}, row {number}")
            if "\0" in line[:2] and number == 1:  # UTF-16 without a byte-order mark
                raise InputError(f"{path}: not UTF-8 text. Save the file as UTF-8.")
            yield line


def names_any(cells: Iterable[str], wanted: Collection[str]) -> bool:
    return bool(set(map(fold, wanted)) & set(map(fold, cells)))


def read_table(path: Path, wanted: Collection[str], always_quoted: bool = False) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    delimiters = ",;\t|" if kind_of(path) == ".csv" else "\t,;|"
    skipped, delimiter, _ = _pick_header(
        [
            (index, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            for index, line in enumerate(itertools.islice(text_lines(path), HEADER_SEARCH_LINES))
            for delimiter in delimiters
            if line.strip()
        ],
        wanted,
    )
    may_be_unquoted = not always_quoted and delimiter == "\t" and kind_of(path) != ".csv"
    quoted = not may_be_unquoted or _is_quoted(path, skipped)
    return _table_rows(_records(path, skipped, delimiter, quoted), str(path), QUOTING_RULE.format(delimiter))


def read_workbook(path: Path, wanted: Collection[str]) -> Rows:
    """Reads the one visible sheet that has a wanted column. A formula gives its last computed value."""
    import openpyxl  # slow to import

    with open_bytes(path) as file:
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        except (KeyError, ValueError, SyntaxError) as error:
            raise InputError(f"{path} is not a workbook: {error}") from None
        headers = {}
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            sheet.reset_dimensions()  # some programs store wrong ones
            top = enumerate(sheet.iter_rows(max_row=HEADER_SEARCH_LINES, values_only=True))
            headers[sheet] = _pick_header([(i, "", _texts(cells)) for i, cells in top if any(cells)], wanted)
        sheets = [sheet for sheet, header in headers.items() if names_any(header[2], wanted)] or [*headers][
            :1
        ]
        if len(sheets) != 1:
            titles = ", ".join(sheet.title for sheet in sheets)
            raise InputError(
                f"{path}: the sheets {titles} could each be meant. Save one in a file of its own."
            )
        first, _, header = headers[sheets[0]]
        lines = sheets[0].iter_rows(min_row=first + 1, max_col=len(header) or 1)
        records = enumerate(([_cell_value(cell) for cell in line] for line in lines), start=first + 1)
        yield from _table_rows(records, str(path), "")


def _cell_value(cell: Any) -> Any:
    """Returns a cell's value, as displayed where the format has meaning: 007 under the format 000, or 25%."""
    value, form = cell.value, cell.number_format or ""
    if cell.is_date and value is not None:
        return str(value).removesuffix(" 00:00:00")
    if type(value) is int and len(form) > 1 and set(form) == {"0"}:
        return f"{value:0{len(form)}d}"
    if type(value) in (int, float) and form.endswith("%"):
        return f"{100 * value:.12g}%"
    return "" if value is None else value


def _texts(cells: Iterable[Any]) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in cells]


def _pick_header(readings: Sequence[Reading], wanted: Collection[str]) -> Reading:
    # With no line that names a wanted column, the first is the header, so that an error can list its columns.
    candidates = [reading for reading in readings if names_any(reading[2], wanted)]
    candidates = (
        candidates or [reading for reading in readings if reading[0] == readings[0][0]] or [(0, ",", [])]
    )
    # A line of one cell may be a title, such as "Prompt", with the header just below it.
    first = [reading for reading in candidates if reading[0] == candidates[0][0]]
    if max(map(_width, first)) == 1:
        first += [reading for reading in candidates if reading[0] <= candidates[0][0] + 2]
    return max(first, key=_width)


def _width(reading: Reading) -> int:
    return sum(map(bool, reading[2]))


def _is_quoted(path: Path, skipped: int) -> bool:
    """Detects whether a TSV file quotes cells, as spreadsheets do. Other programs write quotes literally."""
    tabs = {line.count("\t") for line in itertools.islice(text_lines(path), skipped, None) if line.strip()}
    if len(tabs) != 1:
        return True
    try:
        records = _records(path, skipped, "\t", quoted=True)
        merged = [number for number, cells in records if any("\n" in c and "\t" in c for c in cells)]
    except InputError:
        return False
    if merged:
        raise InputError(
            f"{path}, row {merged[0]}: a quote opens here and closes on a later line, though each line is a "
            f"whole row too. {QUOTING_RULE.format(chr(9))} If the lines are one row, name the file .csv."
        )
    return True


def _records(path: Path, skipped: int, delimiter: str, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    lines = itertools.islice(text_lines(path), skipped, None)
    first = next(lines, "")
    reader = csv.reader(
        itertools.chain([first], lines),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in first and not first.startswith(" "),
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    number = skipped + 1
    try:
        for cells in reader:
            yield number, cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, row {number}: {error}. {QUOTING_RULE.format(delimiter)}") from None


def _table_rows(records: Iterator[tuple[int, list[Any]]], place: str, advice: str) -> Rows:
    """Yields records as dicts, with the first as the header. It skips empty ones and repeated headers."""
    number, names = next(records, (1, []))
    header = _texts(names)
    width = max((index + 1 for index, name in enumerate(header) if name), default=0)
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f'{place}, row {number}: the header names "{repeated[0]}" twice.')
    for number, cells in records:
        if any(texts := _texts(cells)) and texts != header:
            if len(cells) < width or any(texts[len(header) :]):
                raise InputError(
                    f"{place}, row {number}: it has {len(cells)} cells, but the header has {width}. {advice}"
                )
            yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _read_bare_lines(path: Path, wanted: Collection[str]) -> Rows:
    return enumerate((line.removesuffix("\n") for line in text_lines(path)), start=1)


def _read_text(path: Path, wanted: Collection[str]) -> Rows:
    """Reads one prompt per line, unless the first line is a header, as in a spreadsheet's TSV export."""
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
    for number, line in enumerate(text_lines(path), start=1):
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
    """Returns the rows of a JSON object, which holds a list of rows, is a pandas table, or is one row."""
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
        yield from enumerate(batch_rows(batches), start=1)


def _read_arrow(path: Path, wanted: Collection[str]) -> Rows:
    """Reads Arrow's file format, which pandas writes, or its stream format, which `datasets` writes."""
    with open_bytes(path) as file:
        if file.peek(6).startswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        yield from enumerate(batch_rows(batches), start=1)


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
# The readers for `dataset.reading_rules=1`.
OLD_READERS: dict[str, Reader] = {
    **{kind: READERS[kind] for kind in (".jsonl", ".ndjson", ".json", ".csv", ".parquet")},
    ".tsv": lambda path, wanted: read_table(path, wanted, always_quoted=True),
    ".txt": _read_bare_lines,
}


def read_file(
    path: Path, wanted: Collection[str], rules: ReadingRules = CURRENT_RULES, kind: str | None = None
) -> Rows:
    """Yields the rows of a file, in the format that its suffix or `kind` names."""
    readers = READERS if rules.detects_text_layout else READERS | OLD_READERS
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
