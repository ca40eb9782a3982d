"""The config keys in which runs differ."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import yaml

from torchtune_judges.config_history import Stage, changed_unseen


def config_differences(configs: Sequence[str]) -> dict[str, list[Any]]:
    """From YAML texts to each run's value for each such key. Paths in a run's own folder do not count."""
    blocks = [yaml.safe_load(text) or {} for text in configs]
    flat = [dict(_flattened(block, str(block.get("output_dir")))) for block in blocks]
    table = {key: [values.get(key) for values in flat] for own in flat for key in own}
    return {key: values for key, values in table.items() if any(value != values[0] for value in values)}


def config_changes(stages: Sequence[Stage]) -> list[tuple[str, dict[str, list[Any]]]]:
    """For each time that a run went on under another config: from when, and each key's old and new value."""
    changes = []
    for old, new in pairwise(stages):
        unseen = {key: ["a hidden value", "another"] for key in changed_unseen(old, new)}
        keys = unseen | config_differences([old.config, new.config])
        if keys := {key: keys[key] for key in keys if key not in ("overwrite", "resume_from_checkpoint")}:
            changes.append((f"{'the evaluation of ' if new.is_evaluation else ''}step {new.step}", keys))
    return changes


def _flattened(block: Mapping[str, Any], folder: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in block.items():
        if isinstance(value, dict):
            yield from _flattened(value, folder, f"{prefix}{key}.")
        elif isinstance(value, str) and f"{value}/".startswith(f"{folder}/"):
            yield f"{prefix}{key}", "${output_dir}" + value.removeprefix(folder)
        else:
            yield f"{prefix}{key}", value
