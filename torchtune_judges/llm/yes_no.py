"""Reads whether a model said yes or no, from its reply. An unclear reply gives no verdict."""

import json
import re
from contextlib import suppress

from torchtune_judges.llm.preference import (
    DOUBT,
    FENCED,
    LEAD_IN,
    LONGEST_STATEMENT,
    PLAIN,
    RETRACTION,
    SENTENCE_END,
    words,
)

VALUES = {"yes": 1.0, "no": 0.0, "true": 1.0, "false": 0.0}
KEY = r"(?:(?:the|my|final|overall) )*(?:verdict|answer|conclusion|result|grade|(?:criteri(?:on|a) )?met)"
MARKED = re.compile(
    r"(?:\\boxed\{(?:\\text\w*\{)?|<(?:answer|verdict)>)\s*(yes|no)\s*(?:\}+|</\w+>)", re.IGNORECASE
)
# These match a clause once it is reduced to its lower-case words.
STATED = re.compile(rf"(?:{LEAD_IN} )*(?:{KEY}(?: is)? |i (?:would |d )?say )?(?P<label>yes|no)")
HEADED = re.compile(rf"(?:{LEAD_IN} )*{KEY}(?: is)? (?P<label>yes|no)")
CLAUSE_END = re.compile(r"[,;\u2013\u2014]| - ")
CONCLUDES = re.compile(r"\b(?:meets?|met|criterion|satisf\w+)\b[^:]*:[\s*]*(?P<label>yes|no)\W*$", re.I)
ANSWERS_ITSELF = re.compile(
    r"(?:does|is) (?!.*(?:not|fail|n.t))(?:.* meets? the criterion|the criterion met) (yes|no)"
)
TURNS = re.compile(r"\b(?:but|however|although|wait)\b", re.IGNORECASE)


def read_yes_no(answer: str, is_truncated: bool = False) -> float | None:
    r"""Returns 1 for yes and 0 for no: the reply's last word, or else its first if nothing takes that back.

    >>> read_yes_no("No greeting is needed.\nIt is polite, so the answer is **yes**.")
    1.0
    >>> read_yes_no("It never says no") is None
    True
    """
    prose = FENCED.sub(lambda fence: fence[2] if fence[0] == answer or fence[2][:1] == "{" else "\n", answer)
    prose = MARKED.sub(r"\1", prose)
    lines = [line.strip() for line in prose.splitlines() if re.match(r"(?!\s*>).*\w", line)]
    if not lines:
        return None
    if not is_truncated and (label := _in_json(prose) or _closing(lines)):
        return VALUES[label]
    label = _opening(lines[0])
    later = (_stated(one) for line in lines for one in SENTENCE_END.split(line))
    is_doubtful = RETRACTION.search(prose) or TURNS.search(prose) or set(later) - {None, label}
    # In a cut-off reply, a lone "No" may be the start of "No doubt".
    return None if label is None or is_doubtful or (is_truncated and prose.isalpha()) else VALUES[label]


def _closing(lines: list[str]) -> str | None:
    *earlier, line = lines
    if earlier and earlier[-1].endswith(":") and DOUBT.search(earlier[-1]):  # it introduces a quotation
        return None
    sentence = SENTENCE_END.split(line)[-1]
    *before, clause = CLAUSE_END.split(sentence[-LONGEST_STATEMENT:])
    if label := _stated(sentence) or _stated(clause, HEADED) or _stated(CLAUSE_END.split(line)[0], HEADED):
        return None if re.match(r"\W*if\b", sentence, re.IGNORECASE) else label
    if DOUBT.search(sentence):
        return None
    if (answered := ANSWERS_ITSELF.fullmatch(words(clause))) and not clause.endswith("?"):
        return answered[1]
    concluded = CONCLUDES.search(clause)
    return concluded["label"].lower() if concluded else _stated(clause) if before else None


def _opening(line: str) -> str | None:
    return _stated(CLAUSE_END.split(SENTENCE_END.split(line)[0])[0])


def _stated(clause: str, pattern: re.Pattern[str] = STATED) -> str | None:
    match = len(clause) < LONGEST_STATEMENT and PLAIN.fullmatch(clause) and pattern.fullmatch(words(clause))
    return match["label"] if match else None


def _in_json(prose: str) -> str | None:
    """Reads an object that ends the reply, such as {"explanation": "...", "criteria_met": true}."""
    for start in re.finditer(r"^ *\{", prose, re.MULTILINE):
        with suppress(ValueError, RecursionError):
            pairs = json.loads(prose[start.start() :], object_pairs_hook=list)
            labels = {str(value).lower() for key, value in pairs if re.fullmatch(KEY, words(key))}
            return labels.pop() if len(labels) == 1 and labels <= VALUES.keys() else None
    return None
