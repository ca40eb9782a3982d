"""The files of a run."""

import json
import math
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torchtune_judges.errors import InputError

Line = dict[str, Any]


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.pairs = self.path / "pairs" / "pairs.jsonl"
        self.eval = self.path / "eval"
        self.final = self.path / "final"

    def samples(self, step: int) -> Path:
        """The held-out samples after a step. Step 0 is the starting model."""
        return self.eval / f"step_{step:06d}.jsonl"

    def _results(self) -> list[Path]:
        return [path for path in (self.metrics, self.pairs.parent, self.final) if path.exists()]

    def check_unused(self) -> None:
        if found := self._results():
            raise InputError(
                f"output_dir: {self.path} holds another run's {found[0].name}. "
                "Choose another folder, or set overwrite=true to delete that run."
            )

    def clear(self) -> None:
        """Deletes what an earlier run wrote, and nothing else."""
        for path in self._results():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for path in self.eval.glob("step_*.jsonl"):
            path.unlink()


def write_lines(path: Path, lines: Iterable[Line], mode: str = "a") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    text = "".join(json.dumps(_finite(line), ensure_ascii=False, default=str) + "\n" for line in lines)
    with path.open(mode, encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)


def read_lines(path: Path) -> Iterator[Line]:
    """The whole lines of a log. A live or killed run may have written only part of its last one."""
    with path.open("rb") as file:
        yield from (json.loads(line) for line in file if line.endswith(b"\n"))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
