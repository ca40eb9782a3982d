"""Works out the data set blocks that an evaluation reads, from `dataset` and the `eval` keys."""

from collections.abc import Mapping
from typing import Any

from torchtune_judges.config.components import Block
from torchtune_judges.config.schema import DataKeys
from torchtune_judges.errors import InputError

HUB_KEYS = ("split", "name", "revision", "data_dir", "data_files")  # they belong to one source


def suite_block(cfg: DataKeys, name: str) -> Block:
    """Returns a suite's data set. It is another task, so it takes no template or other key from `dataset`."""
    return {"_component_": "torchtune_judges.data.prompt_dataset"} | cfg.eval.suites[name].dataset


def validation_block(cfg: DataKeys) -> Block:
    """Merges `eval.dataset` over `dataset`. For a mixture, it keeps only the parts that it names, if any."""
    base, over = cfg.dataset, cfg.eval.dataset or {}
    if "parts" not in base or over.get("_component_", base["_component_"]) != base["_component_"]:
        return _merge_blocks(base, over)
    shared = {key: value for key, value in base.items() if key != "parts"}
    if "source" in over:
        raise InputError(
            "eval.dataset.source: the data set is a mixture, whose parts each have their own keys and judge. "
            f"Name the part, as in eval.dataset.parts.{next(iter(base['parts']))}.source."
        )
    own = {key: value for key, value in over.items() if key != "parts"}
    named = over.get("parts") or {name: {} for name, part in base["parts"].items() if part is not None}
    if not isinstance(named, Mapping):
        return shared | over  # for `mixture` to refuse
    parts = {
        name: _merge_blocks(base["parts"].get(name) or {}, own | part) if isinstance(part, dict) else part
        for name, part in named.items()
    }
    return shared | {"parts": parts}


def _merge_blocks(base: Block, over: Mapping[str, Any]) -> Block:
    if over.get("_component_", base.get("_component_")) != base.get("_component_"):
        return dict(over)
    has_moved = over.get("source", base.get("source")) != base.get("source")
    return {key: value for key, value in base.items() if not (has_moved and key in HUB_KEYS)} | dict(over)
