"""Generated tasks for the code, JSON and instruction rewards, small enough for a model of 135M parameters."""

from collections.abc import Callable, Sequence
from itertools import permutations
from typing import Any

Row = dict[str, Any]

NUMBERS, TEXTS = [0, 3, 8, 14, 25, 60], ["a", "river", "the quick brown fox jumps over it"]
LISTS = [[1], [4, 20, 9, 2], [12, 3, 7, 30, 5, 18, 6, 11, 2, 24, 8, 15, 1, 10, 21, 9, 17, 4, 13, 26, 19, 60]]
# What a function returns, with its argument's name, the values that test it, and the right result
FUNCTIONS: dict[str, tuple[str, Sequence[Any], Callable[[Any, int], Any]]] = {
    "x plus {k}": ("x", NUMBERS, lambda x, k: x + k),
    "{k} minus x": ("x", NUMBERS, lambda x, k: k - x),
    "x times {k}": ("x", NUMBERS, lambda x, k: x * k),
    "the square of x, plus {k}": ("x", NUMBERS, lambda x, k: x * x + k),
    "the remainder of x divided by {k}": ("x", NUMBERS, lambda x, k: x % k),
    "whether x is a multiple of {k}": ("x", NUMBERS, lambda x, k: x % k == 0),
    "the larger of x and {k}": ("x", NUMBERS, lambda x, k: max(x, k)),
    "the smaller of x and {k}": ("x", NUMBERS, lambda x, k: min(x, k)),
    "the first {k} characters of text": ("text", TEXTS, lambda text, k: text[:k]),
    "the last {k} characters of text": ("text", TEXTS, lambda text, k: text[-k:]),
    "text repeated {k} times": ("text", TEXTS, lambda text, k: text * k),
    "whether text is longer than {k} characters": ("text", TEXTS, lambda text, k: len(text) > k),
    "the sum of the first {k} numbers": ("numbers", LISTS, lambda numbers, k: sum(numbers[:k])),
    "the numbers that are above {k}": ("numbers", LISTS, lambda numbers, k: [n for n in numbers if n > k]),
    "a list of each number times {k}": ("numbers", LISTS, lambda numbers, k: [n * k for n in numbers]),
    "the largest of the numbers, plus {k}": ("numbers", LISTS, lambda numbers, k: max(numbers) + k),
}

PEOPLE = ["Ana", "Ben", "Cy", "Di", "Eli", "Flo", "Gus", "Hal", "Ivy", "Jo", "Kim", "Lou", "Mia", "Ned", "Oz"]
FIELDS: dict[str, list[Any]] = {
    "age": [19, 27, 34, 48, 53, 66, 72],
    "pets": [1, 2, 3, 4],
    "floor": [2, 5, 7, 9, 12],
    "city": ["Oslo", "Lima", "Cairo", "Perth"],
    "job": ["nurse", "pilot", "baker", "judge", "tailor"],
    "sport": ["tennis", "rowing", "golf"],
}

WORDS = ["indeed", "simply", "really", "usually", "often", "basically", "clearly"]


def functions() -> list[Row]:
    """Returns one-line functions to write, in HumanEval's layout."""
    rows = []
    for k in range(2, 22):
        for result, (argument, values, solve) in FUNCTIONS.items():
            asserts = "".join(f"    assert candidate({x!r}) == {solve(x, k)!r}\n" for x in values)
            prompt = f"Write a Python function f({argument}) that returns {result.format(k=k)}."
            rows.append({"prompt": prompt, "entry_point": "f", "test": f"def check(candidate):\n{asserts}"})
    return rows


def records() -> list[Row]:
    """Returns facts to write as JSON, each with a schema that allows only the right values."""
    rows = []
    for number, (name, keys) in enumerate((n, keys) for n in PEOPLE for keys in permutations(FIELDS, 2)):
        facts = {key: FIELDS[key][(number + number // 7) % len(FIELDS[key])] for key in keys}
        told = " ".join(f"The {key} of {name}: {value}." for key, value in facts.items())
        properties = {key: {"const": value} for key, value in {"name": name, **facts}.items()}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        prompt = f"{told} Keys: {', '.join(properties)}."
        rows.append({"prompt": prompt, "schema": schema | {"additionalProperties": False}})
    return rows


def instructions(questions: Sequence[str]) -> list[Row]:
    """Returns each question once, with two of IFEval's instructions. One of them rules out a bare word."""
    rows = []
    for number, question in enumerate(questions):
        word = WORDS[number % len(WORDS)]
        text, name, kwargs = [
            (f'Use the word "{word}".', "keywords:existence", {"keywords": [word]}),
            ("Use no commas.", "punctuation:no_comma", {}),
            ('Do not use the word "and".', "keywords:forbidden_words", {"forbidden_words": ["and"]}),
        ][number % 3]
        prompt = f"{question} Answer in one sentence of at least 12 words. {text}"
        names = ["length_constraints:number_words", name]
        arguments = [{"relation": "at least", "num_words": 12}, kwargs]
        rows.append({"prompt": prompt, "instruction_id_list": names, "kwargs": arguments})
    return rows
