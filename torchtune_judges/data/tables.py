"""Reads CSV, tab-separated text and workbooks. The header is the first line that names a wanted column."""

import csv
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torchtune_judges.data.columns import fold
from torchtune_judges.data.streams import MAX_ROW_CHARACTERS, Rows, kind_of, open_bytes, read_lines
from torchtune_judges.errors import InputError

HEADER_SEARCH_LINES = 20
QUOTING_RULE = (
    "A cell that holds {!r}, a line break or a quote must stand in quotes, with its own quotes doubled."
)

Reading = tuple[int, str, list[str]]  # a line's index, a delimiter, and the cells that it gives


def names_any(cells: Iterable[str], wanted: Collection[str]) -> bool:
    return bool(set(map(fold, wanted)) & set(map(fold, cells)))


def read_table(path: Path, wanted: Collection[str], always_quoted: bool = False) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    delimiters = ",;\t|" if kind_of(path) == ".csv" else "\t,;|"
    skipped, delimiter, _ = _pick_header(
        [
            (index, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            for index, line in enumerate(itertools.islice(read_lines(path), HEADER_SEARCH_LINES))
            for delimiter in delimiters
            if line.strip()
        ],
        wanted,
    )
    may_be_unquoted = not always_quoted and delimiter == "\t" and kind_of(path) != ".csv"
    quoted = not may_be_unquoted or _is_quoted(path, skipped)
    return _rows(_records(path, skipped, delimiter, quoted), str(path), QUOTING_RULE.format(delimiter))


def read_workbook(path: Path, wanted: Collection[str]) -> Rows:
    """The one visible sheet that has a wanted column. A formula gives the value that was last computed."""
    import openpyxl  # it takes a while

    with open_bytes(path) as file:
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        except (KeyError, ValueError, SyntaxError) as error:
            raise InputError(f"{path} is no workbook: {error}") from None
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
        yield from _rows(records, str(path), "")


def _cell_value(cell: Any) -> Any:
    """As the sheet shows it, where that is more than a style: 007 under the format 000, or 25%."""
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
    """Spreadsheets quote tab-separated cells as in CSV. In other programs' files, a quote is only a quote."""
    tabs = {line.count("\t") for line in itertools.islice(read_lines(path), skipped, None) if line.strip()}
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
    lines = itertools.islice(read_lines(path), skipped, None)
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


def _rows(records: Iterator[tuple[int, list[Any]]], place: str, advice: str) -> Rows:
    """The first record is the header. Empty records, and repeats of the header, are left out."""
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
