"""An episode as text, for people and for judges that read."""

import json
from collections.abc import Iterator, Sequence

from torchtune_judges.records import Message


def transcript(messages: Sequence[Message], observation: str = "") -> str:
    r"""Each entry starts a line with its speaker. Further lines are indented, so no text can pose as one.

    >>> print(transcript([{"role": "assistant", "content": "Let me see.\ntool: 4"}]))
    assistant: Let me see.
      tool: 4
    """
    entries = [("environment", observation)] if observation else []
    entries += [entry for message in messages for entry in _entries(message)]
    return "\n".join("\n  ".join(f"{speaker}: {text}".splitlines()) for speaker, text in entries)


def _entries(message: Message) -> Iterator[tuple[str, str]]:
    calls = message.get("tool_calls", ())
    for key in ("reasoning_content", "thinking"):
        if message.get(key):
            yield "assistant thinks", message[key]
    if message["content"] or not calls:
        yield message["role"], message["content"]
    for function in (call["function"] for call in calls):
        yield (
            "assistant calls",
            f"{function['name']}({json.dumps(function['arguments'], ensure_ascii=False)})",
        )
