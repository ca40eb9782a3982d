"""Turns a row into a prompt: text, or messages that end with the user's turn."""

import re
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from torchtune_judges.columns import PLACEHOLDER, fill_template, from_text
from torchtune_judges.data.arrow import without_padding
from torchtune_judges.data.reading_rules import CURRENT_RULES, ReadingRules
from torchtune_judges.errors import InputError
from torchtune_judges.records import Message

ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "ai", "bot", "model"), "assistant"),
    **dict.fromkeys(("ipython", "function", "observation"), "tool"),
    **{"human": "user", "developer": "system"},
}
MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
# A list of objects, a list of their JSON, or an object of lists
STORED_CHAT = re.compile(
    r"""\s*+(?=[\[{])(?=.*['"](?:role|from)['"]\s*:)(?=.*['"](?:content|value)['"]\s*:)"""
    r"""(?:\[\s*'?\{.*\}'?\s*\]|\{'\w+': array\(.*\})\s*""",
    re.DOTALL,
)
SCHEMA_VALUES = ("default", "const", "enum", "example", "examples")
# These would change what transformers returns or runs, and not what the template is given.
NOT_FOR_A_ROW = re.compile(r"chat_template|conversation|tokenize.*|return_.*|.*_token")


def is_blank(value: Any) -> bool:
    return value is None or value != value or not str(value).strip()  # pandas writes a missing cell as NaN


def read_chat(value: Any) -> Any:
    """Parses a cell that holds a chat as text into a list. Returns any other cell as is."""
    if not (isinstance(value, str) and STORED_CHAT.fullmatch(value)):
        return value
    if isinstance(items := from_text(value), str):
        raise InputError(f"this looks like a chat, but is neither JSON nor Python: {value[:80]!r}.")
    items = list(map(from_text, items)) if isinstance(items, list) else items
    return items if is_message(items[0] if isinstance(items, list) else items) else value


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and any(keys <= item.keys() for keys in MESSAGE_KEYS)


def read_prompt(
    value: Any, continued: bool = False, rules: ReadingRules = CURRENT_RULES
) -> str | list[Message]:
    """Returns a cell as text or as messages, or "" if it holds no prompt.

    A final assistant turn is removed, unless it is to be `continued`.
    """
    value = read_chat(value) if rules.parses_chats_in_text else value
    if is_message(value) and all(isinstance(column, list) for column in value.values()):
        # `datasets` stores a `Sequence` of objects as an object of lists.
        value = [dict(zip(value, cells, strict=True)) for cells in zip_longest(*value.values())]
    if not isinstance(value, list):
        if isinstance(value, dict | bool | bytes):
            raise InputError(f"a prompt is text or a list of messages, got {repr(value)[:80]}.")
        return "" if is_blank(value) else str(value)
    messages = read_messages(value, rules)
    while messages and messages[-1]["role"] == "assistant" and not continued:
        messages.pop()
    return messages if any(m["role"] == "user" and m["content"].strip() for m in messages) else ""


def read_messages(items: list[Any], rules: ReadingRules = CURRENT_RULES) -> list[Message]:
    """Converts OpenAI or ShareGPT messages to dicts of `role`, `content` and any other fields."""
    messages = []
    # Only a table gives a user's message a field for tool calls.
    is_padded = any(
        is_message(m) and m.get("role") == "user" and m.get("tool_calls", 0) is None for m in items
    )
    for item in items:
        if not is_message(item):
            raise InputError(f"a message needs role and content, or from and value, got {repr(item)[:80]}.")
        role = str(item.get("role", item.get("from"))).strip().lower()
        if role not in ROLES:
            raise InputError(f'unknown role "{role}". Roles: {", ".join(ROLES)}.')
        # In a table, each message has the fields of all the others, as nulls.
        others = {
            key: without_padding(value, is_padded)
            for key, value in item.items()
            if value not in (None, [], "")
        }
        if "tool_calls" in others:
            others["tool_calls"] = _calls(others["tool_calls"])
        kept = others.keys() - {"from", "value", "role", "content"}
        if not rules.keeps_message_fields:
            kept &= {"tool_calls", "tool_call_id"}
        message = {"role": ROLES[role], "content": _text(item.get("content", item.get("value")))}
        messages.append(message | {key: value for key, value in others.items() if key in kept})
    return messages


def _calls(cell: Any) -> list[dict[str, Any]]:
    """Returns calls as a chat template takes them. OpenAI's form has the arguments as JSON text."""
    calls = _unpacked(cell)
    if not isinstance(calls, list) or not all(
        isinstance(one, dict) and isinstance(one.get("function", {}), dict) for one in calls
    ):
        raise InputError(f"tool_calls must be a list of objects, got {repr(cell)[:80]}.")
    return calls


def _unpacked(value: Any) -> Any:
    """Parses the parts of calls or tools that are stored as JSON text. An argument's own text stays text."""
    value = from_text(value)
    if isinstance(value, list):
        return list(map(_unpacked, value))
    if not isinstance(value, dict):
        return value
    parts = {key: _unpacked(value[key]) for key in ("function", "parameters") if key in value}
    if "arguments" in value:
        parts["arguments"] = {} if value["arguments"] == "" else from_text(value["arguments"])
    if isinstance(properties := from_text(value.get("properties")), dict):
        parts["properties"] = {name: _unpacked(schema) for name, schema in properties.items()}
    return value | parts


def _has_padding(schema: Any) -> bool:
    """In a tool's schema, only a value such as a default may be null."""
    items = (
        schema.items() if isinstance(schema, dict) else enumerate(schema if isinstance(schema, list) else ())
    )
    return any(
        key not in ("default", "const") if one is None else key not in SCHEMA_VALUES and _has_padding(one)
        for key, one in items
    )


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        return "".join(part["text"] for part in content)
    raise InputError(f"a message's content must be text, got {repr(content)[:80]}.")


def template_options(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a row's own options for the chat template: its `tools` and its `chat_template_kwargs`."""
    options: dict[str, Any] = {}
    tools, kwargs = _unpacked(columns.get("tools")), from_text(columns.get("chat_template_kwargs"))
    if isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools):
        options["tools"] = without_padding(tools, _has_padding(tools))
    if isinstance(kwargs, dict):
        options |= {str(key): value for key, value in kwargs.items() if value is not None}
    elif not is_blank(kwargs):
        raise InputError(f"chat_template_kwargs must be an object, got {repr(kwargs)[:80]}.")
    if refused := [key for key in options if NOT_FOR_A_ROW.fullmatch(key)]:
        raise InputError(f"a row's chat_template_kwargs may not set {refused[0]}.")
    return options


def apply_template(
    template: str, row: Mapping[str, Any], prompt: str | list[Message], pattern: re.Pattern[str] = PLACEHOLDER
) -> str | list[Message]:
    """Fills in `{prompt}` and the row's columns. In a chat, the template rewrites the last user turn."""
    if isinstance(prompt, str):
        return fill_template(template, {**row, "prompt": prompt}, pattern)
    last = max(index for index, message in enumerate(prompt) if message["role"] == "user")
    content = fill_template(template, {**row, "prompt": prompt[last]["content"]}, pattern)
    return [*prompt[:last], prompt[last] | {"content": content}, *prompt[last + 1 :]]
