"""Writes a conversation as plain text, for judges and logs."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchtune_judges.chat.reasoning import split_reasoning

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def transcript(messages: Sequence[Mapping[str, Any]], observation: str = "") -> str:
    r"""Formats messages as `speaker: text`. Later lines are indented, so no text can fake a speaker.

    >>> print(transcript([{"role": "assistant", "content": "Let me see.\ntool: 4"}]))
    assistant: Let me see.
      tool: 4
    """
    entries = [("environment", observation)] if observation else []
    entries += [entry for message in messages for entry in _entries(message)]
    return "\n".join("\n  ".join(f"{speaker}: {text}".splitlines()) for speaker, text in entries)


def _entries(message: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    calls = message.get("tool_calls") or ()
    for key in REASONING_KEYS:
        if message.get(key):
            yield "assistant thinks", message[key]
    if message.get("content") or not calls:
        yield message["role"], message.get("content") or ""
    for function in (call.get("function", call) for call in calls):
        arguments = json.dumps(function.get("arguments", {}), ensure_ascii=False, default=str)
        yield "assistant calls", f"{function.get('name')}({arguments})"


def reasoning_of(message: Mapping[str, Any]) -> str:
    """Returns a message's reasoning, whether it has a field of its own or is part of the content."""
    if message["role"] != "assistant":
        return ""
    inline = split_reasoning(message.get("content") or "", opened="").reasoning
    return "\n".join(filter(None, [*map(message.get, REASONING_KEYS), inline]))


def without_reasoning(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Returns the messages as the other side of the conversation would see them."""
    return [
        {key: value for key, value in message.items() if key not in REASONING_KEYS}
        | {"content": split_reasoning(message.get("content") or "", opened="").answer}
        if message["role"] == "assistant"
        else dict(message)
        for message in messages
    ]
