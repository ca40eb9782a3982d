"""Opens a data file, which may be compressed, and streams its lines."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow

from torchtune_judges.errors import InputError

MAX_ROW_CHARACTERS = 1_000_000
# A row's number and the row: a dict, or a bare prompt. In a file of lines, the number is of its first line.
Rows = Iterator[tuple[int, Any]]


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
    """Its suffix, or that before a compression's."""
    return (Path(path.stem) if path.suffix.lower() in OPENERS else path).suffix.lower()


def open_bytes(path: Path) -> Any:
    return OPENERS[suffix](path) if (suffix := path.suffix.lower()) in OPENERS else path.open("rb")


def open_text(path: Path) -> io.TextIOWrapper:
    return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig")


def too_long(origin: str) -> InputError:
    return InputError(f"{origin}: a row may hold at most {MAX_ROW_CHARACTERS:,} characters.")


def read_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS + 1:
                raise too_long(f"{path}, row {number}")
            if "\0" in line[:2] and number == 1:  # UTF-16 without a byte-order mark
                raise InputError(f"{path}: not UTF-8 text. Save the file as UTF-8.")
            yield line
