"""Checksums of a folder's files. The processes share the reading, so each must call each function."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from torchtune_judges.files import crc32
from torchtune_judges.processes import World


def checksums(folder: Path, names: Iterable[str], world: World) -> dict[str, str | None]:
    """Each file's CRC-32, or None for one that cannot be read."""
    own = sorted(names)[world.rank :: world.size]
    return dict(sorted(world.gather_lists([(name, crc32(folder / name)) for name in own])))


def altered_files(folder: Path, stored: Mapping[str, str | None], world: World) -> list[str]:
    return [name for name, value in checksums(folder, stored, world).items() if value != stored[name]]
