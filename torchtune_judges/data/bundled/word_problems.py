"""Word problems of two steps, whose numbers are too large for a small model to work out by itself."""

import random
from collections.abc import Callable
from typing import Any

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
