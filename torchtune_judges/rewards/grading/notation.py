"""Normalizes the many ways to write one answer, and splits off its unit."""

import re
from typing import Any

TEXT = r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf|it)|operatorname)\s*"
FUNCTIONS = "sqrt|pi|arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec|csc|log|ln|exp"
SYMBOL_NAMES = (
    rf"(?:{FUNCTIONS})[a-z]?|alpha|beta|gamma|delta|epsilon|theta|lambda|rho|sigma|tau|phi|psi|omega"
)
OR = r" \lor "
SIGNS = r"\\(?:pm|mp)(?![a-zA-Z])"
SYMBOLS = {
    "\N{MINUS SIGN}": "-",
    "\N{EN DASH}": "-",
    "\N{MULTIPLICATION SIGN}": r"\times ",
    "·": r"\cdot ",
    "÷": "/",
    "π": r"\pi ",
    "∞": r"\infty ",
    "√": r"\sqrt ",
    "±": r"\pm ",
    "≤": r"\le ",
    "≥": r"\ge ",
    "\N{UNION}": r"\cup ",
    "≠": r"\ne ",
    "∈": r"\in ",
    "°": r"^\circ ",
    "²": "^2",
    "³": "^3",
}
# The set of x such that some inequality holds. One that says where else x lies is not that inequality.
SET_OF_REALS = (
    r"^\\\{\s*([a-z])\s*(?:\\in\s*\\mathbb\{R\}\s*)?(?:\\mid|\||:)(?!.*\\in\b)(.*(?:[<>]|\\[lgn]e).*)\\\}$"
)
REWRITES: list[tuple[str, Any]] = [
    (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,|\\?\s)(?=\d{3}(?!\d))", ""),  # 10,\!080 and 10{,}080 and 10 080
    (r"\\\$|[$€£¥]|(?<!\\)\\[()\[\]]|^\*\*|\*\*\.?$", ""),  # currency, math mode, bold
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|boxed)(?![a-zA-Z])|\\!", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~|\s", " "),
    (r"\\(?:mathbf|boldsymbol)\{([a-z])\}", r" \1"),  # a vector, not a unit
    (r"^\\(?:mathbf|boldsymbol|(?:text)?color\{\w+\})\{([^a-zA-Z].*)\}$", r"\1"),
    (rf"^\\approx|^{TEXT}\{{[a-zA-Z ]+\}}\s*=(?!.*[,;].*=)|^[A-Z](?=\([^()]*,)", ""),  # labels, as in P(1, 2)
    (r"(?<==)\s*-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?$", lambda match: match[0].replace(",", "")),
    (r"(\d*)\.(\d*)\\overline\{(\d+)\}", lambda match: _repeating_decimal(*match.groups())),
    (SET_OF_REALS, r"\2"),
    (r"(?<=\d)\.(?=\s*[/*+)},^-])", ""),  # 2./7
    (r"_(?:\{\\(max|min)\}|\\(max|min)\b)", r"_{\1\2}"),
    (r"(?<=[\d}%]) +\(([a-zA-Z][a-zA-Z ./]+)\)\.?$", lambda match: _unit_in_brackets(match)),
    (r"\\langle(.*?)\\rangle", r"(\1)"),
    (r"\\varnothing", r"\\emptyset"),
    (r"\\lg(?![a-z])", r"\\log_{10}"),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\*\*", "^"),
    (rf"(?<=\d)(?:\^\{{?(?:{TEXT}\{{)?(?:st|nd|rd|th)\}}*|(?:st|nd|rd|th)\b)", ""),  # ordinals
    (
        rf"(?<=[\d}})\]a-zA-Z]),?\s*(?:{TEXT}\{{\s*,?\s*(?:and|or)\s*\}}|\s(?:and|or)\s)(?=.*[\d\\])",
        lambda match: _conjunction(match),
    ),
    (rf"{TEXT}\{{\s*({FUNCTIONS}|[ei])\s*\}}", r" \1"),
    (rf"(?<![\\a-zA-Z])({FUNCTIONS})(?![a-zA-Z])", r"\\\1"),
    (r"(?<![\\a-zA-Z])inf(?:inity)?(?![a-zA-Z])", r"\\infty"),
    (r"\\sqrt\s*\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"\\sqrt\s*(\d+|[a-zA-Z]|\\pi)", r"\\sqrt{\1}"),
    (r"\\frac\s*(\w|\\[a-zA-Z]+)", r"\\frac{\1}"),
    (r"(\\frac\s*\{(?:[^{}]|\{[^{}]*\})*\})\s*(\w|\\[a-zA-Z]+)", r"\1{\2}"),
    (r"(?<!\d)\.(?=\d)", "0."),
    (r"^([-+]?[\d.]+)[eE]\+?(-?\d+)$", r"\1 \\times 10^{\2}"),
]
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
# After a value, these words change what it claims, so they are not units.
NOT_UNITS = {
    "or",
    "and",
    "not",
    "no",
    "is",
    "if",
    "than",
    "more",
    "less",
    "most",
    "least",
    "squared",
    "cubed",
}
NOT_UNITS |= {"plus", "minus", "over", "to", "maybe", "dozen", "factorial", "halves", "thirds", "tenths"}
NOT_UNITS |= {*SCALES, *(f"{word}s" for word in SCALES)}
# These are part of the unit, as in "10% increase".
DIRECTIONS = {"increase", "decrease", "profit", "loss", "north", "south", "east", "west", "left", "right"}
UNIT_SPELLINGS = [
    "% percent",
    "degree deg",
    "radian rad",
    "mm millimeter millimetre",
    "cm centimeter centimetre",
    "m meter metre",
    "km kilometer kilometre",
    "in inch inches",
    "ft foot feet",
    "yd yard",
    "mi mile",
    "mg milligram",
    "g gram",
    "kg kilogram",
    "lb pound",
    "oz ounce",
    "ml milliliter millilitre",
    "l liter litre",
    "s sec second",
    "min minute",
    "h hr hour",
    *["day", "week", "month", "year", "cent", "dollar usd", "am", "pm", "mph"],
]
UNITS = {
    word + plural: row.split()[0] for row in UNIT_SPELLINGS for word in row.split() for plural in ("s", "")
}
del UNITS["ms"]
TRAILING_UNIT = re.compile(
    rf"""(?P<value>.*?[^\s=,(+*/^_-])\s*(?:
        (?P<sign>\\?%|\^\s*\{{?\\circ\}}?|\\degree)(?:\s*(?:{TEXT}\{{\s*[CF]\}}|[CF]))?
        |(?P<wrapped>(?:{TEXT}\{{[a-zA-Z./ ]+(?:\^\d)?\}}(?:\^\{{?-?\d\}}?)?[\s/]*)+)
        |(?<=[\d}}) ])(?P<bare>[a-zA-Z][a-zA-Z./ ]+(?:\^\{{?[23]\}}?)?)
    )""",
    re.VERBOSE,
)


def tidy(text: str) -> str:
    """Rewrites an answer in plain LaTeX."""
    text = text.translate(str.maketrans(SYMBOLS)).strip()
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text)
    for word, power in SCALES.items():
        text = re.sub(rf"(?<=\d)\s*({TEXT}\{{)?\s*{word}\b", rf" \\times 10^{{{power}}} \1", text)
    text = re.sub(rf"{TEXT}\{{\s*\}}", " ", text).strip()
    return text if text.endswith("..") else text.removesuffix(".").strip()


def _conjunction(match: re.Match[str]) -> str:
    """Returns the separator for "and" or "or": a union for inequalities joined by "or", else a comma."""
    return OR if "or" in match[0] and re.search(r"[<>]|\\[lg]eq?\b", match.string) else ", "


def _unit_in_brackets(match: re.Match[str]) -> str:
    """Rewrites a bracketed unit, as in "9 (plums)", as text. In "2 (ab)" the brackets hold a factor."""
    first = re.split(r"[ ./]", match[1].lower())[0]
    is_unit = first in UNITS or (
        len(first) > 2 and is_wordlike(first) and not re.fullmatch(SYMBOL_NAMES, first)
    )
    return rf" \text{{{match[1]}}}" if is_unit else match[0]


def _repeating_decimal(whole: str, fixed: str, repeated: str) -> str:
    numerator = int(whole + fixed + repeated) - int(whole + fixed or 0)
    return rf"\frac{{{numerator}}}{{{'9' * len(repeated)}{'0' * len(fixed)}}}"


def unwrap_text(text: str) -> str:
    return " ".join(re.sub(rf"{TEXT}\{{([^{{}}]*)\}}", r" \1 ", text).split())


def split_unit(text: str) -> tuple[str, str | None]:
    """Returns the value and its unit's standard name. An unknown unit, like "apples", is dropped."""
    match = TRAILING_UNIT.fullmatch(text)
    if match is None or not re.search(r"\d|\\pi", value := match["value"]):
        return text, None
    if match["sign"]:
        is_argument = re.search(r"\\(?:sin|cos|tan|cot|sec|csc)|%|\\circ", value)
        return (text, None) if is_argument else (value, "%" if "%" in match["sign"] else "degree")
    words = re.findall(r"[a-z]+", unwrap_text(match["wrapped"] or match["bare"]).lower().replace(".", ""))
    if not words or len(words) > 4 or NOT_UNITS & set(words):
        return text, None
    if bare := match["bare"]:  # these letters may be variables, as in 2 ab or 3xy
        is_known = all(word in UNITS for word in words) and len(bare.split("^")[0]) > 1
        is_word = text[match.start("bare") - 1] == " " and len(words[0]) > 2 and is_wordlike(words[0])
        if not (is_known or is_word):
            return text, None
    if not all(word in UNITS or word in DIRECTIONS for word in words):
        return value, None
    power = re.search(r"\^\{?(\d)", match["wrapped"] or match["bare"])
    return value, "/".join(UNITS.get(word, word) for word in words) + (power[1] if power else "")


def is_wordlike(letters: str) -> bool:
    """Returns whether a run of letters reads as a word, not as a product such as xyz or abc."""
    return bool(re.search("[aeiou]", letters.lower())) and list(letters) != sorted(set(letters))


def split_list(text: str) -> list[str]:
    """Splits at the commas and semicolons outside brackets."""
    items, depth = [""], 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character in ",;" and not depth:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items]


def both_signs(text: str) -> str:
    r"""Expands each list item that has one \pm into two items, one with each sign."""
    items = split_list(re.sub(r"^\\\{(.*)\\\}$", r"\1", text))
    signs = [("+", "-") if len(re.findall(SIGNS, item)) == 1 else (r"\g<0>",) for item in items]
    return ", ".join(
        re.sub(SIGNS, sign, item) for item, own in zip(items, signs, strict=True) for sign in own
    )


def measurements(text: str) -> str | None:
    """Normalizes several numbers with known units, as in 3 ft by 7 ft or 2 h 30 min, or returns None."""
    joined = re.sub(r"\\times|\bby\b|\bx\b", "*", unwrap_text(text).lower())
    parts = re.findall(pattern := r"(\d+(?:\.\d+)?) *([a-z]+)\.? *([*,]?) *", joined)
    if len(parts) < 2 or re.sub(pattern, "", joined) or not all(unit in UNITS for _, unit, _ in parts):
        return None
    return "".join(number + UNITS[unit] + joint for number, unit, joint in parts)


def spelled_out(text: str) -> str | None:
    """Normalizes the spelling of math that the parser cannot read. Returns None if it is incomplete."""
    is_balanced = sum(map(text.count, "([{")) == sum(map(text.count, ")]}"))
    if not is_balanced or not re.search(r"[a-zA-Z\d]", text) or re.search(r"[-+=*/^_,]$", text):
        return None
    text = re.sub(r"\\([lgn]e)q(?:slant)?\b", r"\\\1", text).replace(r"\mid", "|")
    text = re.sub(r"^(\\\{[^:|]*):", r"\1|", text)
    return re.sub(r"(?<=[_^])\{(\w)\}", r"\1", text).replace(" ", "")
