"""Reads and writes a run's logs, which hold one JSON object a line."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from torchtune_judges.errors import InputError, RunError
from torchtune_judges.files import replace_text
from torchtune_judges.redaction import redact, redact_all

Line = dict[str, Any]


def write_lines(path: Path, lines: Iterable[Line], mode: str = "a") -> None:
    """Appends all the lines or none. In mode "w", it replaces the file in one step."""
    plain = (redact_all(_finite(line)) for line in lines)
    text = "".join(json.dumps(line, ensure_ascii=False, default=_as_text) + "\n" for line in plain)
    size = path.stat().st_size if path.exists() else 0
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if mode == "w":
            replace_text(path, text)
        else:
            with path.open(mode, encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
    except OSError as error:
        with suppress(OSError):
            os.truncate(path, size)
        raise RunError(f"{path} could not be written: {error}") from error


def read_lines(path: Path, every: int = 1) -> Iterator[Line]:
    """The whole lines of a log. A live or killed run may have written none yet, or only part of the last."""
    if path.exists():
        with path.open("rb") as file:
            for number, text in islice(enumerate(file, start=1), 0, None, every):
                if text.endswith(b"\n"):
                    yield parse_line(text, path, f"line {number}")


def last_line(path: Path) -> tuple[int, Line]:
    """Where the last whole line starts, and that line. It reads only the end of the file."""
    start, text = path.stat().st_size if path.exists() else 0, b""
    while start and text.count(b"\n") < 2:
        with path.open("rb") as file:
            file.seek(start := max(0, start - len(text) - 2**14))
            text = file.read()
    if (end := text.rfind(b"\n")) < 0:
        return 0, {}
    begin = text.rfind(b"\n", 0, end) + 1
    return start + begin, parse_line(text[begin:end], path, "the last line")


def size_up_to(log: Path, step: int) -> int:
    """The bytes of the lines up to this step. What a crash left after them may be anything."""
    size = latest = 0
    with log.open("rb") as file:
        for number, text in enumerate(file, start=1):
            if not text.endswith(b"\n"):
                break
            try:
                latest = parse_line(text, log, f"line {number}")["step"]
            except InputError:
                if latest < step:
                    raise
                break
            if latest > step:
                break
            size += len(text)
    return size


def parse_line(text: bytes, path: Path, place: str) -> Line:
    try:
        line = json.loads(text)
    except ValueError:
        line = None
    if not isinstance(line, dict) or not isinstance(line.get("step", line.get("row")), int):
        raise InputError(f"{path} is damaged: {place} is not JSON that a run wrote. Delete that line.")
    return line


def _as_text(value: Any) -> str:
    return redact(str(value))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
