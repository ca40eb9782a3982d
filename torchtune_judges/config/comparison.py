"""Compares configs by the settings that affect a run's results, and ignores the operational ones."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torchtune_judges.config.parts import part_settings
from torchtune_judges.config.schema import MachineKeys, ModelKeys, OutputKeys, StepKeys
from torchtune_judges.config.secrets import public_config, without_credentials
from torchtune_judges.redaction import MASK

# Keys that do not change what a judge does: its address, API key, batching, time-outs and the like.
OPERATIONAL_KEYS = re.compile(
    "url|api_key|seconds|timeout|concurren|device|batch_size|retries|workers|threads|consecutive_failures"
    "|cache|cuda_graphs|max_open|^(server|price|max_cost|requests_per_minute)$"
)


def _names(*groups: Any) -> set[str]:
    return {name for group in groups for name in group.model_fields}


# The model and the data are compared by their content, and a run's length by the steps that are left.
NOT_COMPARED = _names(OutputKeys, ModelKeys, MachineKeys) - _names(StepKeys)
NOT_COMPARED |= {"dataset", "epochs", "max_steps", "max_steps_per_epoch", "judge_while_sampling"}
NOT_COMPARED |= {"eval.num_prompts", "eval.every_n_steps", "eval.patience", "eval.split_seed"}


def comparable(block: Any, name: str = "") -> Any:
    """Returns a block's resolved values, without its operational keys and its credentials."""
    return _without_operational_keys(without_credentials(block), name)


def comparable_parts(dataset: Any) -> dict[str, Any]:
    """Returns the settings that parts of a mixture have of their own, as `comparable` does."""
    return {part: comparable(own) for part, own in part_settings(dataset).items() if own}


def hidden_digests(cfg: Any) -> dict[str, str]:
    """Returns, by dotted key, a digest of each compared value that the stored config hides."""
    shown = dict(flattened(public_config(cfg)))
    return {
        key: hashlib.sha256(repr(value).encode()).hexdigest()[:8]
        for key, value in flattened(comparable(cfg))
        if value != shown[key] and not any(f"{key}.".startswith(f"{other}.") for other in NOT_COMPARED)
    }


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    """Yields a description of each setting that differs between two stored configs."""
    yield from _changes(_without_operational_keys(old), _without_operational_keys(new), "", False)
    yield from _changes(
        comparable_parts(old.get("dataset")), comparable_parts(new.get("dataset")), "dataset.parts.", True
    )


def _changes(
    old: Mapping[str, Any], new: Mapping[str, Any], prefix: str, in_component: bool
) -> Iterator[str]:
    """Outside a component, ignores keys that only one config has: they are another version's or fork's."""
    in_component |= "_component_" in old
    for name in [name for name in {**old, **new} if in_component or (name in old and name in new)]:
        key, before, now = f"{prefix}{name}", old.get(name), new.get(name)
        if key in NOT_COMPARED:
            continue
        if isinstance(before, dict) and isinstance(now, dict):
            yield from _changes(before, now, f"{key}.", in_component or key == "eval.suites")
        elif before != now and not (before and now and MASK in f"{before}{now}"):
            yield f"{key} (was {before!r}, is {now!r})"


def _without_operational_keys(value: Any, name: str = "") -> Any:
    """Drops `OPERATIONAL_KEYS`, but not at the top level or where keys are names of rewards or judges."""
    if not isinstance(value, Mapping):
        return value
    has_settings = "_component_" in value or name in ("sampling", "environment")
    kept = (key for key in value if not (has_settings and OPERATIONAL_KEYS.search(str(key))))
    return {str(key): _without_operational_keys(value[key], key) for key in kept}


def flattened(block: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each leaf value with its dotted key."""
    for name, value in block.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
