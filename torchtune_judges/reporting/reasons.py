"""Finds the reasons that judges gave for one completion, among its logged columns."""

from collections.abc import Iterator, Mapping
from typing import Any

GRADE_KEYS = {"criterion", "weight", "met", "reason"}


def holds_reasons(name: str, value: Any) -> bool:
    """Returns whether a column has an LLM judge's reason, or a rubric's grades."""
    if isinstance(value, list):
        return bool(value) and all(isinstance(one, dict) and one.keys() == GRADE_KEYS for one in value)
    return isinstance(value, str) and name.rpartition("/")[2] == "reason"


def reasons_in(extra: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields each reason with a title."""
    for name, value in extra.items():
        if not holds_reasons(name, value):
            continue
        if isinstance(value, str):
            # An LLM judge's reason belongs to the question that showed this completion first.
            is_of_a_pair = name.removesuffix("reason") + "wins_as_first" in extra
            yield name + (", with this as response A" if is_of_a_pair else ""), value
            continue
        for grade in value:
            met = "not graded" if grade["met"] is None else f"met {grade['met']:.2g}"
            yield f"{grade['criterion']} (weight {grade['weight']:g}, {met})", grade["reason"]
