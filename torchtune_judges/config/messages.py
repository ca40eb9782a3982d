"""Turns pydantic's validation errors into messages for a config's author."""

import difflib
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from torchtune_judges.config.secrets import public_config
from torchtune_judges.config.settings import BOUNDS, UNIONS, block_keys, describe_range, describe_type
from torchtune_judges.errors import ConfigErrors, InputError

NO_MEANING = "it means nothing here, so remove it."

ADVICE = {
    "loss": f"{NO_MEANING} It is for preference training, and this recipe computes a loss of its own.",
    "ref_checkpointer": f"{NO_MEANING} The reference is always the starting model.",
    "ref_policy_checkpointer": f"{NO_MEANING} The reference is always the starting model.",
    "log_peak_memory_stats": f"{NO_MEANING} The metric peak_memory_gib is always logged.",
    "enable_activation_offloading": f"{NO_MEANING} To save memory, set enable_activation_checkpointing.",
    "optimizer_in_bwd": f"{NO_MEANING} To save memory, use torchao.optim.AdamW8bit.",
    "fsdp_cpu_offload": f"{NO_MEANING} To save memory, use torchao.optim.AdamW8bit.",
    "save_adapter_weights_only": f"{NO_MEANING} For an adapter alone, set lora.merge=false.",
    "profiler": f"{NO_MEANING} The metrics seconds/<phase> say where a step's time goes.",
    **dict.fromkeys(
        ["ac_mode", "ac_option"], f"{NO_MEANING} enable_activation_checkpointing covers each layer."
    ),
    **dict.fromkeys(
        [
            "custom_sharded_layers",
            "fsdp",
            "memory_efficient_fsdp_wrap",
            "tensor_parallel_dim",
            "tensor_parallel_plan",
        ],
        f"{NO_MEANING} Each layer is sharded with FSDP2.",
    ),
    **dict.fromkeys(["collate_fn", "dataloader", "log_level", "low_cpu_ram", "quantizer"], NO_MEANING),
    "max_generated_tokens": "rename it to sampling.max_new_tokens.",
    "stop_token_ids": "rename it to sampling.stop_tokens.",
    **dict.fromkeys(["lr", "learning_rate"], "rename it to optimizer.lr."),
    "beta": "rename it to loss.beta.",
    "num_steps": "rename it to max_steps.",
    "penalise_no_eos": "rename it to prefer_finished.",
}
ADVICE_ON_NULL = {"seed": "Every draw derives from it, so give a number, such as 0."}

UNKNOWN_KEY_ERRORS = ("extra_forbidden", "unexpected_keyword_argument")  # in a model, and in a dataclass
EXAMPLES = {"judge": "judge: {_component_: torchtune_judges.judges.LengthPairwiseJudge}"}


def explain(error: Mapping[str, Any], schema: Any) -> dict[str, str]:
    """Returns messages by key. There is one, unless the error comes from a model's own validator."""
    context = error.get("ctx", {})
    if isinstance(cause := context.get("error"), InputError):
        messages = cause.messages if isinstance(cause, ConfigErrors) else [str(cause)]
        return {message.partition(":")[0]: message for message in messages}
    key, section, hint = _locate(error["loc"], schema)
    name = key.rpartition(".")[2]
    if error["type"] in UNKNOWN_KEY_ERRORS:
        problem = ADVICE.get(key) or f"unknown key. {_nearest(name, section)}"
    elif error["type"] == "missing" and isinstance(error["loc"][-1], str):
        problem = "this key is required." + (f" For example, {EXAMPLES[key]}" if key in EXAMPLES else "")
    elif error["type"] == "is_instance_of":
        problem = f"no YAML can fill a {context['class']}. If it describes a block, make it a dataclass."
    elif context.keys() & BOUNDS:  # pydantic names only the bound that was crossed
        field = getattr(section, "model_fields", {}).get(name)
        rules = field.metadata if field else []
        bounds = {bound: getattr(rule, bound) for rule in rules for bound in BOUNDS if hasattr(rule, bound)}
        problem = describe_range(context | bounds, error["input"])
    elif isinstance(cause, Exception) or hint is None:
        problem = str(cause or error["msg"])
    else:
        problem = f"expected {describe_type(hint)}, got {public_config(error['input'], name)!r}."
        problem += f" {ADVICE_ON_NULL[key]}" if error["input"] is None and key in ADVICE_ON_NULL else ""
    return {key: f"{key or 'the config'}: {problem}"}


def _blocks_in(hint: Any) -> Iterator[Any]:
    """Yields the models and dataclasses in a type such as `Stage | None` or `list[Stage]`."""
    if block_keys(hint) is not None:
        yield hint
    for argument in typing.get_args(hint):
        yield from _blocks_in(argument)


def _key_paths(schema: Any) -> list[str]:
    paths = []
    for name, hint in (block_keys(schema) or {}).items():
        paths.append(name)
        for nested in filter(lambda nested: nested is not schema, _blocks_in(hint)):
            paths += [f"{name}.{path}" for path in _key_paths(nested)]
    return paths


def _locate(location: tuple[int | str, ...], schema: Any) -> tuple[str, Any, Any]:
    """Returns the key, enclosing block and type at a pydantic location, which may go on into a union."""
    names, section, hint = [], schema, schema
    for name in location:
        options = typing.get_args(hint) if typing.get_origin(hint) in UNIONS else [hint]
        kind, block = options[0], next(_blocks_in(hint), None)
        if typing.get_origin(kind) is dict and len(options) <= 2:
            hint = typing.get_args(kind)[1]
        elif block is None:
            break
        elif isinstance(name, int):  # a list index
            hint = block
        else:
            section, hint = block, (block_keys(block) or {}).get(name)
        names.append(str(name))
    return ".".join(names), section, hint


def _nearest(name: str, section: Any) -> str:
    paths = _key_paths(section)
    misplaced = [path for path in paths if path.endswith(f".{name}")]
    if nearest := misplaced or difflib.get_close_matches(name, paths, n=1, cutoff=0.75):
        return f'Did you mean "{nearest[0]}"?'
    return f"Known keys: {', '.join(path for path in paths if '.' not in path)}."
