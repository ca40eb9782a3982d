"""Reads an LLM judge's verdict from its reply or its first token. An unclear one is no verdict."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from torchtune_judges.chat.reasoning import split_reasoning

LABELS = ("A", "B")
FIRST_WINS = {"a": 1.0, "b": 0.0, "tie": 0.5}
# The labels' probability, over that of the likeliest token. Below this, the model was about to write
# something else, and which label is less unlikely says nothing.
LEAST_LABEL_SHARE = 1e-3
LONGEST_STATEMENT = 200  # in characters

LABEL = r"(?:(?:response|assistant|option|candidate) )?(?P<label>a|b|tie)"
KEY = (
    r"(?:verdict|winner|choice|decision|preference|judge?ment|conclusion|preferred|better|best|final answer)"
)
KEYS = rf"(?:(?:the|my|final|overall|{KEY}) )*{KEY}(?: (?:one|response|answer))?"
LEAD_IN = r"(?:so|thus|hence|therefore|overall|ultimately|on balance|in (?:conclusion|summary)|i think)"
PICKS = r"i (?:would )?(?:prefer|choose|pick|go with)"
WINS = r"(?:wins|is (?:the |clearly |slightly )*(?:better|best|winner|preferred|superior)(?: one| response)?)"
# These match a whole sentence, once it is reduced to its words.
KEYED = re.compile(rf"(?:{LEAD_IN} )*{KEYS}(?: is)? (?:a (?=tie))?{LABEL}(?: {WINS})?")
STATED = re.compile(rf"(?:{LEAD_IN} )*(?:{PICKS} |it i?s a (?=tie))?{LABEL}(?: {WINS})?(?: overall)?")
# Among other sentences, this may be about a multiple-choice prompt. So it must have its line to itself.
ANSWERED = re.compile(rf"(?:the |my )?answer(?: is)? {LABEL}")
BEFORE_MARK = re.compile(rf"\b(?:{LEAD_IN}|{KEYS}(?: is)?|{PICKS}|{WINS})$")
MARKED = re.compile(
    r"(?:\[\[|\\boxed\{(?:\\text\{)?|<(?:answer|verdict|winner|choice)>)\s*(?:response )?(a|b|tie)\s*"
    r"(?:\]\]|\}+|</\w+>)",
    re.IGNORECASE,
)
HEADING = re.compile(r"\W*(?:response|assistant|option|candidate) [ab]\W*|\W*[ab]\W*:\W*", re.IGNORECASE)
DOUBT = re.compile(r"\b(?:not|never|if|or|unless|says|writes|gives|claims)\b|n.t\b|[\"\u201c]", re.IGNORECASE)
FENCED = re.compile(r"^(`{3,})\w*\n(.*?)^\1$", re.DOTALL | re.MULTILINE)
SENTENCE_END = re.compile(r"(?<=[.!])\s+")


@dataclass(frozen=True)
class Reply:
    """A judge's reply: the probability that A is better, or None with the reason in `text`."""

    first_wins: float | None
    text: str


def from_probabilities(first: float, second: float, likeliest: tuple[str, float]) -> Reply:
    """Takes each label's probability as the first token, and the likeliest token with its own."""
    token, probability = likeliest
    if not first + second > LEAST_LABEL_SHARE * probability:
        advice = "A model that thinks or explains first needs a server, and logprobs: false"
        return Reply(None, f"the reply would start with {token!r}, and hardly with A or B. {advice}")
    return Reply(first / (first + second), token)


def read_reply(text: str, is_truncated: bool = False) -> Reply:
    """Finds the verdict outside the reasoning. All the statements that count as one must agree.

    >>> read_reply("**Response A:**\\nFine.\\n**Response B:**\\nBetter.\\nOverall, I prefer B.").first_wins
    0.0
    """
    answer = split_reasoning(text).answer
    # A thought may also come later, and what is quoted in it may look like its end.
    answer = answer.rpartition("</think>")[2].partition("<think>")[0].strip()
    verdicts = set(_verdicts(answer, is_truncated))
    if not verdicts and is_truncated:
        advice = "raise max_tokens, or a reasoning model's max_completion_tokens, in the judge's `request`"
        return Reply(None, f"the reply was cut off before its verdict; {advice}: {text[-100:]!r}")
    if len(verdicts) != 1:
        return Reply(None, f"unreadable reply: {text[:200]!r}")
    return Reply(FIRST_WINS[verdicts.pop()], text[-200:])


def _verdicts(answer: str, is_truncated: bool) -> Iterator[str]:
    # A fence or a block quote holds a quoted response, unless the reply ends with it.
    prose = FENCED.sub(lambda fence: fence[2] if fence.end() == len(answer) else "...", answer)
    prose = MARKED.sub(lambda marked: f"[[{marked[1]}]]", prose)  # tags may span lines
    if labels := _in_json(prose):
        yield from labels
        return
    lines = [line.strip() for line in prose.splitlines() if re.search(r"\w", line)]
    if is_truncated:
        lines = lines[:-1] or lines  # the "A" at the end may be the start of "A good answer"
    if not lines:
        return
    openings = [SENTENCE_END.split(line)[0] for line in lines]
    found = [_label(KEYED, sentence) for sentence in openings] + [_label(ANSWERED, lines[0])]
    if not _is_heading(openings[0], lines):
        found.append(_label(STATED, openings[0]))
    if not is_truncated and not lines[-1].startswith(">") and not lines[-1].rstrip("* ").endswith(":"):
        ending = SENTENCE_END.split(lines[-1])[-1]
        found += [_label(KEYED, ending), _label(STATED, ending), _label(ANSWERED, lines[-1]), _marked(ending)]
    yield from filter(None, found)


def _is_heading(opening: str, lines: list[str]) -> bool:
    """Returns whether the first sentence is only a title: "Response A", or an "A" before a "B"."""
    if len(_words(opening).split()) > 2:
        return False
    starts = {_words(re.split(r"[.:)]", line)[0]) for line in lines[1:-1]} - {_words(opening)}
    is_listed = not starts.isdisjoint(["a", "b"])
    return is_listed or opening != lines[0] or opening.startswith("#") or bool(HEADING.fullmatch(opening))


def _marked(sentence: str) -> str | None:
    """Reads the end of "B leaves out a step, so my verdict is [[A]]"."""
    before, *rest = MARKED.split(sentence[-2 * LONGEST_STATEMENT :])
    is_at_end = len(rest) == 2 and not rest[1].strip(" .!*$")
    return (
        rest[0].lower()
        if is_at_end and BEFORE_MARK.search(_words(before)) and not DOUBT.search(before)
        else None
    )


def _in_json(prose: str) -> list[str]:
    """Reads an object that ends the reply, such as {"reason": "...", "winner": "A"}."""
    for start in re.finditer(r"^ *\{", prose, re.MULTILINE):
        with suppress(ValueError, RecursionError):
            pairs = json.loads(prose[start.start() :], object_pairs_hook=list)
            values = (
                value
                for key, value in pairs
                if re.fullmatch(f"{KEYS}|answer", _words(key)) and isinstance(value, str)
            )
            return [label for value in values if (label := _label(STATED, value))]
    return []


def _label(pattern: re.Pattern[str], sentence: str) -> str | None:
    if len(sentence) > LONGEST_STATEMENT or re.search(r"^>|\?|~~|[<>=] ", sentence):
        return None
    match = pattern.fullmatch(_words(sentence))
    return match["label"] if match else None


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.lower()))
