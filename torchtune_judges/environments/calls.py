"""Parses the tool calls in the model's output, in any of the known formats. No output makes it raise."""

import json
from dataclasses import dataclass
from typing import Any

from torchtune_judges.columns import checked_depth
from torchtune_judges.environments.spec import Schema
from torchtune_judges.errors import InputError
from torchtune_judges.records import Message

AS_JSON = {"content": "json", "content_args": {"allow_non_json": True}}  # text marks a call as malformed
NAMED = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
THINKING = "<think>"

UNNAMED = "unknown"
MALFORMED = "The call could not be read. It needs a tool's name, and its arguments as an object."
# What the parser raises for text that breaks a template's rules
UNREADABLE = (ValueError, TypeError, KeyError, RecursionError, OverflowError)


def _with_calls(calls: dict[str, Any]) -> dict[str, Any]:
    """Builds a response template with this tool-call field. Calls inside `<think>` do not count."""
    thoughts = {"open": THINKING, "close": "</think>"}
    return {
        "start_anchor_pattern": r"\A",
        "fields": {"reasoning_content": thoughts, "tool_calls": {"repeats": True, **calls}, "content": {}},
    }


FORMATS = {
    # <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
    "Hermes": _with_calls(
        {"open": "<tool_call>", "close": "</tool_call>", **AS_JSON, "transform": {"function": "{content}"}}
    ),
    # {"name": "f", "parameters": {"x": 1}}, as the whole turn
    "Llama 3": _with_calls({"open_pattern": r'<\|python_tag\|>|\A\s*(?=\{\s*"(?:name|type)")', **AS_JSON}),
    # [TOOL_CALLS]f[ARGS]{"x": 1}
    "Mistral": _with_calls(
        {
            "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[]*+)(?:\[CALL_ID\]\w*+)?(?:\[ARGS\])?",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            **AS_JSON,
            **NAMED,
        }
    ),
    # [TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]
    "Mistral 7B": _with_calls({"open": "[TOOL_CALLS]", **AS_JSON}),
    # <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
    "Qwen3.5": _with_calls(
        {
            "open_pattern": r"<tool_call>\s*+(?:<function=(?P<name>[^>]*+)>|(?P<name>))",
            "close": "</tool_call>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^<>]*+)>\n?(?P<value>.*?)\n?</parameter>"},
            **NAMED,
        }
    ),
}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any] | None  # None if it is malformed
    id: str | None = None

    @classmethod
    def read(cls, item: Any) -> "Call":
        try:
            function = item["function"] if isinstance(item.get("function"), dict) else item
            name, arguments = function["name"], function.get("arguments", function.get("parameters", {}))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            # Logs and judges must be able to hold it: no NaN, no unpaired surrogate, no deep nesting.
            json.dumps(
                checked_depth({"call": item, "as": arguments}), allow_nan=False, ensure_ascii=False
            ).encode()
        except (AttributeError, *UNREADABLE):
            return cls(UNNAMED, None)
        if not (name and isinstance(name, str) and isinstance(arguments, dict)):
            return cls(UNNAMED, None)
        return cls(name, arguments, item["id"] if isinstance(item.get("id"), str) else None)

    def as_field(self) -> dict[str, Any]:
        """Returns the call as an entry of a message's `tool_calls`."""
        function = {"name": self.name, "arguments": self.arguments or {}}
        return {"type": "function", "function": function, **({"id": self.id} if self.id else {})}


@dataclass(frozen=True)
class CallReader:
    tokenizer: Any  # a transformers tokenizer
    template: dict[str, Any]

    @classmethod
    def choose(cls, tokenizer: Any, written: str, before: str, call: Call, schema: Schema) -> "CallReader":
        """Returns the first reader that parses `call` back from `written`, the template's rendering."""
        for template in filter(None, [getattr(tokenizer, "response_template", None), *FORMATS.values()]):
            reader = cls(tokenizer, template)
            _, calls = reader.read(written, before, [schema])
            if [(one.name, one.arguments) for one in calls] == [(call.name, call.arguments)]:
                return reader
        raise InputError(
            f"environment: this model's tool calls cannot be read. Its chat template writes one as "
            f"{written[-200:]!r}, which is in none of the known formats ({', '.join(FORMATS)}). Give the "
            "model a response_template in its tokenizer_config.json."
        )

    def read(self, written: str, before: str, schemas: list[Schema]) -> tuple[Message, list[Call]]:
        """Parses a turn. `written` has special tokens but no stop token, and follows the text `before`."""
        if self.template in FORMATS.values():
            before = THINKING if before.rstrip().endswith(THINKING) else ""
        try:
            parsed = self.tokenizer.parse_response(written, self.template, prefix=before, tools=schemas)
        except UNREADABLE:
            parsed = {"tool_calls": [None]}
        found = parsed.get("tool_calls") or []
        groups = found if isinstance(found, list) else [found]
        calls = [Call.read(item) for one in groups for item in (one if isinstance(one, list) else [one])]
        texts = {key: value for key, value in parsed.items() if isinstance(value, str)}
        message = {"role": "assistant", "content": "", **texts}
        return message | {"tool_calls": [call.as_field() for call in calls]}, calls
