"""`RunFolder`, with the paths, lock and rewinding of `output_dir`, and the run's JSON Lines logs."""

import errno
import fcntl
import itertools
import json
import math
import os
import re
import shutil
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from torchtune_judges.columns import PART_COLUMN
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.redaction import redact, redact_all
from torchtune_judges.storage.atomic import discard, recover, replace_text, sync, written_files
from torchtune_judges.storage.ownership import (
    MODEL_FOLDERS,
    adopt_unlisted,
    check_nothing_in_the_way,
    list_checkpoints,
    read_record,
    sample_logs,
)

Line = dict[str, Any]


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.pairs = self.path / "pairs" / "pairs.jsonl"
        self.eval = self.path / "eval"
        self.checkpoints = self.path / "checkpoints"
        self.fingerprint = self.path / "identity.json"
        self.report = self.path / "report.html"
        self.final = self.path / "final"
        self.adapter = self.path / "adapter"
        self.best = self.path / "best"
        self.base = self.path / "base"
        self.history = self.path / "config_history.json"
        self.row_keys = self.path / "row_keys.npy"
        self.teacher_labels = self.path / "teacher_labels.jsonl"
        self.usage = self.path / "usage"
        self.set_aside = self.path / "set_aside"
        self._spare_line = self.path / ".last_line.jsonl"  # a backup while the last metrics line is rewritten
        self._unwritten: deque[Callable[[], None]] = deque()
        self.unfinished = self.path / ".unfinished"  # from a run's start until its `final/` is written
        self._lock: IO[str] | None = None

    @property
    def result(self) -> Path:
        """The trained model's folder: `final/`, or `adapter/` if the adapter was not merged."""
        is_adapter_alone = written_files(self.adapter) and not (self.final / "config.json").exists()
        return self.adapter if is_adapter_alone else self.final

    def samples(self, step: int, suite: str = "") -> Path:
        """Returns the file of held-out samples, or a suite's, after a step. Step 0 is the starting model."""
        return (self.eval / "suites" / suite if suite else self.eval) / f"step_{step:06d}.jsonl"

    def suites_at(self, step: int) -> list[str]:
        """Returns the names of the suites that were evaluated after this step."""
        return sorted(path.parent.name for path in self.eval.glob(f"suites/*/{self.samples(step).name}"))

    def checkpoint_to_resume(self, cfg: Any) -> Path | None:
        saved = list_checkpoints(self.checkpoints) if cfg.resume_from_checkpoint else []
        return saved[-1] if saved else None

    def is_continued_by(self, cfg: Any) -> bool:
        """Whether this config goes on with any run here, even one that has no checkpoint yet."""
        return cfg.resume_from_checkpoint and (not cfg.overwrite or bool(self.checkpoint_to_resume(cfg)))

    def check_usable(self, cfg: Any) -> None:
        """Refuses a folder in which this config's run would destroy something."""
        resumes = self.checkpoint_to_resume(cfg) is not None
        if resumes and cfg.overwrite:
            raise InputError(
                f"overwrite: would delete the run in {self.path}, which resume_from_checkpoint would "
                "continue. Set overwrite=false to go on, or resume_from_checkpoint=false to start anew."
            )
        writes = {
            "adapter": cfg.lora,
            "best": cfg.eval.best_metric,
            "base": cfg.lora and cfg.lora.quantize_base,
        }
        check_nothing_in_the_way(self.path, [name for name, wanted in writes.items() if wanted], resumes)
        if not (resumes or cfg.overwrite):
            self._check_unused(may_restart=cfg.resume_from_checkpoint)

    def _check_unused(self, may_restart: bool) -> None:
        """Refuses another run's folder. `may_restart` allows one that ended before its first checkpoint."""
        has_final = self.result == self.adapter or (self.final / "config.json").exists()
        if not may_restart:
            logs = [path for path in (self.metrics, self.pairs) if path.exists()]
            models = [*([self.result] if has_final else []), *filter(written_files, [self.best])]
            if found := logs + list_checkpoints(self.checkpoints) + models:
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
        """Locks out other runs until `unlock` is called or this object is freed."""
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

    def recover(self) -> None:
        """Finishes or undoes each write that a kill interrupted. Call it while holding the lock."""
        drafts = (re.match(r"\.?(step_\d+)(\.old)?(\.partial)?$", p.name) for p in self.checkpoints.glob("*"))
        steps = {self.checkpoints / match[1] for match in drafts if match}
        for folder in [*(self.path / name for name in MODEL_FOLDERS), *steps]:
            recover(folder)

    def rewind(self, step: int, keep_best: bool = False) -> None:
        """Rewinds the folder to this step. Step 0 clears the run, and `best/` too unless `keep_best`.

        Later lines of the logs are set aside, since their verdicts may have been paid for. `check_usable`
        must have passed.
        """
        adopt_unlisted(self.path)
        self._set_logs_aside(step)
        if step == 0:
            models = [self.final, self.adapter, self.base, *([] if keep_best else [self.best])]
            for folder in (*list_checkpoints(self.checkpoints), *models):
                discard(folder)
            for path in (self.report, self.history, self.config, self.metrics, self.pairs):
                if not path.is_symlink():
                    path.unlink(missing_ok=True)
                elif path.exists():
                    os.truncate(path, 0)
        else:
            for line in read_lines(self._spare_line):
                if self.last_metrics().get("step", 0) < line["step"] <= step:
                    write_lines(self.metrics, [line])
        self._spare_line.unlink(missing_ok=True)

    def _set_logs_aside(self, step: int) -> None:
        logs = [log for log in (self.pairs, self.metrics) if log.exists()]
        sizes = {log: _size_up_to(log, step) if step else 0 for log in logs}  # read before either is cut
        cuts = {log: size for log, size in sizes.items() if size < log.stat().st_size}
        samples = [path for at, path in sample_logs(self.path) if at > step or not step]
        if not (cuts or samples):
            return
        folder = self.new_set_aside()
        for path in filter(Path.exists, (self.config, self.history)):
            shutil.copyfile(path, folder / path.name)
        for log, size in cuts.items():
            with log.open("rb") as source, (folder / log.name).open("wb") as copy:
                source.seek(size)
                shutil.copyfileobj(source, copy)
            sync(folder / log.name, folder)
            os.truncate(log, size)
        for path in samples:
            shutil.move(path, folder / "_".join(path.relative_to(self.path).parts))

    def new_set_aside(self) -> Path:
        """Creates a folder for files that are no longer part of the run, but must not be lost."""
        return new_folder(self.set_aside, str)

    def set_best_aside(self) -> Path:
        """Moves `best/` aside and returns its new path. If it is a symlink, it stays on its own disk."""
        best = self.best.resolve()
        parent = best.with_name(f"{best.name}_set_aside") if self.best.is_symlink() else self.set_aside
        return Path(shutil.move(best, new_folder(parent, str) / "best"))

    def write_logs(self, *writes: Callable[[], None]) -> None:
        """Runs the writes in order, after any that failed before, so a later call can complete the logs."""
        self._unwritten += writes
        while self._unwritten:
            try:
                self._unwritten[0]()
            except OSError as error:
                raise RunError(f"The logs in {self.path} could not be written: {error}") from error
            self._unwritten.popleft()

    def last_metrics(self) -> Line:
        return _last_line(self.metrics)[1]

    def add_to_last_metrics(self, values: Line) -> None:
        """Rewrites the last line with these values added. A backup lets `rewind` restore it after a kill."""
        start, line = _last_line(self.metrics)
        line |= values
        self.write_logs(
            lambda: write_lines(self._spare_line, [line], mode="w"),
            lambda: os.truncate(self.metrics, start),
            lambda: write_lines(self.metrics, [line]),
            self._spare_line.unlink,
        )


def new_folder(parent: Path, name: Callable[[int], str]) -> Path:
    """Creates the first free folder of `name(1)`, `name(2)`, ... Two commands never get the same one."""
    parent.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(1)
    while True:
        with suppress(FileExistsError):
            (path := parent / name(next(numbers))).mkdir()
            return path


def is_evaluated(line: Line) -> bool:
    return any(key.startswith("eval/") for key in line)


def as_stored(line: Line) -> str:
    return json.dumps(redact_all(_finite(line)), ensure_ascii=False, default=_as_text)


def write_lines(path: Path, lines: Iterable[Line], mode: str = "a") -> None:
    """Appends all the lines or none. In mode "w", it replaces the file atomically."""
    text = "".join(as_stored(line) + "\n" for line in lines)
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
    """Yields a log's complete lines. A live or killed run may have none yet, or a partial last line."""
    if path.exists():
        with path.open("rb") as file:
            for number, text in itertools.islice(enumerate(file, start=1), 0, None, every):
                if text.endswith(b"\n"):
                    yield _parse(text, path, f"line {number}")


def with_columns(line: Line, columns: Mapping[str, Any], reserved: Sequence[str]) -> Line:
    """Adds a row's columns, with `row_` before a name that is taken."""
    for name, value in columns.items():
        key = name
        while key in line or key in reserved or (key != name and key in columns):
            key = f"row_{key}"
        line[key] = value
    return line


def is_episode(line: Line, metric_names: Container[str]) -> bool:
    """Returns whether a sample's line has an episode's `messages`, and not a row's column of that name."""
    part = line.get(PART_COLUMN)
    key = f"{part}/turns" if f"{part}/num_prompts" in metric_names else "turns"
    return key in metric_names and "messages" in line


def _last_line(path: Path) -> tuple[int, Line]:
    """Returns the last complete line's offset and content. It reads only the end of the file."""
    start, text = path.stat().st_size if path.exists() else 0, b""
    while start and text.count(b"\n") < 2:
        with path.open("rb") as file:
            file.seek(start := max(0, start - len(text) - 2**14))
            text = file.read()
    if (end := text.rfind(b"\n")) < 0:
        return 0, {}
    begin = text.rfind(b"\n", 0, end) + 1
    return start + begin, _parse(text[begin:end], path, "the last line")


def _size_up_to(log: Path, step: int) -> int:
    """Returns the size in bytes of the lines up to this step. A crash may have left garbage after them."""
    size = latest = 0
    with log.open("rb") as file:
        for number, text in enumerate(file, start=1):
            if not text.endswith(b"\n"):
                break
            try:
                latest = _parse(text, log, f"line {number}")["step"]
            except InputError:
                if latest < step:
                    raise
                break
            if latest > step:
                break
            size += len(text)
    return size


def _parse(text: bytes, path: Path, place: str) -> Line:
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
    """Replaces NaN and infinity with None, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
