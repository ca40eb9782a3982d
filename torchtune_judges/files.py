"""Folders that appear and vanish in one step, so that a kill never leaves half of one under its name."""

import os
import shutil
from pathlib import Path


def draft_of(path: Path) -> Path:
    """Where to write what `publish` will move to `path`."""
    return path.with_name(f".{path.name}.partial")


def publish(path: Path) -> None:
    draft = draft_of(path)
    sync(*draft.rglob("*"), draft)
    discard(path)
    draft.rename(path)
    sync(path.parent)


def discard(path: Path) -> None:
    if path.exists():
        doomed = path.with_name(f".{path.name}.old.partial")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))


def remove_drafts(folder: Path) -> None:
    for path in folder.glob(".*.partial"):
        shutil.rmtree(path)


def sync(*paths: Path) -> None:
    """Waits until these files and folders are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
