"""Decides which files in `output_dir` belong to a run. Nothing else there is ever deleted or replaced.

A folder holds a run if it has a run's `identity.json` or checkpoints. The logs there are then the run's. In a
model's folder or a checkpoint, a run owns the files that the manifest names, until the user changes them.
"""

import json
import os
import re
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torchtune_judges.errors import InputError, RunError
from torchtune_judges.storage.atomic import (
    MANIFEST,
    files_in,
    own_files,
    replace_bytes,
    write_manifest,
    written_files,
)
from torchtune_judges.storage.fingerprint_keys import Key

# The files of a Hugging Face model folder that loading needs, apart from the weights.
CONFIG_FILES = [
    *["config.json", "generation_config.json", "special_tokens_map.json", "added_tokens.json"],
    *["tokenizer*.json", "tokenizer.model*", "vocab.json", "vocab.txt", "merges.txt", "tekken.json"],
    *["chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja", "*.tiktoken"],
    *["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"],
    *["configuration_*.py", "modeling_*.py", "tokenization_*.py"],
]
MODEL_FILES = [*CONFIG_FILES, "model.safetensors", "model-*.safetensors", "model.safetensors.index.json"]
ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]
MODEL_FOLDERS = ("final", "adapter", "best", "base")
BEST_RECORD = "best.json"
DTYPE_RECORD = "trained_in.json"
UNTRAINED = "untrained.safetensors"
CHECKPOINT_FILES = [
    UNTRAINED,
    "checkpoint.json",
    ".metadata",
    "__*.distcp",
    "optimizer_*.pt",
    "judge_*.pt",
    "ahead_*.json",
    "ties.json",
    "length_control.json",
    "learned_judge.json",
    "adapter/*",
]
CHECKPOINT_FILES += [f"model/{pattern}" for pattern in CONFIG_FILES]
LOGS = ["metrics.jsonl", "pairs/pairs.jsonl", "report.html", "identity.json", "config.yaml"]
LOGS += ["config_history.json", "row_keys.npy"]
PAGE_SEAL = re.compile(rb"<!-- torchtune-judges ([0-9a-f]{8}) -->\n")


def read_record(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty dict if there is none."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def by_step(folder: Path, suffix: str = "") -> dict[int, Path]:
    """Returns the entries named like `step_000002`, by step, from oldest to newest."""
    matches = ((re.fullmatch(rf"step_(\d{{6,}}){suffix}", path.name), path) for path in folder.glob("step_*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def sample_logs(root: Path) -> list[tuple[int, Path]]:
    """Returns each file of evaluated samples in a run's folder, with its step."""
    folders = [root / "eval", *root.glob("eval/suites/*")]
    return [entry for folder in folders for entry in by_step(folder, ".jsonl").items()]


def list_checkpoints(folder: Path) -> list[Path]:
    """Returns the checkpoints from oldest to newest. One gets its name only once it is complete."""
    return [path for path in by_step(folder).values() if is_checkpoint(path)]


def is_checkpoint(path: Path) -> bool:
    """Returns whether this is a checkpoint. A damaged one counts, so that it is reported and not skipped."""
    has_record = (path / "checkpoint.json").is_file() and any(path.glob("__*.distcp"))
    return has_record or "checkpoint.json" in written_files(path) or ".metadata" in written_files(path)


def stored_fingerprint(root: Path) -> dict[str, Any]:
    """Returns the fingerprint of the run in this folder, or an empty dict if there is no run."""
    checkpoints = reversed(list_checkpoints(root / "checkpoints"))
    fingerprints = [read_record(path / "checkpoint.json").get("identity", {}) for path in checkpoints]
    return next(
        (one for one in [*fingerprints, read_record(root / "identity.json")] if Key.WEIGHTS in one), {}
    )


def check_nothing_in_the_way(root: Path, writes: Collection[str] = (), resumes: bool = False) -> None:
    """Refuses a folder in which a run would replace what it did not write, or what the user has changed.

    `writes` names the model folders that the run will write, besides `final/`.
    """
    holds_run = bool(stored_fingerprint(root) or list_checkpoints(root / "checkpoints"))
    logs = [*(root / name for name in LOGS), *(path for _, path in sample_logs(root))]
    foreign = [path for path in logs if path.exists() and not (holds_run and _may_belong_to_run(path))]
    foreign += [
        root / name for name in ("checkpoints", "eval", "pairs", "set_aside") if (root / name).is_file()
    ]
    # A model from another run would be mistaken for this run's, even if this run writes none of that name.
    models = [name for name in MODEL_FOLDERS if name in ("final", *writes) or written_files(root / name)]
    patterns = [*MODEL_FILES, *ADAPTER_FILES, BEST_RECORD, DTYPE_RECORD, "adapter/*"]
    folders = {root / name: patterns for name in models}
    kept = list_checkpoints(root / "checkpoints") if resumes else []
    folders |= {path: CHECKPOINT_FILES for path in by_step(root / "checkpoints").values() if path not in kept}
    foreign += [folder for folder in folders if folder.is_file()]
    unlisted = _unlisted_folders(root)
    for folder, names in folders.items():
        if os.path.ismount(folder.resolve()):
            raise InputError(
                f"output_dir: {folder} is a mount point. Link it to a folder on that disk instead."
            )
        if folder not in unlisted or folder.is_symlink():
            own = own_files(folder) if holds_run else set()
            others = (files_in(folder, names) | written_files(folder)) - own
            foreign += [folder / name for name in sorted(others, key=lambda name: (name == MANIFEST, name))]
    if foreign and (link := foreign[0].parent).is_symlink() and not own_files(link):
        raise InputError(
            f"output_dir: a run would replace {foreign[0]}, but {link} is a link to files that this run did "
            "not write through it. Link it to an empty folder, or remove the link."
        )
    if foreign:
        raise InputError(
            f"output_dir: a run would replace {foreign[0]}, which no run in that folder wrote as it is now. "
            "Move it, or choose another output_dir."
        )


def write_page(path: Path, html: str) -> None:
    """Writes a report, and appends a checksum by which `is_own_page` recognizes it."""
    if path.exists() and not is_own_page(path):
        raise InputError(f"{path} is not a report as a run wrote it, so it is not replaced. Move it.")
    body = html.encode(errors="replace") + b"\n"
    try:
        replace_bytes(path, body + b"<!-- torchtune-judges %08x -->\n" % zlib.crc32(body))
    except OSError as error:
        raise RunError(f"{path} could not be written: {error.strerror}") from error


def is_own_page(path: Path) -> bool:
    page = path.read_bytes() if path.is_file() else b"?"
    if seal := PAGE_SEAL.search(page):
        return seal.end() == len(page) and int(seal[1], 16) == zlib.crc32(page[: seal.start()])
    return not page or b": online DPO report</title>" in page  # before format 4, a page had no checksum


def adopt_unlisted(root: Path) -> None:
    """Adds a manifest to each folder that a run wrote in format 1."""
    for folder, patterns in _unlisted_folders(root).items():
        if not folder.is_symlink():
            write_manifest(folder, files_in(folder, patterns))


def _unlisted_folders(root: Path) -> dict[Path, list[str]]:
    folders = dict.fromkeys(list_checkpoints(root / "checkpoints"), CHECKPOINT_FILES)
    fingerprint = read_record(root / "identity.json")
    if Key.WEIGHTS in fingerprint and Key.READING_RULES not in fingerprint:
        folders[root / "final"] = MODEL_FILES
    return {
        path: names for path, names in folders.items() if path.is_dir() and not (path / MANIFEST).exists()
    }


def _may_belong_to_run(path: Path) -> bool:
    """Returns whether a run may have written this log. Unlike a user's, a run's config.yaml has every key."""
    if path.name == "report.html":
        return is_own_page(path)
    if path.name != "config.yaml":
        return True
    text = path.read_bytes()
    return not text or (b"\nstop_timeout_seconds:" in text and b"\nlog_every_n_steps:" in text)
