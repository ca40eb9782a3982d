"""The config keys in which runs differ."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import yaml

from torchtune_judges.config.comparison import flattened
from torchtune_judges.config_history import Stage, changed_unseen


def config_differences(configs: Sequence[str]) -> dict[str, list[Any]]:
    """From YAML texts to each run's value for each such key. Paths in a run's own folder do not count."""
    flat = [dict(_settings(yaml.safe_load(text) or {})) for text in configs]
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


def _settings(block: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    folder = str(block.get("output_dir"))
    for key, value in flattened(block):
        is_inside = isinstance(value, str) and f"{value}/".startswith(f"{folder}/")
        yield key, "${output_dir}" + value.removeprefix(folder) if is_inside else value
