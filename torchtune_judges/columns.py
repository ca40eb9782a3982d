"""A row's columns: nested cells, templates over them, and the columns that a judge requires."""

import ast
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torchtune_judges.errors import InputError, suggest

MAX_DEPTH = 50
STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*" """.strip()
# numpy, and so pandas and `datasets`, print a list without commas, and an inner one as array(..., dtype=...).
NUMPY_SYNTAX = re.compile(
    rf"""(?P<text>{STRING})(?P<gap>\s+(?=['"]))?|(?P<gap_too>(?<=\}})\s+(?=\{{))|array(?=\()|,\s*dtype=\w+(?=\))"""
)

# {name} is a column, {name.part} a part of one, {{{name}}} a column in braces, and {{name}} is text. Other
# braces, as in \boxed{}, are text too.
NAME = r"[^\W\d][\w -]*"
DOTTED = rf"{NAME}(?:\.\w+)*"
PLACEHOLDER = re.compile(
    rf"\{{\{{\{{(?P<braced>{DOTTED})\}}\}}\}}|\{{\{{(?P<text>[^{{}}]*)\}}\}}|\{{(?P<name>{DOTTED})\}}"
)
LATEX_ARGUMENT = re.compile(rf"(\\(?:boxed|fbox|frac|sqrt|begin|end|text\w*|math\w+))\{{({NAME})\}}")

PART_COLUMN = "dataset"  # where a mixture puts the name of a row's part

RowCheck = Callable[[Mapping[str, Any]], object]


def from_text(cell: Any) -> Any:
    """Parses text that holds a list or dict, as JSON or a Python literal. Returns other cells as is."""
    if isinstance(cell, str) and (text := cell.strip())[:1] + text[-1:] in ("[]", "{}"):
        with suppress(ValueError, RecursionError):
            return checked_depth(json.loads(text))
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return checked_depth(ast.literal_eval(NUMPY_SYNTAX.sub(_as_python, text)))
    return cell


def _as_python(match: re.Match[str]) -> str:
    return (match["text"] or "") + (", " if match["gap"] or match["gap_too"] else "")


def checked_depth(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (item for item in level if isinstance(item, dict | list))
        if not (level := [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]):
            return value
    raise InputError(f"lists and objects may be nested at most {MAX_DEPTH} deep.")


def dig(value: Any, column: str, path: Sequence[str]) -> Any:
    """Returns the nested value that a name such as `reward_model.ground_truth` or `answers.0` refers to."""
    for depth, key in enumerate(path):
        value = from_text(value)
        if value is None:
            return None
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, Mapping) and key in value:
            value = value[key]
        else:
            found = ", ".join(map(str, value)) if isinstance(value, Mapping) else repr(value)[:80]
            raise InputError(f'"{".".join([column, *path[:depth]])}" has no part "{key}". It holds: {found}.')
    return value


def placeholders(template: str, pattern: re.Pattern[str] = PLACEHOLDER) -> list[str]:
    return [match[match.lastgroup or 0] for match in pattern.finditer(template) if match.lastgroup != "text"]


def template_columns(template: str, pattern: re.Pattern[str] = PLACEHOLDER) -> list[str]:
    """Returns the columns that a row must have. A dotted name without a column, as in {e.g}, is text."""
    return [name for name in placeholders(template, pattern) if "." not in name]


def latex_arguments(template: str) -> dict[str, str]:
    """Finds the placeholders that were probably meant as LaTeX, and maps each to advice on fixing it."""
    return {
        name: f"write {command}{{{{{name}}}}} for that text, or {command}{{{{{{{name}}}}}}} for the value"
        for command, name in LATEX_ARGUMENT.findall(template)
        if name != "prompt"
    }


def columns_needed_by(template: str, user: str, given: Collection[str] = ()) -> dict[str, str]:
    """Maps each column in a template to its `user`. {prompt} and the `given` names are no columns."""
    needs = dict.fromkeys(template_columns(template), user)
    needs |= {name: f"{user} ({advice})" for name, advice in latex_arguments(template).items()}
    return {name: text for name, text in needs.items() if name not in ("prompt", *given)}


def look_up(name: str, values: Mapping[str, Any]) -> Any:
    """Returns the value of a column or a dotted name. Raises KeyError if there is no such column."""
    column, *path = name.split(".")
    return values[name] if name in values else dig(values[column], column, path)


def fill_template(template: str, values: Mapping[str, Any], pattern: re.Pattern[str] = PLACEHOLDER) -> str:
    """Fills in each placeholder once, so braces inside a value stay text."""

    def replace(match: re.Match[str]) -> str:
        kind, content = match.lastgroup, match[match.lastgroup or 0]
        if kind != "text":
            if "." in content and not {content, content.partition(".")[0]} & values.keys():
                return match[0]
            value = look_up(content, values)
            content = "" if value is None else str(value)
        return content if kind == "name" else "{" + content + "}"

    return pattern.sub(replace, template)


@dataclass(frozen=True)
class Route:
    """Chooses among several judges, or other things of one `kind`, by the value in one column."""

    column: str
    needs: Mapping[str, "RequiredColumns"]  # by the judges' names
    default: str | None = None
    kind: str = "judge"

    def choose(self, value: Any) -> str:
        name = str(value) if str(value) in self.needs else self.default
        if name is None:
            raise InputError(
                f'no {self.kind} is called "{value}", as the column "{self.column}" asks. '
                f"{suggest(str(value), self.needs, 'Judges' if self.kind == 'judge' else 'Names')}"
            )
        return name


class RequiredColumns(dict[str, str]):
    """Maps each column that all rows must have to what requires it.

    `routes` covers per-row needs. Each of `checks` takes a row's columns, and raises if they will not do.
    """

    def __init__(
        self, columns: Mapping[str, str], routes: Iterable[Route] = (), checks: Iterable[RowCheck] = ()
    ) -> None:
        super().__init__(columns)
        self.routes: list[Route] = [*getattr(columns, "routes", ()), *routes]
        self.checks: list[RowCheck] = [*getattr(columns, "checks", ()), *checks]

    def __bool__(self) -> bool:
        return bool(len(self) or self.routes or self.checks)

    @classmethod
    def of_all(cls, each: Iterable[Mapping[str, str]]) -> "RequiredColumns":
        each = [cls(needs) for needs in each]
        columns = {name: user for needs in each for name, user in needs.items()}
        routes = [route for needs in each for route in needs.routes]
        return cls(columns, routes, [check for needs in each for check in needs.checks])

    def given(self, column: str, value: str) -> "RequiredColumns":
        """Returns the requirements that remain for rows that all have this value in this column."""
        others = {name: user for name, user in self.items() if name != column}
        open_routes = [route for route in self.routes if route.column != column]
        taken = (route.needs[route.choose(value)] for route in self.routes if route.column == column)
        return RequiredColumns.of_all(
            [
                RequiredColumns(others, open_routes, self.checks),
                *(needs.given(column, value) for needs in taken),
            ]
        )

    def check(self, columns: Mapping[str, Any]) -> None:
        if missing := [name for name in self if name not in columns]:
            raise InputError(
                f'no column "{missing[0]}", which {self[missing[0]]} needs. Columns: {", ".join(columns)}.'
            )
        for check in self.checks:
            check(columns)
        for route in self.routes:
            route.needs[route.choose(columns[route.column])].check(columns)


def template_needs(
    template: str, user: str, given: Collection[str] = (), refuses_null: bool = False
) -> RequiredColumns:
    """Works like `columns_needed_by`, and also checks in each row that a dotted name leads to a value."""
    names = [name for name in placeholders(template) if name not in ("prompt", *given)]

    def check(columns: Mapping[str, Any]) -> None:
        for name in names:
            if not {name, name.partition(".")[0]} & columns.keys():
                raise InputError(
                    f"{{{name}}} in {user} names no column. For that text, write {{{{{name}}}}}."
                )
            if look_up(name, columns) in (None, "") and refuses_null:
                raise InputError(f'the column "{name}" is empty, and {user} needs it.')

    return RequiredColumns(columns_needed_by(template, user, given), checks=[check] if names else [])
