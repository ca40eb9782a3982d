"""Reads the cells of a stored row: its prompt, and an answer that may repeat that prompt."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from torchtune_judges.chat.transcript import transcript
from torchtune_judges.columns import from_text
from torchtune_judges.data.conversation import (
    ROLES,
    is_blank,
    is_message,
    read_chat,
    read_messages,
    read_prompt,
)
from torchtune_judges.data.rows import fold
from torchtune_judges.records import Completion, Episode, Message, as_chat

PAIR_PARTS = ("prompt", "chosen", "rejected", "system", "system_prompt")
TRANSCRIPT_TURN = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant): ?")


def as_turns(text: str, open_thought: str | None = None) -> list[Message]:
    """Returns a completion as a turn that can be read without its prompt, which may have opened a thought."""
    is_open = open_thought and not text.lstrip().startswith(open_thought)
    return [{"role": "assistant", "content": f"{open_thought}\n{text}" if is_open else text}]


def ended(turns: list[Message], reason: Any) -> list[Message]:
    """Marks an answer that the token limit cut off, so that no model is taught to stop there."""
    return [*turns[:-1], turns[-1] | {"finish_reason": "length"}] if reason == "length" else turns


def finish_reason(turns: list[Message]) -> Literal["stop", "length"]:
    return "length" if turns[-1].get("finish_reason") == "length" else "stop"


def as_completion(turns: list[Message]) -> Completion:
    if len(turns) == 1 and not turns[0].get("tool_calls"):
        return Completion(turns[0]["content"], finish_reason=finish_reason(turns))
    written = sum(len(turn["content"] or "") for turn in turns if turn["role"] == "assistant")
    return Completion(
        transcript(turns), (), finish_reason(turns), episode=Episode(turns, num_characters=written)
    )


def find_column(row: Mapping[str, Any], names: Sequence[str]) -> str | None:
    """Returns the row's own spelling of the first of `names` that it has."""
    stored = {fold(name): name for name in row}
    return next((name if name in row else stored[fold(name)] for name in names if fold(name) in stored), None)


def beside_a_pair(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Puts `row_` before any of a prompt's columns that would be read as part of its pair."""
    return {f"row_{name}" if fold(name) in PAIR_PARTS else name: value for name, value in columns.items()}


def label_text(cell: Any) -> str:
    return str(cell).strip().lower().removesuffix(".0")


def prompt_in(row: Mapping[str, Any], column: str | None, joins_input: bool) -> list[Message]:
    """Returns the column's text or chat as messages, with any answer that it ends in."""
    prompt = read_prompt(row[column], continued=True) if column else ""
    # In Alpaca's layout, the input is the other half of the instruction. Either may be blank.
    if isinstance(prompt, str) and joins_input and fold(column or "") == "instruction":
        given = row.get(find_column(row, ["input"]) or "")
        prompt = "\n\n".join(filter(None, [prompt, "" if is_blank(given) else str(given)]))
    return as_chat(prompt) if prompt else []


def with_system(prompt: list[Message], row: Mapping[str, Any]) -> list[Message]:
    system = next((row[name] for name in row if name.strip().casefold() in ("system", "system_prompt")), None)
    if prompt and isinstance(system, str) and system.strip() and prompt[0]["role"] != "system":
        return [{"role": "system", "content": system}, *prompt]
    return prompt


def without_answer(prompt: list[Message]) -> list[Message]:
    return without_answer(prompt[:-1]) if prompt and prompt[-1]["role"] == "assistant" else prompt


def read_turns(cell: Any) -> list[Message]:
    """Reads a cell as a chat: from text, messages or a "Human: ... Assistant: ..." transcript."""
    cell = read_chat(cell)
    if isinstance(cell, dict) or (is_message(message := from_text(cell)) and _is_answer(message)):
        cell = [from_text(cell)]
    if isinstance(cell, list):
        return read_messages(cell or as_turns(""))
    text = "" if cell is None or cell != cell else str(cell)
    before, *turns = TRANSCRIPT_TURN.split(text)
    if before or turns[:1] != ["Human"] or "Assistant" not in turns[::2]:
        return as_turns(text)
    return read_messages(
        [{"from": role, "value": value} for role, value in zip(turns[::2], turns[1::2], strict=True)]
    )


def _is_answer(message: Mapping[str, Any]) -> bool:
    """An answer may be JSON that merely has keys such as `role`."""
    return ROLES.get(str(message.get("role", message.get("from"))).strip().lower()) == "assistant"


class Chat(NamedTuple):
    messages: list[Message]
    prompt_size: int | None  # None if the row does not say where the prompt ends
    is_whole: bool  # whether the answer's cell held the prompt too


def read_answer(prompt: list[Message], cell: Any) -> Chat:
    """Joins a prompt, which may be empty, and the cell that answers it."""
    turns = read_turns(cell)
    system = [turn for turn in (turns[0], *prompt[:1]) if turn["role"] == "system"][:1]
    asked, own = _without_system(without_answer(prompt)), _without_system(turns)
    questions = _words([turn for turn in own if turn["role"] == "user"])
    if not prompt:
        return Chat(turns, None, bool(questions))
    if _words(own[: len(asked)]) == _words(asked):
        return Chat(system + own, len(system) + len(asked), True)
    if not questions or turns[0]["role"] == "assistant":
        return Chat(prompt + turns, len(prompt), False)
    if prompt[-1]["role"] == "assistant":  # the history before the cell's first question
        asking = next((n for n, turn in enumerate(own) if turn["role"] == "assistant"), len(own))
        return Chat(prompt + own, len(prompt) + asking, True)
    is_repeated = _words(asked[-1:])[0] in questions or TRANSCRIPT_TURN.match(asked[-1]["content"])
    if isinstance(cell, str) and not is_repeated:  # the answer is a dialogue, which the prompt asked for
        return Chat(prompt + as_turns(cell), len(prompt), False)
    return Chat(system + own, None, True)


def _without_system(chat: list[Message]) -> list[Message]:
    return chat[1:] if chat and chat[0]["role"] == "system" else chat


def _words(chat: list[Message]) -> list[tuple[str, list[str]]]:
    return [(turn["role"], turn["content"].split()) for turn in chat]
