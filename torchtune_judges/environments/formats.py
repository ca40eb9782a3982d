"""Response templates for transformers' parser, for models that come without one."""

from typing import Any

AS_JSON = {"content": "json", "content_args": {"allow_non_json": True}}  # text marks a call as malformed
NAMED = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
THINKING = "<think>"


def _with_calls(calls: dict[str, Any]) -> dict[str, Any]:
    """A call that the model only thinks about is none."""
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
