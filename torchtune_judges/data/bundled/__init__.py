"""Prompts that ship with the package, by the name that `dataset.source` gives them."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


def _lines(name: str) -> list[str]:
    return (Path(__file__).parent / name).read_text(encoding="utf-8").splitlines()


BUNDLED: dict[str, Callable[[], Iterable[Any]]] = {
    "bundled:questions": lambda: _lines("questions.txt"),
}
