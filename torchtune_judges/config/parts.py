"""The settings that a part of a mixture may have in place of the run's: `sampling` and `environment`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torchtune_judges.errors import InputError

T = TypeVar("T")
U = TypeVar("U")

PART_SETTINGS = ("sampling", "environment")
PART_LIMITS = ("max_new_tokens", "stop_tokens", "stop_strings")  # the keys of a part's `sampling`


def part_settings(dataset: Any) -> dict[str, dict[str, Any]]:
    """Returns those keys of each part in a `dataset` block. It is empty unless that is a mixture."""
    parts = dataset.get("parts") if isinstance(dataset, Mapping) else None
    return {
        str(name): {key: block[key] for key in PART_SETTINGS if key in block}
        for name, block in (parts.items() if isinstance(parts, Mapping) else ())
        if isinstance(block, Mapping)
    }


@dataclass(frozen=True)
class ByPart(Generic[T]):
    """A run's environment or the like, and what some parts have in its place. None means that there is none.

    >>> tools = ByPart("calculator", {"chat": None, "code": "python"})
    >>> tools.of("math"), tools.of("chat"), list(tools.map(str.upper))
    ('calculator', None, ['CALCULATOR', 'PYTHON'])
    """

    default: T | None = None
    own: Mapping[str, T | None] = field(default_factory=dict)

    def of(self, part: str | None) -> T | None:
        return self.own.get(part or "", self.default)

    def __iter__(self) -> Iterator[T]:
        return (one for one in (self.default, *self.own.values()) if one is not None)

    def __bool__(self) -> bool:
        return bool(list(self))

    def map(self, function: Callable[[T], U]) -> "ByPart[U]":
        """Applies a function to each value, and reports its error under the key of that value's part."""
        default = None if self.default is None else function(self.default)
        own: dict[str, U | None] = {}
        for name, value in self.own.items():
            try:
                own[name] = None if value is None else function(value)
            except InputError as error:
                raise InputError(f"dataset.parts.{name}.{error}") from None
        return ByPart(default, own)
