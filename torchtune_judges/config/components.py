"""Builds the object that a `_component_` block names, and checks its keys and arguments.

Unlike torchtune's `config.instantiate`, this loads no torch, so judges can use it for nested blocks.
"""

import functools
import inspect
import json
import os
import pkgutil
import sys
import typing
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, validate_call

from torchtune_judges.config.settings import describe_type
from torchtune_judges.errors import ConfigErrors, InputError, suggest

Block = dict[Any, Any]  # YAML reads a key such as 1 as a number

F = TypeVar("F", bound=Callable[..., Any])
STRICT = ConfigDict(strict=True, arbitrary_types_allowed=True, allow_inf_nan=False)

_FROM_NUMPY = BeforeValidator(lambda n: int(n) if isinstance(n, Integral) and not isinstance(n, bool) else n)
Count = Annotated[int, Field(ge=0, description="a whole number of at least 0"), _FROM_NUMPY]
PositiveCount = Annotated[int, Field(ge=1, description="a whole number of at least 1"), _FROM_NUMPY]
Number = Annotated[float, Field(description="a finite number")]
NonNegative = Annotated[float, Field(ge=0, description="a finite number of at least 0")]
Positive = Annotated[float, Field(gt=0, description="a finite number above 0")]
Options = Mapping[Any, Any]  # YAML reads the key in {1: 2} as a number


def locate(path: Any, key: str) -> Callable[..., Any]:
    """Imports the class or function at a dotted path, which may start at a file in the working folder."""
    if not isinstance(path, str):
        raise InputError(f"{key}: expected a dotted path such as my_file.MyClass, got {path!r}.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        target = pkgutil.resolve_name(path)
    except InputError:
        raise
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f'{key}: cannot load "{path}": {error}. Name an installed module or a file in the working folder.'
        ) from None
    if not callable(target):
        raise InputError(f'{key}: "{path}" is not a class or a function.')
    return target


def bind(block: Any, key: str, *args: Any, **offered: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Returns the block's callable and its checked keyword arguments, without calling it.

    An `offered` keyword is passed only if the callable names it and the block does not set it.
    """
    if not isinstance(block, Mapping) or "_component_" not in block:
        raise InputError(f"{key}: expected a block with a _component_ key, got {_outline(block)}.")
    target = locate(block["_component_"], f"{key}._component_")
    signature = inspect.signature(target)
    kwargs = {name: value for name, value in offered.items() if name in signature.parameters}
    kwargs |= {name: value for name, value in block.items() if name != "_component_"}

    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        known, prefix = list(signature.parameters)[len(args) :], key and f"{key}."
        if unknown := [name for name in kwargs if name not in known]:
            raise ConfigErrors(
                f"{prefix}{name}: {block['_component_']} has no such key. {suggest(name, known)} "
                f"If it is left from another component, add '~{prefix}{name}' to the command line."
                for name in unknown
            )
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"{key}: {block['_component_']} is {error}.") from None
    return target, kwargs


def build(block: Any, key: str, *args: Any, **offered: Any) -> Any:
    """Calls the block's component, and reports a ValueError from it under the block's key."""
    target, kwargs = bind(block, key, *args, **offered)
    try:
        return target(*args, **kwargs)
    except ValueError as error:
        # A nested block's advice names keys relative to it, but the command line needs the full path.
        raise InputError(f"{key}: {error}".replace("add '~", f"add '~{key}.")) from error


def _outline(value: Any) -> str:
    """Describes a value for a message. For a block it lists only the keys, as values may be secret."""
    return (
        f"one with the keys {', '.join(map(str, value))}"
        if value and isinstance(value, Mapping)
        else repr(value)
    )


def check_arguments(function: F) -> F:
    """Works like pydantic's `validate_call`, but raises an `InputError` that names the argument."""
    validated, signature = validate_call(config=STRICT)(function), inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        try:
            return validated(*args, **kwargs)
        except ValidationError as failure:
            if failure.title != function.__qualname__:  # it is from the function's own code
                raise
            place = failure.errors()[0]["loc"][0]
            name = list(signature.parameters)[place] if isinstance(place, int) else place
            raise _refusal(name, given[name], signature.parameters[name].annotation) from None

    return typing.cast(F, call)


def check_value(name: str, value: Any, hint: Any) -> None:
    """Checks one value against a type hint, as `check_arguments` does for a whole argument."""
    try:
        TypeAdapter(hint, config=STRICT).validate_python(value)
    except ValidationError:
        raise _refusal(name, value, hint) from None


def _refusal(name: str, value: Any, hint: Any) -> InputError:
    is_choice = typing.get_origin(hint) is Literal
    expected = " or ".join(map(json.dumps, typing.get_args(hint))) if is_choice else describe_type(hint)
    return InputError(f"{name} must be {expected.removesuffix(' or null')}, got {value!r}.")


def required_keywords(function: Callable[..., Any], skip: int = 0) -> list[str]:
    """Returns the names of the arguments without a default, after the first `skip`."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    named = (one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL))
    return [one.name for one in named if one.default is one.empty]
