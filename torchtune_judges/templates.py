"""Templates over a row's columns."""

import re
from collections.abc import Mapping
from typing import Any

# {name} is a column and {{name}} is text. Other braces, as in \boxed{}, are text too.
PLACEHOLDER = re.compile(r"\{\{([^{}]*)\}\}|\{([^\W\d][\w -]*)\}")


def template_columns(template: str) -> list[str]:
    return [name for _, name in PLACEHOLDER.findall(template) if name]


def fill_template(template: str, values: Mapping[str, Any]) -> str:
    """Fills in each placeholder once, so braces inside a value stay text."""

    def replace(match: re.Match[str]) -> str:
        if match[2] is None:
            return "{" + match[1] + "}"
        return "" if values[match[2]] is None else str(values[match[2]])

    return PLACEHOLDER.sub(replace, template)
