"""Reads the tool calls in a model's turn. No text makes it raise, and none gives a call that it lacks."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torchtune_judges.chat.reasoning import CHANNEL_MARKUP, open_thought, split_reasoning
from torchtune_judges.columns import checked_depth
from torchtune_judges.environments.formats import FORMATS, STRAY, CallFormat, parse_python, python_value
from torchtune_judges.environments.spec import Schema
from torchtune_judges.records import Message

UNNAMED = "unknown"
MALFORMED = "The call could not be read. It needs a tool's name, and its arguments as an object."
ONE_AT_A_TIME = "No call was run. Make one call at a time."
# What the parsers raise for text that breaks their rules
UNREADABLE = (ValueError, TypeError, KeyError, SyntaxError, RecursionError, OverflowError, MemoryError)
ARGUMENT_KEYS = {"arguments", "parameters", "args"}
JSON_TYPES: dict[type, set[str]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array", "object"},  # transformers 5.15 describes a bare `list` as an object
    dict: {"object"},
    type(None): {"null"},
}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any] | None  # None if it cannot run
    id: str | None = None
    problem: str = MALFORMED  # what the model is told if so

    @classmethod
    def read(cls, item: Any) -> "Call":
        try:
            function = item["function"] if isinstance(item.get("function"), dict) else item
            # With any other key, the tool would run without something that the model meant it to get.
            keys = function.keys() - {"name", "id", "type"}
            beside = set() if function is item else item.keys() - {"function", "id", "type"}
            if beside or len(keys) > 1 or not keys <= ARGUMENT_KEYS:
                return cls(UNNAMED, None)
            name, arguments = function["name"], function[keys.pop()] if keys else {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            _, arguments = _as_plain_json([item, arguments])
        except (AttributeError, *UNREADABLE):
            return cls(UNNAMED, None)
        if not (name and isinstance(name, str) and isinstance(arguments, dict)) or STRAY in arguments:
            return cls(UNNAMED, None)
        return cls(name, arguments, item["id"] if isinstance(item.get("id"), str) else None)

    def as_field(self) -> dict[str, Any]:
        """Returns the call as an entry of a message's `tool_calls`."""
        function = {"name": self.name, "arguments": self.arguments or {}}
        return {"type": "function", "function": function, **({"id": self.id} if self.id else {})}


@dataclass(frozen=True)
class CallReader:
    tokenizer: Any  # a transformers tokenizer
    format: CallFormat

    def read(self, written: str, before: str, schemas: list[Schema]) -> tuple[Message, list[Call]]:
        """Parses a turn. `written` has special tokens but no stop token, and follows the text `before`."""
        reasoning = ""
        if self.format in FORMATS.values():  # a model's own template finds the turn's start and its thought
            if "reasoning_content" not in self.format.template["fields"]:
                reasoning, written = split_reasoning(written, open_thought(before))
            before = ""
        try:
            parsed = self.tokenizer.parse_response(written, self.format.template, prefix=before)
        except UNREADABLE:
            parsed = {"tool_calls": [None]}
        found = _as_list(parsed.pop("tool_calls", []))
        calls = [self._typed(Call.read(item), schemas) for region in found for item in self._items(region)]
        texts = {key: _as_text(value) for key, value in ({"reasoning_content": reasoning} | parsed).items()}
        message = {"role": "assistant", "content": ""} | {key: text for key, text in texts.items() if text}
        return message | {"tool_calls": [call.as_field() for call in calls]}, calls

    def _items(self, region: Any) -> list[Any]:
        """Returns the calls between one pair of markers. If there is none, that is a malformed one."""
        try:
            return (self.format.parse or _as_list)(region) or [None]
        except UNREADABLE:
            return [None]

    def _typed(self, call: Call, schemas: list[Schema]) -> Call:
        functions = {schema["function"]["name"]: schema["function"] for schema in schemas}
        if call.arguments is None or call.name not in functions:
            return call
        declared = functions[call.name].get("parameters", {}).get("properties", {})
        arguments = dict(call.arguments)
        for key in (key for key, value in arguments.items() if isinstance(value, str) and key in declared):
            types, is_bare = _types(declared[key]), self.format.has_bare_values
            arguments[key] = value = _cast(arguments[key], types, is_bare)
            if is_bare and isinstance(value, str) and types and "string" not in types:
                return Call(
                    call.name, None, problem=f"{MALFORMED} {key} must be: {' or '.join(sorted(types))}."
                )
        return replace(call, arguments=arguments)


def _cast(text: str, types: set[str], is_bare: bool) -> Any:
    """Reads text as the JSON or Python value that it spells, where the tool takes such a value.

    Text in quotes stays text if the tool takes text. Empty `types` mean that it takes anything.
    """
    if types == {"string"} or (not is_bare and (not types or "string" in types)):
        return text
    with suppress(*UNREADABLE):
        value = _as_plain_json(_literal(text.strip()))
        if isinstance(value, float) and "number" not in types and "integer" in types and abs(value) < 2**53:
            value = int(value) if value.is_integer() else value
        if not types or JSON_TYPES[type(value)] & types:
            return value
    return text


def _literal(text: str) -> Any:
    """Parses JSON, or Python's way to print the same. Python would also read `1,000` or `12 # Main St`."""
    with suppress(ValueError):
        return json.loads(text)
    if text not in ("True", "False", "None") and text[:1] + text[-1:] not in ("[]", "{}", "()"):
        raise ValueError("not a literal")
    [expression] = parse_python(text)
    return python_value(expression)


def _types(schema: Mapping[str, Any]) -> set[str]:
    choices = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    types = {*_as_list(schema.get("type", [])), *(name for choice in choices for name in _types(choice))}
    return types | {"null"} if types and schema.get("nullable") else types


def _as_plain_json(value: Any) -> Any:
    """Raises unless logs and judges can hold it: no NaN, no unpaired surrogate, no deep nesting."""
    return json.loads(json.dumps(checked_depth(value), allow_nan=False, ensure_ascii=False).encode())


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_text(pieces: Any) -> str:
    texts = (CHANNEL_MARKUP.sub("", piece).strip() for piece in _as_list(pieces) if isinstance(piece, str))
    return "\n".join(filter(None, texts))
