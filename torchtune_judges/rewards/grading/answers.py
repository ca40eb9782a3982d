"""Reads an answer whole, or not at all, and compares two answers."""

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
from torchtune_judges.rewards.grading.numeric import surely_differ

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


@dataclass(frozen=True)
class Answer:
    text: str  # as it is logged
    value: Any  # a sympy object, a str that equals only itself, or a dict of named answers
    unit: str | None = None
    choice: str | None = None  # the letter in "(B) 12"


@lru_cache(maxsize=4096)
def read_answer(raw: str, delimited: bool) -> Answer | None:
    """`delimited` says that the text came out of a box. Elsewhere, several bare words are prose."""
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
    """As in "area = 6 cm^2, perimeter = 10 cm"."""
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

    if r"\pm" in text and len(split_list(re.sub(r"^\\\{(.*)\\\}$", r"\1", text))) > 1:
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
            is_real=not should_treat_as_complex(text),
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
    """math-verify takes any equation for its right side, so x^2 - 3x + 2 = 0 would answer "0"."""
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
