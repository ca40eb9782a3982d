"""Atomic writes that replace only what we wrote and the user has not changed.

A published folder has a manifest (`MANIFEST`) of its files and their checksums, so a user's files there stay.
It is written as a draft and swapped in atomically, so a kill leaves either the old or the new one intact.
"""

import ctypes
import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from torchtune_judges.errors import RunError

MANIFEST = ".written.json"
INNER_DRAFT = ".draft.partial"
# A folder counts as a model or a checkpoint once it has one of these.
RECORDS = ("config.json", "adapter_config.json", "checkpoint.json", "best.json")
BLOCK_BYTES = 2**24
AT_FDCWD, RENAME_EXCHANGE = -100, 2  # from Linux's headers


def crc32(path: Path) -> str | None:
    """Returns the file's CRC-32 in hex, or None if it cannot be read."""
    value = 0
    try:
        with path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                value = zlib.crc32(block, value)
    except OSError:
        return None
    return f"{value:08x}"


def files_in(folder: Path, patterns: Iterable[str] = ("*",)) -> set[str]:
    """Returns the relative paths, at any depth, that match a pattern. A symlink counts as a file."""
    files = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    names = (path.relative_to(folder).as_posix() for path in files)
    visible = (name for name in names if not name.startswith(INNER_DRAFT))
    return {name for name in visible if any(fnmatchcase(name, pattern) for pattern in patterns)}


def write_manifest(
    folder: Path,
    names: Iterable[str],
    checksums: Mapping[str, str | None] | None = None,
    link: Sequence[int] = (),
) -> None:
    """Writes the manifest. `checksums` has those already known, and `link` identifies our symlink to it."""
    known = checksums or {}
    files = {name: [known.get(name) or crc32(folder / name), _stamp(folder / name)] for name in sorted(names)}
    replace_text(folder / MANIFEST, json.dumps({"files": files, "link": link}))


def written_files(folder: Path) -> set[str]:
    """Returns the files in the folder's manifest, changed or not. It is empty without a readable one."""
    listing = _read_manifest(folder)
    return {*listing["files"], MANIFEST} & files_in(folder) if listing else set()


def own_files(folder: Path) -> set[str]:
    """Returns the files that we may replace. Behind a symlink, they must have been written through it."""
    listing = _read_manifest(folder)
    if not listing or (folder.is_symlink() and not {*listing["link"]} & {*_link_ids(folder)}):
        return set()

    def is_unchanged(name: str) -> bool:
        if (entry := listing["files"].get(name)) is None:
            return True
        checksum, stamp = entry
        return stamp == _stamp(folder / name) or checksum == crc32(folder / name)  # a copy has a new mtime

    return set(filter(is_unchanged, written_files(folder)))


def draft_of(path: Path) -> Path:
    """Returns where to write what `publish` will move to `path`: on the same disk, even behind a symlink."""
    return path.resolve() / INNER_DRAFT if _is_users_folder(path) else _beside(path, "partial")


def publish(path: Path, checksums: Mapping[str, str | None] | None = None) -> None:
    """Replaces what was published at `path` with its draft."""
    draft, target = draft_of(path), path.resolve()
    names, own = files_in(draft), own_files(path)
    if in_the_way := (files_in(path) & (names | written_files(path))) - own:
        raise FileExistsError(f"{path / min(in_the_way)} is in the way: this run did not write it as it is")
    sync(*draft.rglob("*"))
    write_manifest(draft, names, checksums, _link_ids(path))
    sync(draft / MANIFEST, draft)
    if _is_users_folder(path):  # keep it, for its permissions and any shell that is in it
        for name in [MANIFEST, *sorted(names, key=lambda name: name in RECORDS)]:
            _move(draft / name, target / name)
    elif target.exists():
        shutil.copymode(target, draft)
        if not _exchange(draft, target):
            target.rename(_beside(path, "old.partial"))
            draft.rename(target)
    else:
        draft.rename(target)
    sync(target.parent)
    recover(path)


@contextmanager
def publishing(path: Path, notes: Mapping[str, str] | None = None) -> Iterator[Path]:
    """Yields a draft folder to fill, then publishes it. `notes` are text files to add, by name."""
    try:
        recover(path)
        (draft := draft_of(path)).mkdir(parents=True)
        yield draft
        for name, text in (notes or {}).items():
            (draft / name).write_text(text, encoding="utf-8")
        publish(path)
    except BaseException as error:
        with suppress(OSError):
            recover(path)
        if isinstance(error, OSError | SafetensorError):
            raise RunError(f"{path} could not be written: {error}") from error
        raise


def recover(path: Path) -> None:
    """Finishes an interrupted replacement, and removes any other draft of this folder."""
    target, inner = path.resolve(), path.resolve() / INNER_DRAFT
    draft, old = _beside(path, "partial"), _beside(path, "old.partial")
    if old.exists() and _read_manifest(draft) and not target.exists():
        draft.rename(target)
    if inner.exists() and _read_manifest(target):
        for name in sorted(files_in(inner), key=lambda name: name in RECORDS):
            _move(inner / name, target / name)
    for leftover in (draft, old):
        if own := written_files(leftover):  # a folder that was replaced may still hold a user's files
            for name in files_in(leftover) - own - files_in(target):
                _move(leftover / name, target / name)
    for leftover in filter(Path.exists, (inner, draft, old)):
        shutil.rmtree(leftover)


def discard(path: Path) -> None:
    """Deletes what was published at `path`, unless the user changed it. A symlink and other files stay."""
    own = own_files(path)
    if not own or own != written_files(path):
        return
    if own == files_in(path) and not path.is_symlink():
        recover(path)
        shutil.rmtree(path.rename(_beside(path, "partial")))
    else:
        for name in sorted(own, key=lambda name: (name == MANIFEST, name not in RECORDS)):
            (path / name).unlink()


def replace_text(path: Path, text: str) -> None:
    replace_bytes(path, text.encode(errors="backslashreplace"))


def replace_bytes(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Replaces a file atomically. For a symlink, it replaces the target."""
    draft = _beside(path, "partial")
    try:
        with draft.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        draft.replace(path.resolve())
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def sync(*paths: Path) -> None:
    """Waits until these files and folders are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _read_manifest(folder: Path) -> dict[str, Any]:
    """Reads the folder's manifest. Up to format 3, that is only a list of names."""
    try:
        stored = json.loads((folder / MANIFEST).read_bytes())
        if isinstance(stored, list):
            return {"files": dict.fromkeys(stored), "link": []}
        return {"files": dict(stored["files"]), "link": list(stored["link"])}
    except (OSError, ValueError, TypeError, KeyError):
        return {}


def _is_users_folder(path: Path) -> bool:
    return path.is_dir() and not _read_manifest(path)


def _stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _link_ids(path: Path) -> list[int]:
    """Identifies a symlink by its path and, in case its folder is renamed, its inode. A copy has neither."""
    return (
        [zlib.crc32(bytes(path.parent.resolve() / path.name)), path.lstat().st_ino]
        if path.is_symlink()
        else []
    )


def _beside(path: Path, suffix: str) -> Path:
    target = path.resolve()
    return target.with_name(f".{target.name}.{suffix}")


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.rename(destination)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders atomically, if the file system can. NFS cannot, and so needs `recover`."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and not rename(AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), RENAME_EXCHANGE)
