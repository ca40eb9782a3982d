"""The files of a run."""

import errno
import fcntl
import json
import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from torchtune_judges.errors import InputError, RunError
from torchtune_judges.files import discard, remove_drafts

Line = dict[str, Any]


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.pairs = self.path / "pairs" / "pairs.jsonl"
        self.eval = self.path / "eval"
        self.checkpoints = self.path / "checkpoints"
        self.identity = self.path / "identity.json"
        self.report = self.path / "report.html"
        self.final = self.path / "final"

    def samples(self, step: int) -> Path:
        """The held-out samples after a step. Step 0 is the starting model."""
        return self.eval / f"step_{step:06d}.jsonl"

    def _results(self) -> list[Path]:
        return [path for path in (self.metrics, self.pairs, self.checkpoints, self.final) if path.exists()]

    def check_unused(self) -> None:
        if found := self._results():
            raise InputError(
                f"output_dir: {self.path} holds another run's {found[0].name}. "
                "Set resume_from_checkpoint=true to continue that run, or overwrite=true to delete it."
            )

    def lock(self) -> None:
        """Keeps other runs out for as long as this object lives."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise InputError(f"output_dir: cannot be written: {error}") from None
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # some cluster file systems have no locks at all
                raise InputError(f"output_dir: another run is writing to {self.path} right now.") from None

    def rewind(self, step: int) -> None:
        """Deletes what a run wrote after this step, and no other file. Step 0 clears the run."""
        for folder in (self.path, self.checkpoints):
            remove_drafts(folder)
        if step == 0:
            discard(self.checkpoints)
            discard(self.final)
            self.report.unlink(missing_ok=True)
        for log in (self.metrics, self.pairs):
            if step == 0:
                log.unlink(missing_ok=True)
            elif log.exists():
                _truncate_after(log, step)
        for path in self.eval.glob("step_*.jsonl"):
            if int(path.stem.removeprefix("step_")) > step:
                path.unlink()

    def last_metrics(self) -> Line:
        lines = deque(read_lines(self.metrics), maxlen=1)
        return lines[0] if lines else {}

    def add_to_last_metrics(self, values: Line) -> None:
        lines = list(read_lines(self.metrics))
        lines[-1] |= values
        write_lines(self.metrics, lines, mode="w")


def _truncate_after(log: Path, step: int) -> None:
    with log.open("r+b") as file:
        size = 0
        for line in file:
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                break
            size += len(line)
        file.truncate(size)


def write_lines(path: Path, lines: Iterable[Line], mode: str = "a") -> None:
    """Appends JSON lines, or in mode "w" replaces the file in one step."""
    text = "".join(json.dumps(_finite(line), ensure_ascii=False, default=str) + "\n" for line in lines)
    target = path.with_suffix(".new") if mode == "w" else path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with target.open(mode, encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
        target.replace(path)
    except OSError as error:
        raise RunError(f"{path} could not be written: {error}") from error


def read_lines(path: Path, every: int = 1) -> Iterator[Line]:
    """The whole lines of a log. A live or killed run may have written none yet, or only part of the last."""
    if path.exists():
        with path.open("rb") as file:
            try:
                yield from (json.loads(line) for line in islice(file, 0, None, every) if line.endswith(b"\n"))
            except ValueError as error:
                raise InputError(f"{path} is damaged: one of its lines is not JSON ({error}).") from None


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
