"""Parses an answer, completely or not at all, and compares two answers.

Two expressions are first told apart by their values at a few points, which takes milliseconds. Simplifying
their difference can take minutes, but only that can show that they are equal.
"""

import cmath
import random
import re
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify import verify
from math_verify.grader import should_treat_as_complex
from sympy.core.function import AppliedUndef
from sympy.logic.boolalg import Boolean

from torchtune_judges.rewards.grading.notation import (
    OR,
    SIGNS,
    TEXT,
    both_signs,
    is_wordlike,
    measurements,
    spelled_out,
    split_list,
    split_unit,
    tidy,
    unwrap_text,
)

# math-verify's own unit removal would turn 2t into 2.
NORMALIZATION = NormalizationConfig(basic_latex=True, malformed_operators=True, boxed="none")
KEEP_CASE = ConversionConfig(lowercase_symbols=False)
CHOICE = re.compile(r"(?:\(|(?=[A-E][.)] ))([A-J])[.)]\s*(.*)|(?:[Oo]ption )?([A-E])\)?")
WORDS = re.compile(r"[^\W\d_]+(?:[ ,'-]+[^\W\d_]+)*")
# A numeral in another base, a time of day, a longer ratio or a date: it equals only itself.
LITERAL = re.compile(
    r"-?[\dA-F.]*\d[\dA-F.]*_\{?\d+\}?|\d\d?:\d\d|\d+(?::\d+){2,}|\d+/\d+/\d{4}|\d{4}-\d\d-\d\d"
)
NUMBER = re.compile(r"[-+]?(?:\d+|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d+)?")
NAMED_VALUE = re.compile(r"([^=:]*[a-zA-Z][^=:]*)[=:]([^=]+)")
FRACTION = re.compile(r"(-?)\\frac\{(\d+)\}\{(0*[1-9]\d*)\}")

NUM_POINTS = 3
TERMS = 12  # of a series
UNEVALUATED = (sympy.Integral, sympy.Limit, sympy.Derivative, sympy.Product)


@dataclass(frozen=True)
class Answer:
    text: str  # as it is logged
    value: Any  # a sympy object, a str that equals only itself, or a dict of named answers
    unit: str | None = None
    choice: str | None = None  # the letter in "(B) 12"


@lru_cache(maxsize=4096)
def read_answer(raw: str, delimited: bool) -> Answer | None:
    """Parses an answer. Unless it is `delimited`, as by a box, several bare words count as prose."""
    text = tidy(raw)
    plain = unwrap_text(text)
    if choice := CHOICE.fullmatch(plain):
        letter = (choice[1] or choice[3]).lower()
        rest = read_answer(choice[2], True) if choice[2] else Answer(plain, letter)
        return rest and replace(rest, text=plain, choice=letter)
    if WORDS.fullmatch(plain) and (plain != " ".join(text.split()) or _has_word(plain)):
        is_prose = " " in plain and not delimited and not re.fullmatch(rf"{TEXT}\{{[^{{}}]*\}}", text)
        return None if is_prose else Answer(plain, plain.casefold())

    # With a unit of one letter, as in 2m \times 3m, the letter may be a variable.
    if (measured := measurements(text)) and (
        re.search(TEXT, text) or re.search("[a-zA-Z]{2}", text.replace(r"\times", ""))
    ):
        return Answer(plain, measured)
    value, unit = split_unit(plain if re.fullmatch(rf"{TEXT}\{{[^{{}}]*\}}", text) else text)
    value = re.sub(rf"{TEXT}\{{([^a-zA-Z{{}}]*)\}}", r"\1", value).strip()
    if LITERAL.fullmatch(value):
        return Answer(plain, re.sub(r"[{}]|^0(?=\d:)", "", value), unit)
    parsed = _parse_math(value)
    if (parsed is None or isinstance(parsed, str)) and (named := _named_values(text)):
        return Answer(plain, named)
    return None if parsed is None else Answer(plain, parsed, unit)


def _named_values(text: str) -> dict[str, Answer] | None:
    """Parses a list of named answers, such as "area = 6 cm^2, perimeter = 10 cm"."""
    matches = [NAMED_VALUE.fullmatch(item) for item in split_list(text)]
    named = {_name(match[1]): read_answer(match[2], False) for match in matches if match}
    answers = {name: answer for name, answer in named.items() if answer is not None}
    return answers if len(answers) == len(matches) > 1 else None


def _name(text: str) -> str:
    name = re.sub(r"[{}\s]", "", unwrap_text(text))
    return name.casefold() if re.fullmatch("[a-zA-Z]{3,}", name) else name


def _has_word(text: str) -> bool:
    runs = re.findall(r"[^\W\d_]+", text)
    return any(len(run) > 2 or run.lower() == "no" for run in runs) and (
        "-" not in text or any(map(is_wordlike, runs))
    )


def _parse_math(text: str) -> Any:
    # Most answers are plain numbers, which need no parser.
    if NUMBER.fullmatch(text):
        number = Fraction(text.replace(",", ""))
        is_rounded = len(text.partition(".")[2].rstrip("0")) >= 6
        return sympy.Float(text.replace(",", "")) if is_rounded else sympy.Rational(number)
    if fraction := FRACTION.fullmatch(text):
        return sympy.Rational(int(fraction[1] + fraction[2]), int(fraction[3]))

    if re.search(SIGNS, text):
        text = both_signs(text)
    if OR.strip() in text:
        parts = [_parse_math(part.strip()) for part in text.split(OR.strip())]
        solvable = all(isinstance(p, Boolean) and len(p.free_symbols) == 1 for p in parts)
        return sympy.Union(*map(_as_set, parts)) if solvable else None

    # The parser would read words as products of letters, and "3 4" as one number.
    letters = re.sub(r"\\(?:begin|end)\{\w+\}(?:\{[clr]+\})?|_\{(?:[^{}]|\{[^{}]*\})*\}", " ", text)
    if re.search(rf"{TEXT}\{{[^{{}}]*[a-zA-Z]{{2}}", letters):
        return None
    letters = re.sub(r"\\[a-zA-Z]+", "#", letters)
    runs = re.findall(r"[^\W\d_]{3,}", letters)
    if re.search(r"[a-zA-Z]{2} +[a-zA-Z]{2}|(?<![\^_])\b\d+ +\d+\b(?!/)", letters) or any(
        map(is_wordlike, runs)
    ):
        return None
    text = re.sub(r"^(-?\d+) +(\d+)/(\d+)$", r"\1\\frac{\2}{\3}", text)
    if not re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", text):
        text = re.sub(r"\^\s*(?:\{\\circ\}|\\circ)", "", text)
    # The parser lacks \hbar, but knows this letter, which answers hardly use.
    written, text = text, normalize_latex(re.sub(r"\\hbar\b", r"\\varpi ", text), NORMALIZATION)
    try:
        return latex2sympy(
            text,
            # Its symbols are real or not as a whole, and math-verify misses the i in "0.5i".
            is_real=not (should_treat_as_complex(text) or "i" in letters),
            normalization_config=None,
            conversion_config=KEEP_CASE,
        )
    except MemoryError:
        raise
    except Exception:  # the parser reports a syntax error as a bare Exception
        return spelled_out(written)


def _as_set(condition: Any) -> Any:
    is_chain = isinstance(condition, sympy.And)
    return sympy.Intersection(*(part.as_set() for part in (condition.args if is_chain else [condition])))


def same_answer(gold: Answer, answer: Answer) -> bool:
    if gold.choice and answer.choice and gold.choice != answer.choice:
        return False
    if gold.unit and answer.unit and gold.unit != answer.unit:
        return False
    if (
        isinstance(gold.value, sympy.Rational)
        and not answer.unit
        and re.fullmatch(r"\d+:[1-9]\d", answer.text)
    ):
        return bool(gold.value == sympy.Rational(*answer.text.split(":")))  # a ratio after all
    if isinstance(gold.value, dict) or isinstance(answer.value, dict):
        same_names = type(gold.value) is type(answer.value) and gold.value.keys() == answer.value.keys()
        return same_names and all(
            same_answer(value, answer.value[name]) for name, value in gold.value.items()
        )
    if isinstance(gold.value, str) or isinstance(answer.value, str):
        return bool(_spellings(gold) & _spellings(answer))
    if _same_value(gold.value, answer.value):
        return True
    # 25% is 25 where a question asks for a percentage, and 0.25 where it asks for a share.
    if (gold.unit == "%") != (answer.unit == "%") and all(
        isinstance(a.value, sympy.Expr) for a in (gold, answer)
    ):
        return _same_value(*(a.value / 100 if a.unit == "%" else a.value for a in (gold, answer)))
    return False


def _spellings(answer: Answer) -> set[str]:
    own = answer.value if isinstance(answer.value, str) else answer.text.casefold()
    return {own.replace(" ", ""), *([answer.choice] if answer.choice else [])}


def _restates_problem(gold: Any, answer: Any) -> bool:
    """Detects an unsolved equation. math-verify uses the right side, so x^2 - 3x + 2 = 0 would match "0"."""
    if not isinstance(answer, sympy.Eq) or not isinstance(gold, sympy.Expr):
        return False
    names = (sympy.Symbol, AppliedUndef)
    terms = answer.lhs.args if isinstance(answer.lhs, sympy.Add | sympy.Mul) else [answer.lhs]
    return bool(answer.lhs.free_symbols - gold.free_symbols) and not all(
        isinstance(term, names) for term in terms
    )


def _same_value(gold: Any, answer: Any) -> bool:
    if isinstance(gold, sympy.Rational) and isinstance(answer, sympy.Rational):
        return bool(gold == answer)
    # To math-verify, the solutions "-2, 1" equal the point (-2, 1).
    for listed, ordered in ((gold, answer), (answer, gold)):
        is_list = isinstance(listed, sympy.FiniteSet) and not listed.has(sympy.Eq)
        if is_list and isinstance(ordered, sympy.Tuple | sympy.Interval):
            return False
    if _restates_problem(gold, answer):
        return False
    if isinstance(answer, sympy.Tuple | sympy.Interval) and isinstance(gold, sympy.FiniteSet):  # x = 1, y = 2
        assignments = sorted(gold.args, key=str)
        if not all(isinstance(item, sympy.Eq) for item in assignments):
            return False
        gold = sympy.Tuple(*(item.rhs for item in assignments))
    if gold != answer and surely_differ(gold, answer):
        return False
    if not verify(gold, answer, allow_set_relation_comp=True, timeout_seconds=None):
        return False
    # It also rounds to six places, so that all tiny numbers are equal.
    if gold != answer and all(isinstance(value, sympy.Expr) and value.is_number for value in (gold, answer)):
        first, second = abs(gold.evalf(30, chop=False)), abs(answer.evalf(30, chop=False))
        if (first.is_Float and second.is_Number) or (second.is_Float and first.is_Number):
            return bool(abs(first - second) <= 1e-4 * max(first, second))
    return True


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
    # What the last terms added is an estimate of what the rest would add.
    rough, better = (_value(first, point), a) if series[0] else (_value(second, point), b)
    return rough is not None and abs(a - b) > 10 * abs(better - rough)


def _may_be_equal(a: complex | None, b: complex | None) -> bool:
    """Compares loosely, and leaves tiny numbers and rounded decimals for the caller to decide."""
    return a is None or b is None or cmath.isclose(a, b, rel_tol=1e-4, abs_tol=2e-6)


def _is_series(formula: Any) -> bool:
    return any(part.has(sympy.oo) for part in formula.atoms(sympy.Sum))


def _is_formula(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and not value.is_Matrix and not value.has(*UNEVALUATED)


def _is_solved(equation: Any) -> bool:
    """Returns whether the equation has the form y = ... or y(t) = ..."""
    return isinstance(equation.lhs, sympy.Symbol | AppliedUndef) and not equation.rhs.has(equation.lhs)


def _misses_a_root(first: Any, second: Any) -> bool:
    """Returns whether a point that solves one equation in several unknowns fails the other."""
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
    """Evaluates an expression to a complex number, or None. Each symbol's value is seeded by its name."""

    def number(symbol: Any) -> Any:
        drawn = random.Random(f"{point} {str(symbol).lower()}").uniform(0.3, 0.9)
        # With 30 digits, the error from terms that cancel is negligible.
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
