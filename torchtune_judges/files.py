"""Files and folders that appear and vanish in one step, so that a kill never leaves half of one.

A published folder lists its own files. Only those are ever deleted, so what a user puts beside them stays.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from safetensors import SafetensorError

from torchtune_judges.errors import RunError

LISTING = ".written.json"


def draft_of(path: Path) -> Path:
    """Where to write what `publish` will move to `path`."""
    return path.with_name(f".{path.name}.partial")


def files_in(folder: Path, patterns: Iterable[str] = ("*",)) -> set[str]:
    """Those at any depth whose path from the folder matches a pattern. A link counts as a file."""
    files = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    names = (path.relative_to(folder).as_posix() for path in files)
    return {name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)}


def list_as_written(folder: Path, names: Iterable[str]) -> None:
    replace_text(folder / LISTING, json.dumps(sorted(names)))


def written_files(folder: Path) -> set[str]:
    """None, if the folder has no readable listing."""
    try:
        return {*json.loads((folder / LISTING).read_bytes()), LISTING} & files_in(folder)
    except (OSError, ValueError, TypeError):
        return set()


def publish(path: Path) -> None:
    """Puts the draft in place of what was published there before."""
    draft = draft_of(path)
    names = files_in(draft)
    list_as_written(draft, names)
    sync(*draft.rglob("*"), draft)
    if not path.is_symlink() and (in_the_way := (files_in(path) - written_files(path)) & names):
        raise FileExistsError(f"{path / min(in_the_way)} is in the way, and no run wrote it")
    discard(path)
    if path.exists():  # it holds a user's files, which are never moved. Its own record comes last.
        for name in [LISTING, *sorted(names, key=lambda name: name in ("checkpoint.json", "best.json"))]:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(draft / name, path / name)
        shutil.rmtree(draft)
    else:
        draft.rename(path)
    sync(path.parent)


@contextmanager
def publishing(path: Path, notes: Mapping[str, str] | None = None) -> Iterator[Path]:
    """Yields a draft to fill, which then takes the folder's place. `notes` are text files to add, by name."""
    draft = draft_of(path)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        yield draft
        for name, text in (notes or {}).items():
            (draft / name).write_text(text, encoding="utf-8")
        publish(path)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise RunError(f"{path} could not be written: {error}") from error


def discard(path: Path) -> None:
    """Deletes what was published there."""
    written = written_files(path)
    if path.is_symlink():  # what it leads to belongs elsewhere
        path.unlink()
    elif path.is_dir() and written == files_in(path):
        doomed = path.with_name(f".{path.name}.old.partial")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))
    else:
        for name in sorted(written, key=lambda name: name == LISTING):
            (path / name).unlink()


def remove_drafts(folder: Path, names: Iterable[str] = ("final", "adapter", "best", "step_[0-9]*")) -> None:
    """Of the folders with these names."""
    for name in names:
        for path in [*folder.glob(f".{name}.partial"), *folder.glob(f".{name}.old.partial")]:
            shutil.rmtree(path, ignore_errors=True)


def replace_text(path: Path, text: str) -> None:
    draft_of(path).write_text(text, encoding="utf-8", errors="backslashreplace")
    draft_of(path).replace(path)


def sync(*paths: Path) -> None:
    """Waits until these files and folders are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
