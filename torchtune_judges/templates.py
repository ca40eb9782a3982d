"""Templates over a row's columns."""

import re
from collections.abc import Mapping
from typing import Any

from torchtune_judges.nested import dig

# {name} is a column, {name.part} a part of one, {{{name}}} a column in braces, and {{name}} is text. Other
# braces, as in \boxed{}, are text too.
NAME = r"[^\W\d][\w -]*"
DOTTED = rf"{NAME}(?:\.\w+)*"
PLACEHOLDER = re.compile(
    rf"\{{\{{\{{(?P<braced>{DOTTED})\}}\}}\}}|\{{\{{(?P<text>[^{{}}]*)\}}\}}|\{{(?P<name>{DOTTED})\}}"
)
# Under reading rules 1, which know neither parts nor a column in braces.
OLD_PLACEHOLDER = re.compile(rf"\{{\{{(?P<text>[^{{}}]*)\}}\}}|\{{(?P<name>{NAME})\}}")
LATEX_ARGUMENT = re.compile(rf"(\\(?:boxed|fbox|frac|sqrt|begin|end|text\w*|math\w+))\{{({NAME})\}}")


def placeholders(template: str, pattern: re.Pattern[str] = PLACEHOLDER) -> list[str]:
    return [match[match.lastgroup or 0] for match in pattern.finditer(template) if match.lastgroup != "text"]


def template_columns(template: str, pattern: re.Pattern[str] = PLACEHOLDER) -> list[str]:
    """Those that a row must have. A dotted name whose column is missing, as in {e.g}, is text."""
    return [name for name in placeholders(template, pattern) if "." not in name]


def latex_arguments(template: str) -> dict[str, str]:
    """The columns that are more likely meant as LaTeX, each with what to write instead."""
    return {
        name: f"write {command}{{{{{name}}}}} for that text, or {command}{{{{{{{name}}}}}}} for the value"
        for command, name in LATEX_ARGUMENT.findall(template)
        if name != "prompt"
    }


def look_up(name: str, values: Mapping[str, Any]) -> Any:
    """It raises KeyError if there is no such column."""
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
