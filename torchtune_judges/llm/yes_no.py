"""Reads whether a model said yes or no, from its reply. An unclear reply gives no verdict."""

import re

from torchtune_judges.llm.preference import LEAD_IN
from torchtune_judges.llm.prose import (
    DOUBT,
    LIST_ITEM,
    LONGEST_STATEMENT,
    PLAIN,
    RETRACTION,
    SENTENCE_END,
    json_values,
    own_lines,
    without_code,
    words,
)

VALUES = {"yes": 1.0, "no": 0.0, "true": 1.0, "false": 0.0}
MARKED = re.compile(r"(?:\\boxed\{(?:\\text\w*\{)?|<(?:answer|verdict)>)\s*(yes|no)\s*(?:\}+|</\w+>)", re.I)
CLAUSE_END = re.compile(r"[,;(\u2013\u2014]| - | because ")

# These match a clause once it is reduced to its lower-case words.
KEY = r"(?:(?:the|my|final|overall) )*(?:verdict|answer|conclusion|result|grade|(?:criteri(?:on|a) )?met)"
STATED = re.compile(rf"(?:{LEAD_IN} )*(?:{KEY}(?: is)? |i (?:would |d )?say )?(?P<label>yes|no)")
HEADED = re.compile(r"(?:(?:the|my|final|overall) )*(?:verdict|final answer)(?: is)? (?P<label>yes|no)")
CONCLUDED = re.compile(
    r"(?!.*\b(?:not|fails?|t)\b.* \w+$)(?:.* )?(?:(?:meets?|satisf\w+) the criterion"
    r"|the criterion (?:is )?(?:met|holds?|satisfied)(?: for the response)?) (?P<label>yes|no)"
)
# What would belie a reply that only starts with yes, or with no
BELIES = {
    "yes": re.compile(r"\b(?:not|t) (?:\w+ )?(?:meet|met|hold|satisf)|\bfails\b"),
    "no": re.compile(
        r"\b(?:meets the criterion|criterion (?:is met|holds))|\bi (?:cannot|can t|am unable)\b"
    ),
}


def read_yes_no(answer: str, is_truncated: bool = False) -> float | None:
    r"""Returns 1 for yes and 0 for no.

    A line such as "Verdict: no" decides. Without one, the reply's first and last words must not disagree.

    >>> read_yes_no("No greeting is needed.\nIt is polite, so the answer is **yes**.")
    1.0
    >>> read_yes_no("It never says no") is None
    True
    """
    prose = re.sub(r"(?i)(verdict\W*?)\n+", r"\1 ", MARKED.sub(r"\1", without_code(answer)))
    lines = own_lines(prose)
    # In a cut-off reply, a lone "No" may be the start of "No doubt".
    if not lines or (is_truncated and prose.isalpha()):
        return None
    if not is_truncated and (label := _in_json(prose)):
        return VALUES[label]
    headed = {_opening(line, HEADED) for line in (lines[:-1] if is_truncated else lines)} - {None}
    closing = None if is_truncated else _closing(lines)
    if closing is None and RETRACTION.search(prose):
        return None
    opening = _opening(lines[0])
    if opening and not (headed or closing) and BELIES[opening].search(words(prose)):
        return None
    labels = [label for label in {closing, *(headed or [opening])} if label]
    return VALUES[labels[0]] if len(labels) == 1 else None


def _closing(lines: list[str]) -> str | None:
    *earlier, line = lines
    introduces_a_quotation = earlier and earlier[-1].endswith(":") and DOUBT.search(earlier[-1])
    if introduces_a_quotation or LIST_ITEM.match(line):
        return None
    sentence = SENTENCE_END.split(line)[-1][-LONGEST_STATEMENT:]
    if DOUBT.search(sentence) and not _stated(sentence):
        return None
    last = CLAUSE_END.split(sentence)[-1]
    ending = _stated(sentence) or _stated(last) or _stated(re.sub(r"\?(?= )", ":", last), CONCLUDED)
    # A last line may lead with its verdict, as in "Yes, it meets the criterion."
    leading = (
        _opening(line) if earlier and "criteri" in line.lower() and not earlier[-1].endswith("?") else None
    )
    return ending or (leading if leading and not BELIES[leading].search(words(line)) else None)


def _opening(line: str, pattern: re.Pattern[str] = STATED) -> str | None:
    return _stated(CLAUSE_END.split(SENTENCE_END.split(line)[0])[0], pattern)


def _stated(clause: str, pattern: re.Pattern[str] = STATED) -> str | None:
    match = len(clause) < LONGEST_STATEMENT and PLAIN.fullmatch(clause) and pattern.fullmatch(words(clause))
    return match["label"] if match else None


def _in_json(prose: str) -> str | None:
    """Reads an object that ends the reply, such as {"explanation": "...", "criteria_met": true}."""
    labels = {str(value).lower() for value in json_values(prose, KEY)}
    return labels.pop() if len(labels) == 1 and labels <= VALUES.keys() else None
