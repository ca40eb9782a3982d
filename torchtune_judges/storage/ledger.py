"""The ledger of a run's paid requests. Each rank appends to its own file, so that no lock is needed."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from torchtune_judges.errors import RunError
from torchtune_judges.storage.run_folder import RunFolder

FIELDS = ("step", "requests", "input_tokens", "output_tokens", "cost_in_trillionths")


class Ledger:
    """A resume does not rewind it, since what a lost step paid is spent all the same."""

    def __init__(self, folder: RunFolder, rank: int) -> None:
        self.folder = folder
        self.path = folder.usage / f"rank_{rank}.jsonl"

    def _files(self) -> list[Path]:
        return sorted(self.folder.usage.glob("rank_*.jsonl"))

    def append(self, values: Sequence[int]) -> None:
        try:
            self.path.parent.mkdir(exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                # The line break comes first, so that a line that a crash cut short spoils no other.
                file.write("\n" + json.dumps(dict(zip(FIELDS, values, strict=True))))
        except OSError as error:
            raise RunError(f"{self.path} could not be written: {error}") from None

    def entries(self) -> Iterator[list[int]]:
        """Yields the `FIELDS` of all ranks' requests."""
        for path in self._files():
            with path.open("rb") as file:
                for line in file:
                    with suppress(ValueError, LookupError, TypeError):
                        entry = json.loads(line)
                        yield [int(entry[name]) for name in FIELDS]

    def set_aside(self) -> None:
        if files := self._files():
            target = self.folder.new_set_aside()
            for path in files:
                shutil.move(path, target / f"usage_{path.name}")
