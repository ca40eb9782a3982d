"""Tells a model's special tokens apart, and keeps their text from acting as one where it is only text."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

# A Unicode noncharacter: it is reserved for a program's own use, so texts do not hold it.
BREAK = "\ufdd0"
SPLIT = "\ufdd1"  # another, at which a text is tokenized in two pieces
ANSWER_WORDS = re.compile(r"think|thought|reason|answer|solution|tool_?call|box", re.IGNORECASE)


def answer_tags(special: Mapping[int, str], structural: Collection[int | None]) -> frozenset[int]:
    """The special tokens that are part of what a model says, such as <think>, and so belong in its text.

    They open and close as tags do, or are named for a part of an answer. The `structural` ones never are.
    """
    texts = set(special.values())

    def is_tag(text: str) -> bool:
        partner = text[0] + text[2:] if text[1:2] == "/" else f"{text[0]}/{text[1:]}"
        return partner in texts or bool(ANSWER_WORDS.search(text))

    return frozenset(token for token, text in special.items() if token not in structural and is_tag(text))


class Guard:
    """Breaks up special-token text while a chat template is applied."""

    def __init__(self, texts: Iterable[str], mark: str = BREAK) -> None:
        self._mark = mark
        starts = (f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in texts)
        self._start = re.compile("|".join(starts) or "(?!)")

    def __call__(self, value: Any) -> Any:
        """Every text within `value`, however deep: a tool call's arguments are text too."""
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        return self._start.sub(rf"\g<0>{self._mark}", value) if isinstance(value, str) else value
