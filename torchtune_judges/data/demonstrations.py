"""Reads a row as a demonstration: a whole chat, a prompt with its completion, a plain text or a pair."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchtune_judges.columns import checked_depth
from torchtune_judges.data.conversation import is_blank
from torchtune_judges.data.labelled_pairs import (
    USUAL_NAMES,
    PairColumns,
    PairReader,
    find_column,
    holds_prompt,
    prompt_in,
    read_turns,
    with_system,
)
from torchtune_judges.errors import InputError
from torchtune_judges.records import Message

# The column names that are tried where the config gives none.
NAMES = {
    "messages": ["messages", "conversations", "conversation"],
    "prompt": USUAL_NAMES["prompt"],
    "completion": ["completion", "response", "output", "answer"],
    "text": ["text"],
    "first": USUAL_NAMES["first"],
}


@dataclass(frozen=True)
class Demonstration:
    prompt: list[Message]  # up to the first answer
    turns: list[Message] | None  # from there on. A plain text stands in `prompt`, and has none.
    columns: Mapping[str, Any]


class DemonstrationReader:
    def __init__(
        self, messages: str | None, prompt: str | None, completion: str | None, labels: list[int | str]
    ) -> None:
        self.given = {"messages": messages, "prompt": prompt, "completion": completion}
        self.usual = NAMES | {role: [name] for role, name in self.given.items() if name}
        self.pairs = PairReader(PairColumns(prompt_column=prompt, labels=labels), "dataset")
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
        if str(checked_depth(row).get("label")).lower() == "false":  # as in TRL's unpaired preferences
            return None
        cell = row[names[layout]]
        if layout == "text":
            return Demonstration([{"role": "user", "content": str(cell)}] * (not is_blank(cell)), None, {})
        prompt = prompt_in(row, names["prompt"], not self.given["prompt"]) if layout == "completion" else []
        turns = read_turns(cell)
        if layout == "messages" or holds_prompt(turns, prompt):
            prompt, turns = _split_at_first_answer(turns)
            if not prompt and isinstance(cell, str) and not is_blank(cell):
                raise InputError(f'the column "{names[layout]}" must hold a chat, got {repr(cell)[:80]}.')
        used = (names["messages"], names["prompt"])
        return Demonstration(with_system(prompt, row), turns, {k: v for k, v in row.items() if k not in used})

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


def _split_at_first_answer(chat: list[Message]) -> tuple[list[Message], list[Message]]:
    """A greeting before the user's first words belongs to the prompt."""
    asked = next(
        (n for n, turn in enumerate(chat) if turn["role"] == "user" and turn["content"].strip()), None
    )
    if asked is None:
        return [], chat
    size = next((n for n in range(asked, len(chat)) if chat[n]["role"] == "assistant"), len(chat))
    return chat[:size], chat[size:]
