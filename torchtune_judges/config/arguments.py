"""Checks the arguments of a component, such as a judge or a reward, against their type annotations."""

import functools
import inspect
import json
import typing
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, validate_call

from torchtune_judges.config.settings import describe_type
from torchtune_judges.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])
STRICT = ConfigDict(strict=True, arbitrary_types_allowed=True, allow_inf_nan=False)

_FROM_NUMPY = BeforeValidator(lambda n: int(n) if isinstance(n, Integral) and not isinstance(n, bool) else n)
Count = Annotated[int, Field(ge=0, description="a whole number of at least 0"), _FROM_NUMPY]
PositiveCount = Annotated[int, Field(ge=1, description="a whole number of at least 1"), _FROM_NUMPY]
Number = Annotated[float, Field(description="a finite number")]
NonNegative = Annotated[float, Field(ge=0, description="a finite number of at least 0")]
Options = Mapping[Any, Any]  # YAML reads the key in {1: 2} as a number


def check_arguments(function: F) -> F:
    """pydantic's `validate_call`, with an `InputError` that names the argument."""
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
    """The same check for one value within an argument."""
    try:
        TypeAdapter(hint, config=STRICT).validate_python(value)
    except ValidationError:
        raise _refusal(name, value, hint) from None


def _refusal(name: str, value: Any, hint: Any) -> InputError:
    is_choice = typing.get_origin(hint) is Literal
    expected = " or ".join(map(json.dumps, typing.get_args(hint))) if is_choice else describe_type(hint)
    return InputError(f"{name} must be {expected.removesuffix(' or null')}, got {value!r}.")
