"""Reads a row as a demonstration: a whole chat, a prompt with its completion, a plain text or a pair."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchtune_judges.columns import checked_depth
from torchtune_judges.data.answer_cells import (
    Chat,
    find_column,
    label_text,
    prompt_in,
    read_answer,
    with_system,
)
from torchtune_judges.data.conversation import is_blank
from torchtune_judges.data.labelled_pairs import USUAL_NAMES, PairReader
from torchtune_judges.data.rows import fold
from torchtune_judges.errors import InputError
from torchtune_judges.records import Message, as_chat

# The column names that are tried where the config gives none.
NAMES = {
    "messages": ["messages", "conversations", "conversation"],
    "prompt": USUAL_NAMES["prompt"],
    "completion": ["completion", "response", "output", "answer"],
    "text": ["text"],
    "label": ["label"],
    "first": USUAL_NAMES["first"],
}


@dataclass(frozen=True)
class Demonstration:
    prompt: list[Message]  # up to the first answer
    turns: list[Message] | None  # from there on. A plain text stands in `prompt`, and has none.
    columns: Mapping[str, Any]


class DemonstrationReader:
    def __init__(self, pairs: PairReader, messages: str | None, completion: str | None) -> None:
        """`pairs` reads the rows that are pairs, and has the keys for the prompt and the label."""
        self.pairs = pairs
        self.given = {"messages": messages, "prompt": pairs.cfg.prompt_column, "completion": completion}
        self.given["label"] = pairs.cfg.label_column
        self.usual = NAMES | {role: [name] for role, name in self.given.items() if name is not None}
        self.wanted = [name for names in self.usual.values() for name in names]
        self._found: dict[tuple[str, ...], tuple[str, dict[str, Any]]] = {}

    def read(self, row: Any, origin: str) -> Demonstration | None:
        """Returns None for an answer that is labelled as bad, or for a pair without a better side."""
        layout, names = self._find(row)
        if layout == "first":
            pair = self.pairs.read(row, origin)
            return (
                Demonstration(pair.prompt, pair.answers[0], pair.columns) if pair.outcome == "pair" else None
            )
        cell = checked_depth(row)[names[layout]]
        if layout == "text":
            return Demonstration(as_chat(str(cell)) * (not is_blank(cell)), None, {})
        if names["label"] and not self._is_good(row[names["label"]]):
            return None
        prompt = prompt_in(row, names["prompt"], self.pairs.joins_input) if layout == "completion" else []
        chat = read_answer(prompt, cell)
        if layout == "messages":
            if not chat.is_whole and isinstance(cell, str) and not is_blank(cell):
                raise InputError(f'the column "{names[layout]}" must hold a chat, got {repr(cell)[:80]}.')
            if names["completion"] and _awaits(chat.messages, names["completion"]):
                chat = read_answer(chat.messages, row[names["completion"]])
        prompt, turns = _split(chat)
        used = (names["messages"], names["prompt"])
        return Demonstration(with_system(prompt, row), turns, {k: v for k, v in row.items() if k not in used})

    def _is_good(self, cell: Any) -> bool:
        """Reads a label, as TRL's unpaired preferences have one."""
        label, named = label_text(cell), list(map(label_text, self.pairs.cfg.labels))
        if not named and label not in ("true", "false") and not is_blank(cell):
            raise InputError(
                f'the label "{label}" is unclear. Name the good and the bad one, as in dataset.labels=[1,0]. '
                "If it says nothing of the answer's quality, set dataset.label_column=''."
            )
        return label == named[0] if named else label != "false"

    def holds_plain_text(self, row: Any) -> bool:
        layout, _ = self._find(row)
        return layout == "text" or (layout == "first" and self.pairs.holds_whole_texts(row))

    def _find(self, row: Any) -> tuple[str, dict[str, Any]]:
        """Returns the role of the column that holds the answer, and each role's column."""
        if not isinstance(row, dict):
            raise InputError("expected an object with columns.")
        if (header := tuple(row)) not in self._found:
            names = {role: find_column(row, usual) for role, usual in self.usual.items()}
            self._found = {header: (self._layout(row, names), names)}
        return self._found[header]

    def _layout(self, row: Mapping[str, Any], names: Mapping[str, Any]) -> str:
        columns = f"Columns: {', '.join(row)}."
        if role := next((role for role, name in self.given.items() if name and not names[role]), None):
            raise InputError(f'no column "{self.given[role]}". {columns} Set dataset.{role}_column.')
        # Beside a chat, a column such as `answer` is often only the final result, for a reward to check.
        is_completion = self.given["completion"] or str(names["completion"]).lower() == "completion"
        layouts = {
            "first": names["first"] and not (self.given["messages"] or is_completion),
            "messages": names["messages"] and (self.given["messages"] or not is_completion),
            "completion": names["completion"] and names["prompt"],
            "text": names["text"] and not (names["prompt"] or names["completion"]),
        }
        if layout := next((layout for layout, fits in layouts.items() if fits), None):
            return layout
        raise InputError(
            f'no column "messages", and not both "prompt" and "completion". {columns} '
            "Set dataset.messages_column, or dataset.prompt_column and dataset.completion_column."
        )


def _awaits(chat: list[Message], column: str) -> bool:
    """Whether a chat is answered in this column. Beside a finished chat, `answer` is only its result."""
    is_finished = any(turn["role"] == "assistant" for turn in chat) and fold(column) == "answer"
    return chat[-1]["role"] != "assistant" and not is_finished


def _split(chat: Chat) -> tuple[list[Message], list[Message]]:
    """Returns the prompt and the turns after it. A greeting before the user's first words is the prompt's."""
    turns, size = chat.messages, chat.prompt_size
    if size is None:
        asked = (n for n, turn in enumerate(turns) if turn["role"] == "user" and turn["content"].strip())
        if (first := next(asked, None)) is None:
            return [], turns
        size = next((n for n in range(first, len(turns)) if turns[n]["role"] == "assistant"), len(turns))
    return turns[:size], turns[size:]
