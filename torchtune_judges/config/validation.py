"""Has pydantic build a checker from a config's dataclass."""

import copy
import dataclasses
import inspect
import math
import operator
import typing
from collections.abc import Mapping
from functools import partial
from typing import Any

from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import SchemaValidator, core_schema

from torchtune_judges.config.messages import schemas_in
from torchtune_judges.errors import InputError

BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le}


def validator_of(schema: Any) -> SchemaValidator:
    try:
        _decorate(schema)
        # pydantic takes no `config` for a bare dataclass, and passes it on from a union.
        adapter: Any = TypeAdapter(schema | None, config={"arbitrary_types_allowed": True})
        return SchemaValidator(_tightened(adapter.core_schema))
    except (PydanticUserError, NameError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"The config class {schema.__name__} has a field that no YAML can fill: {cause}"
        ) from None


def _decorate(schema: Any) -> None:
    """Without its own `@dataclass`, a subclass's new keys would be no fields."""
    for base in reversed(schema.__mro__):
        if hasattr(base, "__dataclass_fields__") and "__dataclass_fields__" not in vars(base):
            for name, hint in inspect.get_annotations(base).items():
                if isinstance(default := vars(base).get(name), list | dict | set) and "ClassVar" not in str(
                    hint
                ):
                    setattr(base, name, dataclasses.field(default_factory=partial(copy.deepcopy, default)))
            dataclasses.dataclass(frozen=base.__dataclass_params__.frozen, kw_only=True)(base)
    for hint in typing.get_type_hints(schema).values():
        for nested in schemas_in(hint):
            if nested is not schema:
                _decorate(nested)


def _tightened(node: Any) -> Any:
    """pydantic's description of a type, changed to refuse unknown keys, and "1" or true for a number.

    Its strict mode would also refuse a block for a dataclass, a list for a tuple, and text for a path.
    """
    if isinstance(node, list):
        return [_tightened(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: item if key in ("default", "metadata") else _tightened(item) for key, item in node.items()}
    if node.get("type") == "dataclass":
        for field in node["schema"].get("fields", ()):
            _add_bounds(field, node["cls"].__dataclass_fields__[field["name"]].metadata)
    if node.get("type") == "dict":
        return node | {"keys_schema": core_schema.any_schema()}  # YAML reads the key in {1: 2} as a number
    if node.get("type") == "dataclass-args":
        return node | {"extra_behavior": "forbid"}
    if node.get("type") == "float":
        return core_schema.no_info_before_validator_function(_read_float, node | {"strict": True})
    return node | {"strict": True} if node.get("type") in ("int", "bool", "str") else node


def _read_float(value: Any) -> Any:
    """YAML reads torchtune's `clip_grad_norm: inf` as text. NaN becomes text, and so is refused."""
    if isinstance(value, float) and math.isnan(value):
        return "nan"
    return math.inf if value == "inf" else value


def _add_bounds(field: dict[str, Any], metadata: Mapping[str, Any]) -> None:
    if bounds := {name: bound for name, bound in metadata.items() if name in BOUNDS}:
        holder = field["schema"] if field["schema"]["type"] == "default" else field
        holder["schema"] = core_schema.no_info_after_validator_function(
            partial(_within, bounds), holder["schema"]
        )


def _within(bounds: Mapping[str, float], value: Any) -> Any:
    numbers = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if not all(BOUNDS[name](number, bound) for number in numbers for name, bound in bounds.items()):
        allowed = " and ".join(f"{name.replace('_', ' ')} {bound}" for name, bound in bounds.items())
        raise ValueError(f"must be {allowed}, got {value}.")
    return value
