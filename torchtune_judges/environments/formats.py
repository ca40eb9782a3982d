"""Each family's syntax for tool calls, as a response template for transformers' parser.

The templates are strict. Whatever starts like a call is one, and if the rest is wrong it is malformed. Their
patterns are in the dialect of the `regex` package, where `x(*SKIP)(*FAIL)` steps over x.
"""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torchtune_judges.chat.reasoning import HARMONY, INKLING, MUSE, Thought

STRAY = ""  # the name of the argument that holds whatever stood between a call's tags
JSON_STRING = r'"(?:[^"\\]|\\.)*+"?'
PYTHON_STRING = "|".join(rf"{q}(?:(?!{q})[^\\]|\\.)*+(?:{q})?" for q in ('"""', "'''", '"', "'"))
JSON_CONSTANTS = {"true": True, "false": False, "null": None}
AS_NAMED = {"transform": {"name": "{name}", "arguments": "{content}"}}


@dataclass(frozen=True)
class CallFormat:
    template: dict[str, Any]
    has_bare_values: bool = False  # 3 and "3" are written alike, so the tool's schema tells them apart
    parse: Callable[[str], list[dict[str, Any]]] | None = None  # for a syntax that the template only finds
    lacks_escapes: bool = False  # so text with a backslash, or its own quote, cannot be passed


def parse_python(text: str) -> list[ast.expr | None]:
    """Returns each line's expression. Python would join 'O' 'Neil', where a model means something else."""
    strings = list(re.finditer(PYTHON_STRING, text, re.DOTALL))
    if any(not text[left.end() : right.start()].strip() for left, right in pairwise(strings)):
        raise ValueError("two strings are adjacent")
    return [line.value if isinstance(line, ast.Expr) else None for line in ast.parse(text).body]


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, name: ast.Name) -> ast.Constant:
        return ast.Constant(JSON_CONSTANTS[name.id])


def python_value(node: Any) -> Any:
    """Evaluates a Python literal, in which JSON's true, false and null may stand too."""
    return ast.literal_eval(_JsonConstants().visit(node))


def python_calls(text: str) -> list[dict[str, Any]]:
    """Parses `[f(x=1), g()]`, or one call on each line. It runs nothing."""
    lines = parse_python(text)
    calls = []
    for node in (one for line in lines for one in (line.elts if isinstance(line, ast.List) else [line])):
        if not isinstance(node, ast.Call) or node.args:
            raise ValueError("not a call with keyword arguments")
        arguments = {one.arg: python_value(one.value) for one in node.keywords if one.arg}
        if len(arguments) != len(node.keywords):
            raise ValueError("an argument is repeated, or has no name")
        calls.append({"name": ast.unparse(node.func), "arguments": arguments})
    return calls


def _unescaped_python_calls(text: str) -> list[dict[str, Any]]:
    """Parses calls whose text arguments are written as they are, line breaks included."""

    def escaped(string: re.Match[str]) -> str:
        if "\\" in string[0] and text[max(0, string.start() - 9) : string.start()].rstrip().endswith("="):
            raise ValueError("Python would read it otherwise than the chat template means it")
        return string[0].replace("\n", "\\n").replace("\r", "\\r")

    return python_calls(re.sub(PYTHON_STRING, escaped, text, flags=re.DOTALL))


def _template(
    opening: str, closing: str, skip: str, channel: Thought | None, **parsing: Any
) -> dict[str, Any]:
    """Builds a response template. A call ends at the first `closing` that is not inside a `skip`.

    `channel` is for a family whose reasoning is a message among the calls. Any other is split off beforehand.
    """
    closing = rf"(?:{skip})(*SKIP)(*FAIL)|{closing}" if skip else closing
    fields = {"tool_calls": {"open_pattern": opening, "close_pattern": closing, **parsing}, "content": {}}
    if channel is not None:
        fields["reasoning_content"] = {"open_pattern": channel.opening, "close_pattern": channel.closing}
    return {
        "start_anchor_pattern": r"\A",
        "fields": {name: {**one, "repeats": True} for name, one in fields.items()},
    }


def _json(
    opening: str, closing: str, channel: Thought | None = None, string: str = JSON_STRING, **dialect: Any
) -> CallFormat:
    """A call is a JSON object. If `opening` captures a name, the object holds only the arguments."""
    parsing = {"content": "json", "content_args": {"allow_non_json": True, **dialect}}
    naming = AS_NAMED if "(?P<name>" in opening else {}
    return CallFormat(_template(opening, closing, string, channel, **parsing, **naming))


def _tags(
    marker: str,
    opening: str,
    closing: str,
    argument: tuple[str, str, str],
    channel: Thought | None = None,
    **typing: Any,
) -> CallFormat:
    """Each argument is in tags. `argument` has the patterns before its name, before its value and after.

    `marker` starts a call. Unless it is part of an `opening` with a `closing` to come, the call has no name.
    """
    start, middle, end = argument
    closing = rf"(?:{closing})(?!\s*{start})"  # an argument after the end would be lost
    # A value that holds an argument's tag cannot be told from a call that has lost one.
    value = rf"(?:(?!{start}|<arg_value>|{end}).)*+"
    whole = rf"{start}(?P<key>[\w.-]++){middle}(?P<value>{value}){end}"
    not_repeated = rf"(?!.*{start}(?P=key)(?![\w.-]))"
    anything_else = rf"(?P<key>{STRAY})(?P<value>\S.*)"
    template = _template(
        rf"{opening}(?=.*?(?:{closing}))|{marker}(?P<name>)",
        closing,
        re.sub(r"\?P<\w+>", "", whole),  # a closing pattern may capture nothing
        channel,
        content="xml-inline",
        content_args={"tag_pattern": f"{whole}{not_repeated}|{anything_else}", **typing},
        **AS_NAMED,
    )
    return CallFormat(template, has_bare_values=not typing)


def _python(opening: str, closing: str, lacks_escapes: bool = False) -> CallFormat:
    template = _template(re.escape(opening), re.escape(closing), PYTHON_STRING, None)
    parse = _unescaped_python_calls if lacks_escapes else python_calls
    return CallFormat(template, parse=parse, lacks_escapes=lacks_escapes)


def _deepseek(*words: str) -> str:
    return "<\uff5c" + "\u2581".join(["tool", *words]) + "\uff5c>"


DSML = "\uff5cDSML\uff5c ?"
LFM2_TAGS = ("<|tool_call_start|>", "<|tool_call_end|>")

FORMATS = {
    # <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
    "Hermes": _json("<tool_call>", "</tool_call>"),
    # {"name": "f", "parameters": {"x": 1}}, as the whole turn
    "Llama 3": _json(
        r'<\|python_tag\|>|\A\s*+(?=<function=|\{\s*"(?:name|type|parameters)")'
        r"(?=.*(?:parameters|arguments|function))",
        r"\Z",
        string="",
    ),
    # [TOOL_CALLS]f[ARGS]{"x": 1}
    "Mistral": _json(
        r"\[TOOL_CALLS\]\s*+(?P<name>[^\[]*+)(?:\[CALL_ID\]\w*+)?(?:\[ARGS\])?",
        r"(?=\[TOOL_CALLS\])",
    ),
    # [TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]
    "Mistral 7B": _json(r"\[TOOL_CALLS\]", r"\Z", string=""),
    # <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
    "Qwen3.5": _tags(
        "<tool_call>",
        r"(?:<tool_call>\s*+|(?<![^\n]))<function=(?P<name>[^<>]*+)>",  # Qwen3-Coder omits the first tag
        r"</function>(?:\s*+</tool_call>)?|</tool_call>",
        ("<parameter=", r">\n?", r"\n?</parameter>"),
    ),
    # <tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>
    "GLM": _tags(
        "<tool_call>",
        r"<tool_call>\s*+(?P<name>[\w.-]*+)",
        "</tool_call>",
        ("<arg_key>", r"</arg_key>\s*+<arg_value>", "</arg_value>"),
    ),
    # <|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|>
    "Gemma 4": _json(
        r"<\|tool_call>(?:call:(?P<name>[\w.-]*+)|(?P<name>))",
        r"<tool_call\|>",
        string=r'<\|"\|>.*?(?:<\|"\|>|\Z)',
        unquoted_keys=True,
        string_delims=[['<|"|>', '<|"|>']],
    ),
    # to=functions.f<|channel|>commentary json<|message|>{"x": 1}, where the channel may also come first
    "gpt-oss": _json(
        r"(?:\A|<\|start\|>assistant|<\|channel\|>\w*+(?: ?<\|constrain\|>\w*+| json)?)\s*+"
        r"to=(?:functions\.)?(?P<name>[^\s<]*+)(?:(?:[^<]|<\|channel\|>|<\|constrain\|>)*+<\|message\|>)?",
        r"<\|(?:call|end)\|>",
        HARMONY,
    ),
    # Between DeepSeek's tokens: f, then {"x": 1}. V3 writes "function" first, and fences the JSON.
    "DeepSeek V3": _json(
        rf"(?:{_deepseek('calls', 'begin')}\s*+)?{_deepseek('call', 'begin')}"
        rf"(?:function{_deepseek('sep')}(?P<name>[\w.-]++)\s*+```json|(?P<name>[\w.-]*+)(?:{_deepseek('sep')})?)",
        rf"(?:```\s*+)?{_deepseek('call', 'end')}(?:\s*+{_deepseek('calls', 'end')})?",
    ),
    # <DSML invoke name="f"><DSML parameter name="x" string="false">1</DSML parameter></DSML invoke>
    "DeepSeek V4": _tags(
        f"<{DSML}",
        rf'(?:<{DSML}\w*calls>\s*+)?<{DSML}invoke name="(?P<name>[^"<>]*+)">',
        rf"</{DSML}invoke>(?:\s*+</{DSML}\w*calls>)?",
        (rf'<{DSML}parameter name="', '" string="(?P<string>true|false)">', rf"</{DSML}parameter>"),
        value_parser_by={"group": "string", "parsers": {"false": {"name": "json"}}},
    ),
    # <|tool_call_start|>[f(x=1)]<|tool_call_end|>
    "LFM2": _python(*LFM2_TAGS),
    "LFM2 without escapes": _python(*LFM2_TAGS, lacks_escapes=True),
    # <function_calls>f(x=1)</function_calls>
    "OLMo 3": _python("<function_calls>", "</function_calls>"),
    # <atem:invoke name="f"><atem:parameter name="x">1</atem:parameter></atem:invoke>
    "Muse": _tags(
        "<atem:",
        r"(?:to=[\w.-]*+<\|message\|>)?(?:<atem:function_calls>\s*+)?"
        r'<atem:invoke name="(?P<name>[^"<>]*+)">',
        r"</atem:invoke>(?:\s*+</atem:function_calls>)?",
        ('<atem:parameter name="', '">', "</atem:parameter>"),
        MUSE,
    ),
    # f<|content_invoke_tool_json|>{"name": "f", "args": {"x": 1}}<|end_message|>
    "Inkling": _json(
        r"(?:(?:\A|<\|message_model\|>)[\w.-]*+)?<\|content_invoke_tool_json\|>",
        r"<\|end_message\|>",
        INKLING,
    ),
}
