"""Each family's syntax for tool calls, as a response template for transformers' parser.

The templates are strict. Whatever starts like a call is one, and if the rest is wrong it is malformed. Their
patterns are in the dialect of the `regex` package, where `x(*SKIP)(*FAIL)` steps over x.
"""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchtune_judges.chat.reasoning import GEMMA, HARMONY, INKLING, MISTRAL, MUSE, THINK, Thought

STRAY = ""  # the name of the argument that holds whatever stood between a call's tags
JSON_STRING = r'"(?:[^"\\]|\\.)*+"?'
PYTHON_STRING = rf"{JSON_STRING}|'(?:[^'\\]|\\.)*+'?"
# An argument whose text has no escapes. It ends at the quote before the next argument, or the call's end.
UNESCAPED_STRING = re.compile(
    rf"""(?<==)(['"])(.*?)\1(?=, \w+=|\)(?:\]\Z|, [\w.]+\())|{PYTHON_STRING}""", re.DOTALL
)
JSON_CONSTANTS = {"true": True, "false": False, "null": None}
AS_NAMED = {"transform": {"name": "{name}", "arguments": "{content}"}}


@dataclass(frozen=True)
class CallFormat:
    template: dict[str, Any]
    has_bare_values: bool = False  # 3 and "3" are written alike, so the tool's schema tells them apart
    parse: Callable[[str], list[dict[str, Any]]] | None = None  # for a syntax that the template only finds


def python_value(node: ast.expr) -> Any:
    """Evaluates a Python literal, in which JSON's true, false and null may stand too."""

    class Constants(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.Constant:
            return ast.Constant(JSON_CONSTANTS[name.id])

    return ast.literal_eval(Constants().visit(node))


def python_calls(text: str) -> list[dict[str, Any]]:
    """Parses `[f(x=1), g()]`, or one call on each line. It runs nothing."""
    lines = [
        getattr(line, "value", None) if isinstance(line, ast.Expr) else None for line in ast.parse(text).body
    ]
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
    return python_calls(UNESCAPED_STRING.sub(lambda found: repr(found[2]) if found[1] else found[0], text))


def _template(opening: str, closing: str, skip: str, thought: Thought, **parsing: Any) -> dict[str, Any]:
    """Builds a response template. A call ends at the first `closing` that is not inside a `skip`."""
    closing = rf"(?:{skip})(*SKIP)(*FAIL)|{closing}" if skip else closing
    return {
        "start_anchor_pattern": r"\A",
        "fields": {
            "reasoning_content": {"open": thought.opening, "close": thought.closing, "repeats": True},
            "tool_calls": {"open_pattern": opening, "close_pattern": closing, "repeats": True, **parsing},
            "content": {"repeats": True},
        },
    }


def _json(
    opening: str, closing: str, thought: Thought = THINK, string: str = JSON_STRING, **dialect: Any
) -> CallFormat:
    """A call is a JSON object. If `opening` captures a name, the object holds only the arguments."""
    parsing = {"content": "json", "content_args": {"allow_non_json": True, **dialect}}
    naming = AS_NAMED if "(?P<name>" in opening else {}
    return CallFormat(_template(opening, closing, string, thought, **parsing, **naming))


def _tags(
    opening: str, closing: str, argument: tuple[str, str, str], thought: Thought = THINK, **typing: Any
) -> CallFormat:
    """Each argument is in tags. `argument` has the patterns before its name, before its value and after."""
    start, middle, end = argument
    # A value that holds an argument's tag cannot be told from a call that has lost one.
    value = rf"(?:(?!{start}|<arg_value>|{end}).)*+"
    once = rf"(?!.*{start}(?P=key)(?![\w.-]))"
    pattern = (
        rf"{start}(?P<key>[\w.-]++){middle}(?P<value>{value}){end}{once}|(?P<key>{STRAY})(?P<value>\S.*)"
    )
    skip = rf"{start}[\w.-]++{middle.replace('?P<string>', '')}{value}{end}"
    parsing = {"content": "xml-inline", "content_args": {"tag_pattern": pattern, **typing}, **AS_NAMED}
    return CallFormat(_template(opening, closing, skip, thought, **parsing), has_bare_values=not typing)


def _python(tags: tuple[str, str], string: str, parse: Callable[[str], list[dict[str, Any]]]) -> CallFormat:
    opening, closing = map(re.escape, tags)
    return CallFormat(_template(opening, closing, string, THINK), parse=parse)


def _deepseek(*words: str) -> str:
    return "<\uff5c" + "\u2581".join(["tool", *words]) + "\uff5c>"


DSML = "\uff5cDSML\uff5c ?"
LFM2_TAGS = ("<|tool_call_start|>", "<|tool_call_end|>")

# In each opening, the empty name catches a call whose start is wrong.
FORMATS = {
    # <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
    "Hermes": _json("<tool_call>", "</tool_call>"),
    # {"name": "f", "parameters": {"x": 1}}, as the whole turn
    "Llama 3": _json(r'<\|python_tag\|>|\A\s*(?=\{\s*"(?:name|type)")', r"\Z", string=""),
    # [TOOL_CALLS]f[ARGS]{"x": 1}
    "Mistral": _json(
        r"\[TOOL_CALLS\]\s*+(?P<name>[^\[]*+)(?:\[CALL_ID\]\w*+)?(?:\[ARGS\])?",
        r"(?=\[TOOL_CALLS\])",
        MISTRAL,
    ),
    # [TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]
    "Mistral 7B": _json(r"\[TOOL_CALLS\]", r"\Z", MISTRAL, string=""),
    # <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
    "Qwen3.5": _tags(
        r"<tool_call>\s*+(?:<function=(?P<name>[^<>]*+)>|(?P<name>))",
        r"(?:</function>\s*+)?</tool_call>|</function>\s*+\Z",
        ("<parameter=", r">\n?", r"\n?</parameter>"),
    ),
    # <tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>
    "GLM": _tags(
        r"<tool_call>\s*+(?P<name>[\w.-]*+)",
        "</tool_call>",
        ("<arg_key>", r"</arg_key>\s*+<arg_value>", "</arg_value>"),
    ),
    # <|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|>
    "Gemma 4": _json(
        r"<\|tool_call>(?:call:(?P<name>[\w.-]*+)|(?P<name>))",
        r"<tool_call\|>",
        GEMMA,
        string=r'<\|"\|>.*?(?:<\|"\|>|\Z)',
        unquoted_keys=True,
        string_delims=[['<|"|>', '<|"|>']],
    ),
    # to=functions.f<|channel|>commentary json<|message|>{"x": 1}, where the channel may also come first
    "gpt-oss": _json(
        r"(?:\A|<\|start\|>assistant|<\|channel\|>\w*+(?: ?<\|constrain\|>\w*+)?)\s*+to=(?:functions\.)?"
        r"(?P<name>[^\s<]*+)(?:(?:[^<]|<\|channel\|>|<\|constrain\|>)*+<\|message\|>)?",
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
        rf'(?:<{DSML}\w*calls>\s*+)?<{DSML}invoke name="(?P<name>[^"<>]*+)">|<{DSML}(?P<name>)',
        rf"</{DSML}invoke>(?:\s*+</{DSML}\w*calls>)?",
        (rf'<{DSML}parameter name="', '" string="(?P<string>true|false)">', rf"</{DSML}parameter>"),
        value_parser_by={"group": "string", "parsers": {"false": {"name": "json"}}},
    ),
    # <|tool_call_start|>[f(x=1)]<|tool_call_end|>
    "LFM2": _python(LFM2_TAGS, PYTHON_STRING, python_calls),
    "LFM2 without escapes": _python(LFM2_TAGS, "", _unescaped_python_calls),
    # <function_calls>f(x=1)</function_calls>
    "OLMo 3": _python(("<function_calls>", "</function_calls>"), PYTHON_STRING, python_calls),
    # <atem:invoke name="f"><atem:parameter name="x">1</atem:parameter></atem:invoke>
    "Muse": _tags(
        r"(?:to=[\w.-]*+<\|message\|>)?(?:<atem:function_calls>\s*+)?"
        r'<atem:invoke name="(?P<name>[^"<>]*+)">|<atem:(?P<name>)',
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
