"""A tool that evaluates arithmetic, and nothing else."""

import ast
import operator
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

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
    """With all its digits if they end. Otherwise it is rounded, to no fewer than six places."""
    ends = 10**MAX_BITS % value.denominator == 0
    digits = 2 * MAX_BITS if ends else max(DIGITS, len(str(abs(int(value)))) + 6)
    return format(Context(prec=digits).divide(Decimal(value.numerator), Decimal(value.denominator)), "f")


def _value(node: ast.expr, text: str) -> Fraction:
    """Fractions keep 0.1 + 0.2 exact."""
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
