"""A tool that evaluates arithmetic, and nothing else."""

import ast
import operator
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

MAX_CHARACTERS = 500
MAX_BITS = 1024  # of any numerator or denominator
DIGITS = Context(prec=12)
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
        value = _value(ast.parse(text, mode="eval").body)
    except (SyntaxError, RecursionError):
        raise ValueError(ONLY_ARITHMETIC) from None
    except ZeroDivisionError:
        raise ValueError("It divides by zero.") from None
    if value.denominator == 1:
        return str(value)
    return format(DIGITS.divide(Decimal(value.numerator), Decimal(value.denominator)), "f")


def _value(node: ast.expr) -> Fraction:
    """Fractions keep 0.1 + 0.2 exact."""
    match node:
        case ast.Constant(number) if type(number) in (int, float):
            value = Fraction(str(number))
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
            value = OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, operation, right) if type(operation) in OPERATORS:
            first, second = _value(left), _value(right)
            if isinstance(operation, ast.Pow) and (second.denominator > 1 or abs(second) > MAX_BITS):
                raise ValueError(f"An exponent must be a whole number of at most {MAX_BITS}.")
            value = Fraction(OPERATORS[type(operation)](first, second))
        case _:
            raise ValueError(ONLY_ARITHMETIC)
    if max(value.numerator.bit_length(), value.denominator.bit_length()) > MAX_BITS:
        raise ValueError("A number is too large.")
    return value
