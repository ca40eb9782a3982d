"""Finds the final answer in a text."""

import re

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


def boxes(text: str) -> list[Span]:
    """Each closed box that holds something."""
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


def is_cut_off(text: str, last: Span) -> bool:
    """Whether the text ends inside a further answer, which does not just repeat the `last` whole one."""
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
    """Answers without a box: in <answer> tags, on a last line after ####, or after "the answer is"."""
    found = [(*match.span(), match[match.lastgroup or 0].strip()) for match in STATEMENT.finditer(text)]
    return [span for span in found if span[2].lower() not in ("", "the", "the final")]


def final_group(text: str, spans: list[Span]) -> list[str]:
    """The last answer and those that are listed with it. One that the text moves on from does not count."""
    first = len(spans) - 1
    while first > 0 and _lists(text[spans[first - 1][1] : spans[first][0]]):
        first -= 1
    return [content for _, _, content in spans[first:]]


def _lists(gap: str) -> bool:
    words = WORD.findall(gap.lower())
    if CORRECTIONS & set(words) and not {"or", "maybe"} & set(words):
        return False
    return set(words) <= LIST_WORDS or (len(words) <= MAX_HEDGE_WORDS and bool(HEDGES & set(words)))
