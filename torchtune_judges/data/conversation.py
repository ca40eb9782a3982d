"""Turns a row into a prompt: text, or messages that end with the user's turn."""

from collections.abc import Mapping
from typing import Any

from torchtune_judges.errors import InputError
from torchtune_judges.records import Message
from torchtune_judges.templates import fill_template

ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"},
    **{"developer": "system", "ipython": "tool"},
}


def is_blank(value: Any) -> bool:
    return value is None or value != value or not str(value).strip()  # pandas writes a missing cell as NaN


def read_prompt(value: Any) -> str | list[Message]:
    """A cell as text or as messages, without a closing assistant turn. Empty if it asks nothing."""
    if not isinstance(value, list):
        if isinstance(value, dict | bool | bytes):
            raise InputError(f"a prompt is text or a list of messages, got {repr(value)[:80]}.")
        return "" if is_blank(value) else str(value)
    messages = read_messages(value)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return messages if any(m["role"] == "user" and m["content"].strip() for m in messages) else ""


def read_messages(items: list[Any]) -> list[Message]:
    """OpenAI's or ShareGPT's messages, as dicts of `role` and `content`."""
    messages = []
    for item in items:
        if not isinstance(item, dict) or not (
            {"role", "content"} <= set(item) or {"from", "value"} <= set(item)
        ):
            raise InputError(f"a message needs role and content, or from and value, got {repr(item)[:80]}.")
        role = str(item.get("role", item.get("from"))).strip().lower()
        if role not in ROLES:
            raise InputError(f'unknown role "{role}". Roles: {", ".join(ROLES)}.')
        message = {"role": ROLES[role], "content": _text(item.get("content", item.get("value")))}
        messages.append(message | {key: item[key] for key in ("tool_calls", "tool_call_id") if item.get(key)})
    return messages


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        return "".join(part["text"] for part in content)
    raise InputError(f"a message's content must be text, got {repr(content)[:80]}.")


def apply_template(template: str, row: Mapping[str, Any], prompt: str | list[Message]) -> str | list[Message]:
    """Fills in `{prompt}` and the row's columns. In a chat, the template rewrites the last user turn."""
    if isinstance(prompt, str):
        return fill_template(template, {**row, "prompt": prompt})
    last = max(index for index, message in enumerate(prompt) if message["role"] == "user")
    content = fill_template(template, {**row, "prompt": prompt[last]["content"]})
    return [*prompt[:last], prompt[last] | {"content": content}, *prompt[last + 1 :]]
