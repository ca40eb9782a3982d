"""Resolves `dataset.source` to rows: a file, a pattern, a folder, bundled prompts or a hub data set.

In a folder it never skips a file silently. `datasets` knows the same split names, but it takes Test.csv for
training data, and drops files without a message.
"""

import glob
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import huggingface_hub
from yaml import YAMLError

from torchtune_judges.data.arrow import dataset_rows
from torchtune_judges.data.bundled import BUNDLED
from torchtune_judges.data.readers import OLD_READERS, READERS, Rows, kind_of, read_file
from torchtune_judges.data.reading_rules import CURRENT_RULES, ReadingRules
from torchtune_judges.errors import InputError, suggest

log = logging.getLogger(__name__)

# As in `load_dataset("csv", data_files=...)`.
FORMAT_NAMES = {"json": ".json", "csv": ".csv", "parquet": ".parquet", "arrow": ".arrow", "text": ".txt"}
MAX_LISTED_FILES = 20

SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
SPLIT_OF_WORD |= {word + end: split for word, split in SPLIT_OF_WORD.items() for end in ("set", "data")}
# What `datasets` writes beside the data, notes, and a spreadsheet's lock files.
NO_DATA = re.compile(
    r"(config|dataset_infos?|dataset_dict)\.json$|(readme|licen[cs]e|notice|requirements)\.txt$|~\$",
    re.IGNORECASE,
)
WAY_OUT = "Name the files in data_files, as a list or a pattern."


def read_rows(
    source: str,
    wanted: Collection[str],
    split: str,
    hub_options: Mapping[str, Any],
    rules: ReadingRules = CURRENT_RULES,
) -> Iterator[tuple[str, Any]]:
    """Yields each row with its origin, such as "prompts.csv, row 3"."""
    wanted = {*wanted, *(name.partition(".")[0] for name in wanted)}
    for name, rows in _parts(source, wanted, split, hub_options, rules):
        for number, row in rows:
            yield f"{name}, row {number}", row


def _parts(
    source: str, wanted: Collection[str], split: str, options: Mapping[str, Any], rules: ReadingRules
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
        import datasets  # slow to import, and most sources do not need it

        return [(source, enumerate(dataset_rows(datasets.load_from_disk(path)), start=1))]
    if (files := _local_files(source, split, options, rules)) is not None:
        if files != [path]:
            more = f" and {len(files) - MAX_LISTED_FILES} more" if len(files) > MAX_LISTED_FILES else ""
            log.info(f"Reading {', '.join(map(str, files[:MAX_LISTED_FILES]))}{more}")
        kind = None if path.exists() else FORMAT_NAMES.get(source)
        return [(str(file), read_file(file, wanted, rules, kind)) for file in files]
    if kind_of(path) in READERS or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
        raise InputError(f'source "{source}" does not exist. The working folder is {Path.cwd()}.')
    import datasets

    try:
        return [
            (source, enumerate(dataset_rows(datasets.load_dataset(source, split=split, **options)), start=1))
        ]
    except OSError as error:
        raise InputError(f'source "{source}" is no file, and the hub did not serve it: {error}') from None


def _local_files(
    source: str, split: str, options: Mapping[str, Any], rules: ReadingRules
) -> list[Path] | None:
    path = Path(source).expanduser()
    name, data_dir, data_files = (options.get(key) for key in ("name", "data_dir", "data_files"))
    if path.is_dir():
        if rules.follows_hub_layout:
            return folder_files(path, split, name, data_dir, data_files)
        return old_folder_files(path, split)
    if path.exists():
        return [path]
    if re.search(r"[*?[]", source):
        return matching_files(Path(), source)
    names_local_files = (data_files or data_dir) and "://" not in str(data_files)
    if source in FORMAT_NAMES and names_local_files and rules.follows_hub_layout:
        return folder_files(Path(), split, None, data_dir, data_files)
    return None


def folder_files(
    folder: Path, split: str, name: str | None = None, data_dir: str | None = None, data_files: Any = None
) -> list[Path]:
    """Returns a split's files in a folder. The arguments are those of `datasets.load_dataset`."""
    if data_files is None and data_dir is None and (config := _configuration(folder, name)):
        data_files, data_dir = config.get("data_files"), config.get("data_dir")
    elif name not in (None, "default") and data_files is None:
        if not (folder / str(name)).is_dir():
            raise InputError(f'name: {folder} has no configuration or subfolder "{name}".')
        folder /= str(name)
    folder /= data_dir or ""
    if data_files is None:
        return _of_split(_data_files(folder, "**/*"), folder, split)
    from datasets.data_files import sanitize_patterns  # slow to import

    patterns = sanitize_patterns(data_files)
    if split not in patterns:
        raise InputError(
            f'split: the files of {folder} have no split "{split}". Splits: {", ".join(patterns)}.'
        )
    return [file for pattern in patterns[split] for file in matching_files(folder, pattern)]


def matching_files(folder: Path, pattern: str) -> list[Path]:
    """Returns the file with this name, or else the data files that match it as a pattern."""
    named = folder / Path(pattern).expanduser()
    if files := [named] if named.is_file() else _data_files(folder, str(Path(pattern).expanduser())):
        return files
    raise InputError(f"no data file matches {named}. The working folder is {Path.cwd()}.")


def old_folder_files(folder: Path, split: str) -> list[Path]:
    """Returns a split's files in a folder, under `dataset.reading_rules=1`."""
    words = {
        file: set(re.split(r"[\W_]+", str(file.relative_to(folder)).lower()))
        for file in sorted(folder.rglob("*"))
        if file.suffix.lower() in OLD_READERS
        and not any(p.startswith(".") for p in file.relative_to(folder).parts)
    }
    splits = {"train", "test", "validation", "valid", "val", "dev", "eval"}
    has_splits = any(splits & found for found in words.values())
    return [file for file, found in words.items() if split in found or not has_splits]


def _configuration(folder: Path, name: str | None) -> Mapping[str, Any] | None:
    """Reads a configuration from the data set card, in a folder that was downloaded from the hub."""
    try:
        card = (
            huggingface_hub.metadata_load(folder / "README.md") if (folder / "README.md").is_file() else None
        )
    except (ValueError, YAMLError) as error:
        raise InputError(f"{folder / 'README.md'} has a header that cannot be read: {error}") from None
    configs = {config.get("config_name", "default"): config for config in (card or {}).get("configs") or []}
    if not configs or name in configs:
        return configs.get(name)
    defaults = [c for key, c in configs.items() if c.get("default") or key == "default" or len(configs) == 1]
    if name is not None or not defaults:
        raise InputError(f"name: set it to one of the configurations of {folder}: {', '.join(configs)}.")
    return defaults[0]


def _data_files(folder: Path, pattern: str) -> list[Path]:
    paths = sorted(folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True))
    return [
        path for path in paths if kind_of(path) in READERS and path.is_file() and not NO_DATA.match(path.name)
    ]


def _of_split(files: Sequence[Path], folder: Path, split: str) -> list[Path]:
    if not files:
        raise InputError(f"{folder} holds no {', '.join(READERS)} file.")
    words = {file: _words(str(file.relative_to(folder))) for file in files}
    splits = {
        file: {SPLIT_OF_WORD[w] for w in found.split() if w in SPLIT_OF_WORD} for file, found in words.items()
    }
    own_split = SPLIT_OF_WORD.get(split.lower())
    # Next to test.csv, eval.csv is a separate split. Training takes all that could be meant, or raises.
    named = [file for file in files if _words(split) in words[file]]
    alike = [file for file in files if own_split in splits[file]]
    chosen = alike if own_split == "train" or not named else named
    if not chosen and not any(splits.values()):
        chosen = list(files)
    elif not chosen:
        raise InputError(
            f'{folder} has no file of the split "{split}" among {_listed(files, folder)}. {WAY_OUT}'
        )
    elif own_split is not None:
        kinds = set(map(_family, chosen))
        unclear = [file for file in files if not splits[file] and _family(file) in kinds]
        if unclear := unclear + [file for file in chosen if len(splits[file]) > 1]:
            raise InputError(
                f'{folder}: is {_listed(unclear, folder)} of the split "{split}" or not? {WAY_OUT}'
            )
        # As in main/train.jsonl beside socratic/train.jsonl.
        parents = {_without_splits(file.parent.relative_to(folder)) for file in chosen}
        if len(parents) > 1:
            listing = ", ".join(sorted(parents))
            raise InputError(f"name: set it to one of the subfolders of {folder}: {listing}. {WAY_OUT}")
    if len(kinds := set(map(_family, chosen))) > 1:
        raise InputError(f"{folder} mixes {' and '.join(sorted(kinds))} files. {WAY_OUT}")
    return chosen


def _family(file: Path) -> str:
    return kind_of(file).replace(".ndjson", ".jsonl")


def _without_splits(folder: Path) -> str:
    """Returns the path up to the first part that names a split. Everything below that is in the split."""
    names_no_split = (not SPLIT_OF_WORD.keys() & set(_words(part).split()) for part in folder.parts)
    return str(Path(*folder.parts[: sum(takewhile(bool, names_no_split))]))


def _words(text: str) -> str:
    """Returns the words between spaces, so " train " is in "myTrain1.csv" but not in "constraints.csv"."""
    return " " + " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", text)).lower() + " "


def _listed(files: Sequence[Path], folder: Path) -> str:
    names = [str(file.relative_to(folder)) for file in files]
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
