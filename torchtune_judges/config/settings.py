"""The base class of every config, and how its types are checked and described."""

import dataclasses
import enum
import operator
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    ValidatorFunctionWrapHandler,
    field_validator,
)
from pydantic_core import PydanticCustomError

UNIONS = (typing.Union, types.UnionType)
# pydantic's name for each bound, with ours
BOUNDS = {"ge": "at least", "gt": "above", "le": "at most"}
TYPE_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    dict: "a block of keys",
    Mapping: "a block of keys",
    types.NoneType: "null",
}


class Settings(BaseModel):
    """A frozen pydantic model that refuses unknown keys. Change one with `model_copy(update=...)`."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, arbitrary_types_allowed=True, protected_namespaces=()
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_coercion(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        """Refuses "1" or true for a number. Strict mode would also refuse a list for a tuple."""
        parsed = handler(value)
        # YAML reads torchtune's `clip_grad_norm: inf` as text.
        is_float = type(parsed) is float and (type(value) is int or value == "inf")
        if type(parsed) in (bool, int, float) and not (
            is_float or (type(value) is type(parsed) and value == parsed)
        ):
            raise PydanticCustomError("coercion", "wrong type")
        return parsed


def setting(
    default: Any, *, at_least: float | None = None, above: float | None = None, at_most: float | None = None
) -> Any:
    """Declares a key with a range, for a fork's config or for a dataclass within it."""
    given = zip(BOUNDS, (at_least, above, at_most), strict=True)
    return _Setting(default, {name: bound for name, bound in given if bound is not None})


@dataclasses.dataclass(frozen=True)
class _Setting:
    """Rewrites its field as `name: Annotated[type, check] = default`, which dataclasses and pydantic share.

    pydantic's own bounds apply neither to each item of a list, nor as fractions to a whole number.
    """

    default: Any
    bounds: Mapping[str, float]

    def __set_name__(self, owner: type, name: str) -> None:
        owner.__annotations__[name] = Annotated[owner.__annotations__[name], AfterValidator(self.check)]
        setattr(owner, name, self.default)

    def check(self, value: Any) -> Any:
        numbers = [] if value is None else value if isinstance(value, list | tuple) else [value]
        if not all(getattr(operator, name)(x, bound) for x in numbers for name, bound in self.bounds.items()):
            raise ValueError(describe_range(self.bounds, value))
        return value


def describe_range(bounds: Mapping[str, float], value: Any) -> str:
    allowed = " and ".join(f"{words} {bounds[name]:g}" for name, words in BOUNDS.items() if name in bounds)
    return f"must be {allowed}, got {value}."


def block_keys(schema: Any) -> dict[str, Any] | None:
    """Returns the type of each field of a pydantic model or a dataclass, or None for any other type."""
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return {name: field.annotation for name, field in schema.model_fields.items()}
    if isinstance(schema, type) and dataclasses.is_dataclass(schema):
        hints = typing.get_type_hints(schema)
        return {field.name: hints[field.name] for field in dataclasses.fields(schema)}
    return None


def describe_type(hint: Any) -> str:
    """Describes a type in YAML's terms. A field's own description takes precedence."""
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is Annotated:
        descriptions = (getattr(one, "description", None) for one in arguments[1:])
        return next(filter(None, descriptions), None) or describe_type(arguments[0])
    if kind in UNIONS:
        return " or ".join(map(describe_type, arguments))
    if kind is Literal:
        return " or ".join(map(str, arguments))
    if isinstance(kind, enum.EnumType):
        return " or ".join(str(member.value) for member in kind.__members__.values())  # type: ignore[var-annotated]
    if kind is tuple and arguments and ... not in arguments:
        return f"a list of {len(arguments)}: {', '.join(map(describe_type, arguments))}"
    if kind in (list, tuple, set):
        return f"a list (of {describe_type(arguments[0])})" if arguments else "a list"
    return TYPE_WORDS.get(kind if block_keys(kind) is None else dict, getattr(kind, "__name__", str(kind)))
