"""A file that gains a labelled pair at a time, from a person or a teacher. `pair_dataset` reads it."""

import fcntl
import hashlib
import json
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchtune_judges.data.answer_cells import beside_a_pair, finish_reason
from torchtune_judges.data.conversation import read_messages
from torchtune_judges.data.labelled_pairs import LabelledPair, PairColumns, PairReader
from torchtune_judges.data.sources import read_rows
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.records import Message
from torchtune_judges.storage.atomic import sync
from torchtune_judges.storage.run_folder import as_stored, with_columns

# A row's columns of these names would be taken for ours when the file is read back.
OWN_COLUMNS = ("outcome", "confidence", "finish_reasons", "asked_at_step")


def pair_key(pair: LabelledPair) -> str:
    """Identifies a question, whichever answer comes first, and before or after it is stored."""
    prompt, *answers = (
        json.dumps(json.loads(as_stored({"turns": read_messages(turns)})), sort_keys=True)
        for turns in (pair.prompt, *pair.answers)
    )
    return hashlib.sha256(json.dumps([prompt, sorted(answers)]).encode()).hexdigest()[:24]


def read_labels(path: Path) -> list[LabelledPair]:
    if not path.exists() or not path.stat().st_size:
        return []
    reader, labels = PairReader(PairColumns(), "labels"), []
    for origin, row in read_rows(str(path), (), "train", {}):
        try:
            if not isinstance(row, dict) or not row.keys() >= {"prompt", "chosen", "rejected"}:
                raise InputError("a file of labels has prompt, chosen and rejected. Name another file.")
            labels.append(reader.read(row, origin))
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
    return labels


class LabelFile:
    """Holds the file's lock until `close`. `pairs` are those that it had when it was opened."""

    def __init__(self, path: Path) -> None:
        if path.suffix != ".jsonl" or path.is_dir():
            raise InputError(f"{path}: labels are stored as JSON Lines, so name a file that ends in .jsonl.")
        self.path = path
        self._lock = threading.Lock()
        self._sizes: list[int] = []  # before each label that was added
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+b", buffering=0)
        try:
            self._take_lock()
            self.pairs = read_labels(path)
        except BaseException:
            self._file.close()
            raise
        sync(path.parent)

    def _take_lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{self.path}: another command is adding labels to it right now.") from None
        except OSError:  # some cluster file systems have no locks at all
            return

    @property
    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def add(self, pair: LabelledPair, **details: Any) -> None:
        """Returns once the label is on disk. `details` are among `OWN_COLUMNS`."""
        line = {
            "prompt": _cell(pair.prompt),
            "chosen": _cell(pair.answers[0]),
            "rejected": _cell(pair.answers[1]),
            "outcome": pair.outcome,
            "finish_reasons": list(map(finish_reason, pair.answers)),
            **details,
        }
        columns = beside_a_pair(
            {name: cell for name, cell in pair.columns.items() if name not in OWN_COLUMNS}
        )
        data = (as_stored(with_columns(line, columns, ())) + "\n").encode(errors="backslashreplace")
        with self._lock:
            size = self._size
            # An editor may have saved the last line without its end.
            data = data if not size or os.pread(self._file.fileno(), 1, size - 1) == b"\n" else b"\n" + data
            try:
                while data:
                    data = data[self._file.write(data) :]
                os.fsync(self._file.fileno())
            except OSError as error:
                with suppress(OSError):
                    self._file.truncate(size)
                raise RunError(f"{self.path} could not be written: {error}") from error
            self._sizes.append(size)

    def undo(self) -> None:
        """Removes the label that was added last."""
        with self._lock:
            self._file.truncate(self._sizes.pop())
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._lock:
            self._file.close()


def _cell(turns: list[Message]) -> str | list[Message]:
    """Returns a lone turn as its text, unless that would be read back as something else."""
    turns = [{key: value for key, value in turn.items() if key != "finish_reason"} for turn in turns]
    text = turns[0]["content"]
    could_be_a_chat = text.lstrip().startswith(("[", "{", "Human:"))
    return text if len(turns) == 1 and len(turns[0]) == 2 and not could_be_a_chat else turns
