"""The files of a run."""

import errno
import fcntl
import json
import math
import os
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from torchtune_judges.errors import InputError, RunError
from torchtune_judges.files import discard, remove_drafts, replace_text, written_files
from torchtune_judges.ownership import adopt_unlisted, by_step, list_checkpoints, read_record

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
        self.adapter = self.path / "adapter"
        self.best = self.path / "best"
        self.unfinished = self.path / ".unfinished"  # from a run's start until its `final/` is written
        self._lock: IO[str] | None = None

    @property
    def result(self) -> Path:
        """`final/`, or the adapter of a run that merged none."""
        is_adapter_alone = written_files(self.adapter) and not (self.final / "config.json").exists()
        return self.adapter if is_adapter_alone else self.final

    def samples(self, step: int) -> Path:
        """The held-out samples after a step. Step 0 is the starting model."""
        return self.eval / f"step_{step:06d}.jsonl"

    def check_unused(self, may_restart: bool = False) -> None:
        """With `may_restart`, the logs of a run that ended before its first checkpoint do not count."""
        has_final = self.result == self.adapter or (self.final / "config.json").exists()
        if not may_restart:
            logs = [path for path in (self.metrics, self.pairs) if path.exists()]
            if found := logs + list_checkpoints(self.checkpoints) + ([self.result] if has_final else []):
                raise InputError(
                    f"output_dir: {self.path} holds another run's {found[0].name}. "
                    "Set resume_from_checkpoint=true to continue that run, or overwrite=true to delete it."
                )
        elif has_final:
            raise InputError(
                f"output_dir: {self.path} holds another run, which is finished and has no checkpoint. To "
                f"train further, set pretrained={self.result} and another output_dir. To delete the run, set "
                "overwrite=true."
            )
        elif self.metrics.exists() and (moved := self._renamed_checkpoints()):
            raise InputError(
                f"resume_from_checkpoint: {moved[0]} is a checkpoint, but is not named as one, such as "
                "checkpoints/step_000002. Rename it to go on from it, or set overwrite=true to start anew."
            )
        elif self.metrics.exists() and (step := read_record(self.unfinished).get("saved_step")):
            raise InputError(
                f"resume_from_checkpoint: the run saved step {step}, but {self.checkpoints} lacks it. "
                "Put it back to go on from it, or set overwrite=true to start anew."
            )

    def mark_unfinished(self, saved_step: int) -> None:
        replace_text(self.unfinished, json.dumps({"saved_step": saved_step}))

    def _renamed_checkpoints(self) -> list[Path]:
        records = [*self.path.glob("*/checkpoint.json"), *self.path.glob("checkpoints*/*/checkpoint.json")]
        return sorted(path.parent for path in records if not path.parent.name.endswith(".partial"))

    def lock(self) -> None:
        """Keeps other runs out until `unlock`, or the end of this object."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / ".lock").open("a")
        except OSError as error:
            raise InputError(f"output_dir: cannot be written: {error}") from None
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # some cluster file systems have no locks at all
                raise InputError(f"output_dir: another run is writing to {self.path} right now.") from None

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def rewind(self, step: int, keep_best: bool = False) -> None:
        """Deletes what a run wrote after this step. Step 0 clears the run, with `best/` unless it is kept.

        `ownership.check_nothing_in_the_way` must have passed, so that the logs are known to be a run's.
        """
        adopt_unlisted(self.path)
        for folder in (self.path, self.checkpoints):
            remove_drafts(folder)
        if step == 0:
            for folder in (*list_checkpoints(self.checkpoints), self.final):
                discard(folder)
            for folder in filter(written_files, [self.adapter] if keep_best else [self.adapter, self.best]):
                discard(folder)
            for path in (self.report, self.metrics, self.pairs):
                path.unlink(missing_ok=True)
        else:
            # Both are read before either is cut.
            sizes = {log: _size_up_to(log, step) for log in (self.metrics, self.pairs) if log.exists()}
            for log, size in sizes.items():
                os.truncate(log, size)
        for number, path in by_step(self.eval, ".jsonl").items():
            if number > step or step == 0:
                path.unlink()

    def last_metrics(self) -> Line:
        lines = deque(read_lines(self.metrics), maxlen=1)
        return lines[0] if lines else {}

    def add_to_last_metrics(self, values: Line) -> None:
        lines = list(read_lines(self.metrics))
        lines[-1] |= values
        write_lines(self.metrics, lines, mode="w")


def _size_up_to(log: Path, step: int) -> int:
    """The bytes of the lines up to this step. What a crash left after them may be anything."""
    size = latest = 0
    with log.open("rb") as file:
        for number, text in enumerate(file, start=1):
            if not text.endswith(b"\n"):
                break
            try:
                latest = _parse(text, log, number)["step"]
            except InputError:
                if latest < step:
                    raise
                break
            if latest > step:
                break
            size += len(text)
    return size


def _parse(text: bytes, path: Path, number: int) -> Line:
    try:
        line = json.loads(text)
    except ValueError:
        line = None
    if not isinstance(line, dict) or not isinstance(line.get("step", line.get("row")), int):
        raise InputError(f"{path} is damaged: line {number} is not JSON that a run wrote. Delete that line.")
    return line


def write_lines(path: Path, lines: Iterable[Line], mode: str = "a") -> None:
    """Appends JSON lines, or in mode "w" replaces the file in one step."""
    text = "".join(json.dumps(_finite(line), ensure_ascii=False, default=str) + "\n" for line in lines)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if mode == "w":
            replace_text(path, text)
        else:
            with path.open(mode, encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
    except OSError as error:
        raise RunError(f"{path} could not be written: {error}") from error


def read_lines(path: Path, every: int = 1) -> Iterator[Line]:
    """The whole lines of a log. A live or killed run may have written none yet, or only part of the last."""
    if path.exists():
        with path.open("rb") as file:
            for number, text in islice(enumerate(file, start=1), 0, None, every):
                if text.endswith(b"\n"):
                    yield _parse(text, path, number)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
