"""Tells the settings that decide what a run computes from those that only say how it gets there."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torchtune_judges.config.schema import MachineKeys, ModelKeys, OutputKeys, StepKeys

# A judge is the same at another address, with another key, in other batches or with more patience.
PLUMBING = re.compile(
    "url|api_key|seconds|timeout|concurren|device|batch_size|retries|workers|threads|consecutive_failures"
    "|cache|cuda_graphs|max_open|^server$"
)


def _names(*groups: Any) -> set[str]:
    return {field.name for group in groups for field in dataclasses.fields(group)}


# The model and the data are compared by their content, and a run's length by the steps that are left.
NOT_COMPARED = _names(OutputKeys, ModelKeys, MachineKeys) - _names(StepKeys)
NOT_COMPARED |= {"dataset", "epochs", "max_steps", "max_steps_per_epoch", "judge_while_sampling"}
NOT_COMPARED |= {"eval.num_prompts", "eval.every_n_steps"}


def without_plumbing(value: Any, plumbing: re.Pattern[str] = PLUMBING) -> Any:
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if not plumbing.search(str(key)))
    return {str(key): without_plumbing(value[key], plumbing) for key in kept}


def changed_settings(
    old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "", in_component: bool = False
) -> Iterator[str]:
    """Describes each. Outside a component, a key that only one config has is of another version or fork."""
    in_component |= "_component_" in old
    for name in [name for name in {**old, **new} if in_component or (name in old and name in new)]:
        key, before, now = f"{prefix}{name}", old.get(name), new.get(name)
        if key in NOT_COMPARED or (prefix and PLUMBING.search(str(name))):
            continue
        if isinstance(before, dict) and isinstance(now, dict):
            yield from changed_settings(before, now, f"{key}.", in_component)
        elif before != now:
            yield f"{key} (was {before!r}, is {now!r})"
