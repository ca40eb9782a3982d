"""Resolves `dataset.source` to rows: a file, a pattern, a folder, bundled prompts or a hub data set."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from torchtune_judges.data.bundled import BUNDLED
from torchtune_judges.data.folders import folder_files, matching_files, old_folder_files
from torchtune_judges.data.readers import READERS, read_file
from torchtune_judges.data.streams import Rows, kind_of
from torchtune_judges.errors import InputError, suggest

log = logging.getLogger(__name__)

# As in `load_dataset("csv", data_files=...)`.
FORMAT_NAMES = {"json": ".json", "csv": ".csv", "parquet": ".parquet", "arrow": ".arrow", "text": ".txt"}
MAX_LISTED_FILES = 20


def read_rows(
    source: str, wanted: Collection[str], split: str, hub_options: Mapping[str, Any], old_rules: bool = False
) -> Iterator[tuple[str, Any]]:
    """Each row with its origin, such as "prompts.csv, row 3"."""
    wanted = {*wanted, *(name.partition(".")[0] for name in wanted)}
    for name, rows in _parts(source, wanted, split, hub_options, old_rules):
        for number, row in rows:
            yield f"{name}, row {number}", row


def _parts(
    source: str, wanted: Collection[str], split: str, options: Mapping[str, Any], old_rules: bool
) -> list[tuple[str, Rows]]:
    path = Path(source).expanduser()
    if source.startswith("bundled:"):
        if source not in BUNDLED:
            raise InputError(f'source "{source}" is unknown. {suggest(source, BUNDLED, "Bundled prompts")}')
        return [(source, enumerate(BUNDLED[source](), start=1))]
    if (path / "dataset_dict.json").exists():  # written by save_to_disk
        splits = [state.parent.name for state in sorted(path.glob("*/state.json"))]
        if split not in splits:
            raise InputError(f'split: {path} has no split "{split}". Splits: {", ".join(splits)}.')
        path, source = path / split, str(path / split)
    if (path / "state.json").exists():
        import datasets  # it takes a second, and most sources do without it

        return [(source, enumerate(datasets.load_from_disk(path), start=1))]
    if (files := _local_files(source, split, options, old_rules)) is not None:
        if files != [path]:
            more = f" and {len(files) - MAX_LISTED_FILES} more" if len(files) > MAX_LISTED_FILES else ""
            log.info(f"Reading {', '.join(map(str, files[:MAX_LISTED_FILES]))}{more}")
        kind = None if path.exists() else FORMAT_NAMES.get(source)
        return [(str(file), read_file(file, wanted, old_rules, kind)) for file in files]
    if kind_of(path) in READERS or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
        raise InputError(f'source "{source}" does not exist. The working folder is {Path.cwd()}.')
    import datasets

    try:
        return [(source, enumerate(datasets.load_dataset(source, split=split, **options), start=1))]
    except OSError as error:
        raise InputError(f'source "{source}" is no file, and the hub did not serve it: {error}') from None


def _local_files(source: str, split: str, options: Mapping[str, Any], old_rules: bool) -> list[Path] | None:
    path = Path(source).expanduser()
    name, data_dir, data_files = (options.get(key) for key in ("name", "data_dir", "data_files"))
    if path.is_dir():
        return (
            old_folder_files(path, split)
            if old_rules
            else folder_files(path, split, name, data_dir, data_files)
        )
    if path.exists():
        return [path]
    if re.search(r"[*?[]", source):
        return matching_files(Path(), source)
    if source in FORMAT_NAMES and (data_files or data_dir) and "://" not in str(data_files) and not old_rules:
        return folder_files(Path(), split, None, data_dir, data_files)
    return None
