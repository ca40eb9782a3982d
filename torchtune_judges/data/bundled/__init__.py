"""Prompts that ship with the package, by the name that `dataset.source` gives them."""

import random
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torchtune_judges.data.bundled.checked import functions, instructions, records

ROWS_A_STORY = 150
# {a} has three digits, {b} two and {c} three.
STORIES: dict[str, Callable[[int, int, int], int]] = {
    "A depot has {a} crates of {b} bolts. It ships {c} bolts. How many bolts are left?": (
        lambda a, b, c: a * b - c
    ),
    "A library has {a} shelves of {b} books. It buys {c} more books. How many books does it have now?": (
        lambda a, b, c: a * b + c
    ),
    "A farm picks {a} baskets of {b} apples, and {c} apples rot. How many good apples are there?": (
        lambda a, b, c: a * b - c
    ),
    "A hall costs {c} euros, and each of {a} meals costs {b} euros. What do hall and meals cost in all?": (
        lambda a, b, c: a * b + c
    ),
    "A theatre sells {a} tickets on Friday and {c} on Saturday, at {b} dollars each. What does it take in?": (
        lambda a, b, c: (a + c) * b
    ),
    "A plant makes {a} red cups and {c} blue cups a day. How many cups does it make in {b} days?": (
        lambda a, b, c: (a + c) * b
    ),
    "A tank holds {c} litres. A pump adds {b} litres a minute for {a} minutes. How much is in it then?": (
        lambda a, b, c: a * b + c
    ),
    "A club has {a} members who pay {b} pounds each. It spends {c} pounds. How much money remains?": (
        lambda a, b, c: a * b - c
    ),
}


def word_problems() -> list[dict[str, Any]]:
    rng, rows = random.Random(0), []
    for _ in range(ROWS_A_STORY):
        for story, solve in STORIES.items():
            # Of Python's draws, only random() is the same in every version.
            a, b, c = (
                low + int(rng.random() * (high - low)) for low, high in [(101, 999), (12, 99), (101, 999)]
            )
            rows.append({"prompt": story.format(a=a, b=b, c=c), "solution": solve(a, b, c)})
    return rows


def _lines(name: str) -> list[str]:
    return (Path(__file__).parent / name).read_text(encoding="utf-8").splitlines()


def _facts() -> list[dict[str, Any]]:
    rows = (line.split(" | ") for line in _lines("facts.txt"))
    return [{"prompt": question, "keywords": keywords.split(", ")} for question, keywords in rows]


def _sums() -> list[dict[str, Any]]:
    """Returns each sum of two numbers from 10 to 49 in one order only, so no held-out sum is seen swapped."""
    pairs = [(a, b) if (a * 7 + b * 3) % 4 < 2 else (b, a) for a in range(10, 50) for b in range(a, 50)]
    # 10 + 10 is the example that the configs show the model.
    return [{"prompt": f"What is {a} + {b}?", "solution": a + b} for a, b in pairs if (a, b) != (10, 10)]


BUNDLED: dict[str, Callable[[], Iterable[Any]]] = {
    "bundled:questions": lambda: _lines("questions.txt"),
    "bundled:nuisances": lambda: _lines("nuisances.txt"),
    "bundled:facts": _facts,
    "bundled:functions": functions,
    "bundled:records": records,
    "bundled:instructions": lambda: instructions(_lines("questions.txt")),
    "bundled:sums": _sums,
    "bundled:word_problems": word_problems,
}
