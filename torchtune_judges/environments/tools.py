"""Runs one turn's tool calls, and defines `calculate`. Any error becomes a result for the model to read."""

import ast
import copy
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from decimal import Context, Decimal
from fractions import Fraction
from time import monotonic
from typing import Any

from torchtune_judges.concurrency.event_loop import await_if_needed
from torchtune_judges.config.blocks import EnvironmentConfig
from torchtune_judges.environments.calls import MALFORMED, ONE_AT_A_TIME, Call
from torchtune_judges.environments.threads import in_thread
from torchtune_judges.redaction import redact

Tools = Mapping[str, Callable[..., Any]]
CUT = "\n[The rest is cut off.]"
ERROR_START, NO_SUCH_TOOL = "{'error': ", "There is no tool"
# Prefixes of the error results that are the model's fault, not a tool's
MODEL_ERRORS = tuple(str({"error": cause})[:-2][:30] for cause in (MALFORMED, ONE_AT_A_TIME, NO_SUCH_TOOL))

MAX_CHARACTERS = 500
MAX_BITS = 1024  # of any numerator or denominator
DIGITS = 12
OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
ONLY_ARITHMETIC = "Use only numbers, brackets and + - * / // % **."


@dataclass(frozen=True)
class Result:
    text: str
    is_error: bool = False

    @classmethod
    def error(cls, cause: str) -> "Result":
        return cls(str({"error": redact(cause)}), is_error=True)  # as in TRL


def run_calls(
    calls: Sequence[Call], functions: Tools, methods: Tools, cfg: EnvironmentConfig
) -> list[Result]:
    """Runs the calls concurrently. An environment's synchronous methods share state, so they run in order."""
    tools, started = {**functions, **methods}, []
    for call in calls:
        future = in_thread(lambda call=call: _run(call, tools, cfg.timeout_seconds))  # type: ignore[misc]
        started.append((future, monotonic() + cfg.timeout_seconds))
        if call.name in methods and not inspect.iscoroutinefunction(methods[call.name]):
            wait([future], cfg.timeout_seconds)
    results = (_within(future, deadline, cfg.timeout_seconds) for future, deadline in started)
    return [Result(sanitize_for_model(one.text, cfg.max_result_characters), one.is_error) for one in results]


def _run(call: Call, tools: Tools, timeout: float) -> Result:
    if call.arguments is None:
        return Result.error(call.problem)
    if call.name not in tools:
        return Result.error(f"{NO_SUCH_TOOL} {call.name}. The tools are: {', '.join(tools)}.")
    # A little longer than the caller waits, so that it is always the caller who reports a time-out.
    return Result(as_text(await_if_needed(tools[call.name](**copy.deepcopy(call.arguments)), timeout + 0.5)))


def _within(future: Future[Result], deadline: float, timeout: float) -> Result:
    if not wait([future], max(0, deadline - monotonic())).done:
        return Result.error(f"The tool did not answer within {timeout:g} seconds.")
    if (error := future.exception()) is not None:
        return Result.error(str(error) or type(error).__name__)
    return future.result()


def as_text(value: Any) -> str:
    """Converts a result to text. As in TRL, it may be a list of parts: {"type": "text", "text": "..."}."""
    parts = value if isinstance(value, list) else []
    if parts and all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        return "".join(str(part.get("text", "")) for part in parts)
    return str(value)


def sanitize_for_model(text: str, most: int | None = None) -> str:
    """Redacts and truncates text for the model, and replaces unpaired surrogates, which break tokenizers."""
    text = redact(text)
    text = text if most is None or len(text) <= most else text[:most] + CUT
    return text.encode(errors="replace").decode()


def calculate(expression: str) -> str:
    """Evaluates an arithmetic expression.

    Args:
        expression: The expression, such as (2 + 3) * 4.
    """
    text = str(expression).strip()
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"An expression may have at most {MAX_CHARACTERS} characters.")
    try:
        value = _value(ast.parse(text, mode="eval").body, text)
    except (SyntaxError, RecursionError):
        raise ValueError(ONLY_ARITHMETIC) from None
    except ZeroDivisionError:
        raise ValueError("It divides by zero.") from None
    return str(value) if value.denominator == 1 else _as_decimal(value)


def _as_decimal(value: Fraction) -> str:
    """Formats a fraction exactly if its decimals terminate, and otherwise to at least six places."""
    ends = 10**MAX_BITS % value.denominator == 0
    digits = 2 * MAX_BITS if ends else max(DIGITS, len(str(abs(int(value)))) + 6)
    return format(Context(prec=digits).divide(Decimal(value.numerator), Decimal(value.denominator)), "f")


def _value(node: ast.expr, text: str) -> Fraction:
    """Evaluates a syntax tree with fractions, which keep 0.1 + 0.2 exact."""
    match node:
        case ast.Constant(number) if type(number) is int:
            value = Fraction(number)
        case ast.Constant(float()):  # Python has rounded it, so it is read again
            written = ast.get_source_segment(text, node) or ""
            if abs(int(written.lower().partition("e")[2] or 0)) > MAX_BITS:
                raise ValueError("A number is too large.")
            value = Fraction(written)
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
            value = OPERATORS[type(sign)](_value(operand, text))
        case ast.BinOp(left, operation, right) if type(operation) in OPERATORS:
            first, second = _value(left, text), _value(right, text)
            if isinstance(operation, ast.Pow) and (second.denominator > 1 or abs(second) > MAX_BITS):
                raise ValueError(f"An exponent must be a whole number of at most {MAX_BITS}.")
            value = Fraction(OPERATORS[type(operation)](first, second))
        case _:
            raise ValueError(ONLY_ARITHMETIC)
    if max(value.numerator.bit_length(), value.denominator.bit_length()) > MAX_BITS:
        raise ValueError("A number is too large.")
    return value
