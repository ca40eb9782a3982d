"""A reward: a function from a batch of completions to a number for each."""

from collections.abc import Callable
from typing import Any


def variety(
    completions: list[list[dict[str, str]]], log_extra: Callable[..., None] | None = None, **kwargs: Any
) -> list[float]:
    """The number of distinct words, up to 15, less one for each repeat."""
    words = [completion[0]["content"].lower().split() for completion in completions]
    repeats = [len(text) - len(set(text)) for text in words]
    if log_extra is not None:
        log_extra("repeats", repeats)
    return [float(min(len(set(text)), 15) - count) for text, count in zip(words, repeats, strict=True)]
