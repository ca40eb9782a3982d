"""Tells two expressions apart by their values at a few points, which takes milliseconds.

Simplifying their difference can take minutes. Values never show that two are equal, so that is left to it.
"""

import cmath
import random
from typing import Any

import sympy
from sympy.core.function import AppliedUndef

NUM_POINTS = 3
TERMS = 12  # of a series
UNEVALUATED = (sympy.Integral, sympy.Limit, sympy.Derivative, sympy.Product)


def surely_differ(first: Any, second: Any) -> bool:
    if isinstance(first, sympy.MatrixBase) and isinstance(second, sympy.MatrixBase):
        return first.shape == second.shape and any(map(surely_differ, first, second))
    if isinstance(first, sympy.Tuple) and isinstance(second, sympy.Tuple):
        return any(map(surely_differ, first, second))
    if isinstance(first, sympy.FiniteSet) and isinstance(second, sympy.FiniteSet):
        return any(all(surely_differ(a, b) for b in second.args) for a in first.args)
    if isinstance(first, sympy.Eq) and isinstance(second, sympy.Eq):
        if str(first.lhs) == str(second.lhs) and _is_solved(first) and _is_solved(second):
            return surely_differ(first.rhs, second.rhs)
        return _misses_a_root(first, second)
    first, second = (x.rhs if isinstance(x, sympy.Eq) and _is_solved(x) else x for x in (first, second))
    if not (_is_formula(first) and _is_formula(second)):
        return False
    return any(_differ_at(first, second, point) for point in range(NUM_POINTS))


def _differ_at(first: Any, second: Any, point: int) -> bool:
    series = [_is_series(first), _is_series(second)]
    if all(series):
        # These may converge slowly or not at all, so they are compared term by term, with a shift or without.
        own, others = _value(first, point), [_value(second, point, TERMS + shift) for shift in (-1, 0, 1)]
        return not any(_may_be_equal(own, other) for other in others)
    a, b = (_value(formula, point, 2 * TERMS) for formula in (first, second))
    if not any(series) or _may_be_equal(a, b):
        return not _may_be_equal(a, b)
    # What the last terms added is a guide to what the rest would.
    rough, better = (_value(first, point), a) if series[0] else (_value(second, point), b)
    return rough is not None and abs(a - b) > 10 * abs(better - rough)


def _may_be_equal(a: complex | None, b: complex | None) -> bool:
    """Tiny numbers and rounded decimals are for the caller to judge."""
    return a is None or b is None or cmath.isclose(a, b, rel_tol=1e-4, abs_tol=2e-6)


def _is_series(formula: Any) -> bool:
    return any(part.has(sympy.oo) for part in formula.atoms(sympy.Sum))


def _is_formula(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and not value.is_Matrix and not value.has(*UNEVALUATED)


def _is_solved(equation: Any) -> bool:
    """As in y = ... or y(t) = ..."""
    return isinstance(equation.lhs, sympy.Symbol | AppliedUndef) and not equation.rhs.has(equation.lhs)


def _misses_a_root(first: Any, second: Any) -> bool:
    """Whether a point that solves one equation in several unknowns fails the other."""
    if not all(
        _is_formula(side) and not _is_series(side) for equation in (first, second) for side in equation.args
    ):
        return False
    own = sympy.Add(first.lhs, -first.rhs, evaluate=False)
    for unknown in sorted(own.free_symbols, key=str) if len(own.free_symbols) > 1 else []:
        # The secant method, among complex numbers.
        points = [complex(0.4, 0.1), complex(0.7, 0.05)]
        values = [_value(own, 0, TERMS, {str(unknown): x}) for x in points]
        while len(points) < 16 and None not in values and 1e-12 < abs(values[-1]) != abs(values[-2]):
            points.append(points[-1] - values[-1] * (points[-1] - points[-2]) / (values[-1] - values[-2]))
            values.append(
                _value(own, 0, TERMS, {str(unknown): points[-1]}) if abs(points[-1]) < 100 else None
            )
        if values[-1] is not None and abs(values[-1]) <= 1e-12 and abs(points[-1].imag) < 1e-9:
            left, right = (_value(side, 0, TERMS, {str(unknown): points[-1].real}) for side in second.args)
            return not _may_be_equal(left, right)
    return False


def _value(expression: Any, point: int, terms: int = TERMS, fixed: dict[str, complex] | None = None) -> Any:
    """A complex number, or None where it has none. A symbol's value follows from its name."""

    def number(symbol: Any) -> Any:
        drawn = random.Random(f"{point} {str(symbol).lower()}").uniform(0.3, 0.9)
        # With 30 digits, terms that cancel leave no error worth the name.
        return sympy.N((fixed or {}).get(str(symbol), drawn), 30)

    try:
        finite = expression.replace(sympy.Sum, lambda *parts: _partial_sum(parts, terms))
        unknowns = finite.free_symbols | finite.atoms(AppliedUndef)
        value = complex(finite.xreplace({unknown: number(unknown) for unknown in unknowns}).evalf(20))
    except (TypeError, ValueError, ArithmeticError):
        return None
    return value if cmath.isfinite(value) else None


def _partial_sum(parts: tuple[Any, ...], terms: int) -> Any:
    term, (index, first, last) = parts
    if last != sympy.oo and int(last) - int(first) > 200:
        raise ValueError("too long to add up")
    end = int(first) + terms if last == sympy.oo else int(last) + 1
    return sympy.Add(
        *(term.xreplace({index: sympy.Integer(n)}) for n in range(int(first), end)), evaluate=False
    )
