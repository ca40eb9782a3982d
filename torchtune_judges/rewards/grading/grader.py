"""Finds a completion's final answer and compares it with the gold, in a worker process."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torchtune_judges.chat.reasoning import split_reasoning
from torchtune_judges.concurrency.workers import serve
from torchtune_judges.rewards.grading.answers import Answer, read_answer, same_answer
from torchtune_judges.rewards.grading.notation import NOT_UNITS, UNITS

BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
UNBRACED = re.compile(r"[^\s$]*")
WORD = re.compile(r"(?<![\\a-z])[a-z]{2,}")
LIST_WORDS = {"and", "the", "answer", "answers", "is", "it", "guess", "option", "final", "text"}
HEDGES = {"or", "maybe", "perhaps", "possibly", "either", "alternatively", "could", "might", "also"}
HEDGES |= {"guess", "another", "case"}
CORRECTIONS = {"wait", "oops", "mistake", "error", "wrong", "recheck"}
MAX_HEDGE_WORDS = 12
STATEMENT = re.compile(
    r"""<answer>(?:\s*the\ answer\ is)?(?P<tagged>.*?)</answer>
    |^\s*\#{4}(?P<marked>[^\n]*)\s*\Z
    |\banswer\**[^\S\n]*(?:is\b\s*:?|:|(?<=\*\*)\n)[\s*]*
        (?P<stated>\$\$[^$]*\$\$|\\\[.*?\\\]|(?:(?!\.\s|\banswer\b|,?\ (?:since|because)\b)[^\n])*)""",
    re.IGNORECASE | re.DOTALL | re.MULTILINE | re.VERBOSE,
)

Span = tuple[int, int, str]  # start, end, content

# What data sets write where a problem has no answer to check.
PLACEHOLDERS = {"proof", "notfound", "n/a", "nan", "null", "unknown"}
COUNTED = re.compile(r"\s*(\$?-?[\d.,/]+) \((\$|%|°[CF]?|[mglsLh]|[a-zA-Z][a-zA-Z ./'-]+\d?)\)\s*")
MAX_ANSWER_CHARACTERS = 1000


def boxes(text: str) -> list[Span]:
    """Returns the span of each closed, non-empty box."""
    found, position = [], 0
    while opening := BOX.search(text, position):
        start = opening.end()
        if text.startswith("{", start):
            if (position := _closing_brace(text, start)) < 0:
                break
            content = text[start + 1 : position - 1]
        else:
            content = UNBRACED.findall(text, start, start + 100)[0]
            position = start + len(content)
        if content.strip():
            found.append((opening.start(), position, content.strip()))
    return found


def is_truncated(text: str, last: Span) -> bool:
    """Returns whether the text is truncated inside another answer that does not just repeat `last`."""
    rest = text[last[1] :]
    # A tag that prose only mentions is followed by a word.
    opening = r"<answer>(?!.*</answer>| [a-z]{2})"
    found = re.search(rf"{BOX.pattern}(?:\{{(?!\s*\}})|$)|{opening}", rest, re.DOTALL)
    if found is None or boxes(rest):
        return False
    is_withdrawn = CORRECTIONS & set(WORD.findall(rest[: found.start()].lower()))
    return bool(is_withdrawn) or not last[2].startswith(rest[found.end() :].strip())


def _closing_brace(text: str, start: int) -> int:
    depth = 0
    for match in BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if not depth:
            return match.end()
    return -1


def statements(text: str) -> list[Span]:
    """Finds answers without a box: in <answer> tags, on a last line after ####, or after "the answer is"."""
    found = [(*match.span(), match[match.lastgroup or 0].strip()) for match in STATEMENT.finditer(text)]
    return [span for span in found if span[2].lower() not in ("", "the", "the final")]


def final_group(text: str, spans: list[Span]) -> list[str]:
    """Returns the last answer and any listed with it. One that the text moves on from does not count."""
    first = len(spans) - 1
    while first > 0 and _lists(text[spans[first - 1][1] : spans[first][0]]):
        first -= 1
    return [content for _, _, content in spans[first:]]


def _lists(gap: str) -> bool:
    words = WORD.findall(gap.lower())
    if CORRECTIONS & set(words) and not {"or", "maybe"} & set(words):
        return False
    return set(words) <= LIST_WORDS or (len(words) <= MAX_HEDGE_WORDS and bool(HEDGES & set(words)))


def _read_group(texts: list[str], delimited: bool) -> Answer | None:
    """Parses the texts as one answer if they all agree, and otherwise as a list."""
    texts = list(dict.fromkeys(texts))
    if sum(map(len, texts)) > MAX_ANSWER_CHARACTERS:
        return None
    first, *others = [read_answer(text, delimited) for text in texts]
    if first is None or all(other and same_answer(first, other) for other in others):
        return first
    return read_answer(", ".join(texts), delimited)


@lru_cache(maxsize=65536)
def read_gold(gold: str) -> Answer | None:
    if gold.strip().lower() in PLACEHOLDERS:
        return None
    if spans := boxes(gold):
        # Differing boxes far apart answer several questions, and the last one would be a fragment.
        final, whole = _read_group(final_group(gold, spans), True), _read_group([s[2] for s in spans], True)
        return final if final and whole and same_answer(whole, final) else None
    # In a gold, what follows a plain number in brackets is its unit, whatever it looks like.
    if (counted := COUNTED.fullmatch(gold)) and not NOT_UNITS & set(counted[2].lower().split()):
        gold = rf"{counted[1]} \text{{{counted[2]}}}" if counted[2].lower() in UNITS else counted[1]
    spans = statements(gold)
    return _read_group([spans[-1][2] if spans else gold], False)


def _is_value(text: str) -> bool:
    answer = _read_group([text], False)
    return answer is not None and not isinstance(answer.value, str)


def show_gold(gold: str) -> str | None:
    answer = read_gold(gold)
    return answer.text if answer else None


def grade(gold: str, completion: str) -> tuple[bool, str | None]:
    """Returns whether the completion's final answer is correct, and that answer as it was parsed."""
    # A bare answer after a thought is final, whatever the thought says.
    after = split_reasoning(completion).answer
    if after != completion and (_is_value(after) or not (statements(completion) or boxes(completion))):
        completion = after
    spans = stated = statements(completion)
    if boxed := boxes(completion):
        # A box is withdrawn by a later statement of another answer, but not by "the answer is right".
        spans = [span for span in stated if span[0] >= boxed[-1][1] and _is_value(span[2])] or boxed
    if spans and is_truncated(completion, spans[-1]):
        return False, None
    texts = final_group(completion, spans) if spans else [completion]
    expected, answer = read_gold(gold), _read_group(texts, bool(spans))
    if expected is None or answer is None:
        return False, ", ".join(texts)[:MAX_ANSWER_CHARACTERS] if spans else None
    return same_answer(expected, answer), answer.text


CALLS: dict[str, Callable[..., Any]] = {"show_gold": show_gold, "grade": grade}
# The parser builds its tables as it goes, and sympy imports late, which would slow the first real answers.
WARM_UP = (
    r"y=c_1e^{-3t}\sin(2t)+\frac{\ln(t^2)}{5}+\cos t",
    r"\boxed{y=\cos t+\frac{\ln t^2}{5}+c_1\sin(2t)/e^{3t}}",
)


if __name__ == "__main__":
    serve(CALLS, warm_up=lambda: grade(*WARM_UP))
