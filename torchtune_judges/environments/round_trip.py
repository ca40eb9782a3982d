"""Chooses how to read a model's tool calls, by rendering awkward ones and parsing them back."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torchtune_judges.environments.calls import Call, CallReader
from torchtune_judges.environments.formats import FORMATS, CallFormat
from torchtune_judges.environments.turns import TurnWriter
from torchtune_judges.errors import InputError

TYPES = {"text": "string", "count": "integer", "share": "number", "flag": "boolean"}
TYPES |= {"items": "array", "record": "object"}
PROPERTIES = {key: {"type": kind, "description": "Any."} for key, kind in TYPES.items()}
SCHEMA = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": PROPERTIES, "required": []},
    },
}
PLAIN = Call("probe", {"text": "word", "count": 3})
# These must come back exactly.
AWKWARD: dict[str, dict[str, Any]] = {
    "no arguments": {},
    "indented text": {"text": "    if x:\n        return 1\n"},
    "quotes and backslashes": {"text": 'it\'s "C:\\new" \u00e9'},
    "a number as text": {"text": "7"},
    "JSON as text": {"text": '{"a": [1]}'},
    "empty text": {"text": "", "count": 0},
    "numbers and truth values": {"count": -3, "share": 0.25, "flag": False},
    "a list": {"items": ["red", "007", 1, True]},
    "a nested object": {"record": {"inner": {"list": [1, "a b"], "text": " x: y, z"}}},
}
TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z_]+\]")


def choose_reader(writer: TurnWriter) -> CallReader:
    """Returns the first reader that passes the round trip: one of ours, or else the model's own."""
    tokenizer, formats = writer.tokenizer.inner, dict(FORMATS)
    if own := getattr(tokenizer, "response_template", None):
        formats["its own response_template"] = CallFormat(own, has_bare_values=_has_bare_values(writer))
    before, written = writer.as_written([PLAIN], SCHEMA)
    failures = []
    for name, call_format in formats.items():
        reader = CallReader(tokenizer, call_format)
        if _is_same(reader.read(written, before, [SCHEMA])[1], [PLAIN]):
            if (failure := next(_failures(reader, writer), None)) is None:
                return reader
            failures.append(f"read as {name}, {failure}")
    cause = "; ".join(failures) or f"it writes one as {written[-200:]!r}, which is in no known format"
    raise InputError(
        f"the tool calls of {tokenizer.name_or_path} cannot be read from its chat template: {cause}. "
        "Give the model a response_template in its tokenizer_config.json that reads them exactly"
    )


def _failures(reader: CallReader, writer: TurnWriter) -> Iterator[str]:
    def read(before: str, written: str) -> list[Call]:
        return reader.read(written, before, [SCHEMA])[1]

    for label, arguments in AWKWARD.items():
        call = Call(PLAIN.name, arguments)
        found = read(*writer.as_written([call], SCHEMA))
        may_be_an_error = reader.format.lacks_escapes and '"' in arguments.get("text", "")
        if _has_another(found, call) if may_be_an_error else not _is_same(found, [call]):
            yield f"a call with {label}, {arguments}, comes back as {[one.arguments for one in found]}"

    # For the rest, an error that the model sees is safe too. Another call is not.
    before, written = writer.as_written([PLAIN], SCHEMA)
    for tag in TAG.finditer(written):
        without_tag = written[: tag.start()] + written[tag.end() :]
        if _has_another(read(before, without_tag), PLAIN):
            yield f"a call that lacks {tag[0]} runs with other arguments"
        call = Call(PLAIN.name, {"text": f"before {tag[0]} after", "count": 3})
        if _has_another(read(*writer.as_written([call], SCHEMA)), call):
            yield f"a call whose text holds {tag[0]} runs with other arguments"


def _has_bare_values(writer: TurnWriter) -> bool:
    number, text = (writer.as_written([Call(PLAIN.name, {"count": one})], SCHEMA) for one in (7, "7"))
    return number == text


def _has_another(found: Sequence[Call], meant: Call) -> bool:
    runs = (call for call in found if call.arguments is not None and call.name == meant.name)
    return any(not _is_same([call], [meant]) for call in runs)


def _is_same(*sides: Sequence[Call]) -> bool:
    """Compares as JSON, since True equals 1 in Python."""
    return len({json.dumps([(c.name, c.arguments) for c in calls], sort_keys=True) for calls in sides}) == 1
