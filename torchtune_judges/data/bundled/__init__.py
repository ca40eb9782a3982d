"""Prompts that ship with the package, by the name that `dataset.source` gives them."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torchtune_judges.data.bundled.word_problems import word_problems


def _lines(name: str) -> list[str]:
    return (Path(__file__).parent / name).read_text(encoding="utf-8").splitlines()


def _sums() -> list[dict[str, Any]]:
    """Each sum of two numbers from 10 to 49 in one order only, so that a held-out sum is new in both."""
    pairs = [(a, b) if (a * 7 + b * 3) % 4 < 2 else (b, a) for a in range(10, 50) for b in range(a, 50)]
    # 10 + 10 is the example that the configs show the model.
    return [{"prompt": f"What is {a} + {b}?", "solution": a + b} for a, b in pairs if (a, b) != (10, 10)]


BUNDLED: dict[str, Callable[[], Iterable[Any]]] = {
    "bundled:questions": lambda: _lines("questions.txt"),
    "bundled:nuisances": lambda: _lines("nuisances.txt"),
    "bundled:sums": _sums,
    "bundled:word_problems": word_problems,
}
