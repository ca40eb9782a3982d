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
KEY = r"(?:answer|verdict|winner|choice|decision|preference|judge?ment|conclusion|preferred|better|best)"
KEYS = rf"(?:(?:the|my|final|overall|correct|{KEY}) )*{KEY}(?: (?:one|response))?"
LEAD_IN = r"(?:(?:so|thus|hence|therefore|overall|ultimately|on balance|in (?:conclusion|summary)|i think) )*"
WINS = r"(?:wins|is (?:the |clearly |slightly )*(?:better|best|winner|preferred|superior)(?: one| response)?)"
# These match a whole sentence, once it is reduced to its words.
KEYED = re.compile(rf"{LEAD_IN}{KEYS}(?: is)? (?:a (?=tie))?{LABEL}(?: {WINS})?")
STATED = re.compile(
    rf"{LEAD_IN}(?:i (?:would )?(?:prefer|choose|pick) |(?:it is|it s) a (?=tie))?"
    rf"{LABEL}(?: {WINS})?(?: overall)?"
)
MARKED = re.compile(
    r"(?:\[\[|\\boxed\{(?:\\text\{)?|<(?:answer|verdict|winner|choice)>)\s*(?:response )?(a|b|tie)\s*"
    r"(?:\]\]|\}+|</\w+>)",
    re.IGNORECASE,
)
HEADING = re.compile(r"\W*(?:response|assistant|option|candidate) [ab]\W*|\W*[ab]\W*:\W*", re.IGNORECASE)
DOUBT = re.compile(
    r"\b(?:not|never|if|or|unless|worse|loser|says|writes|ends|contains|claims)\b|n't|[\"\u201c]", re.I
)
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
    prose = MARKED.sub(lambda marked: f"[[{marked[1]}]]", prose)
    if labels := _in_json(prose):
        yield from labels
        return
    lines = [line.strip() for line in prose.splitlines() if re.search(r"\w", line)]
    if is_truncated and lines and not re.search(r"[\].*]$", lines[-1]):
        lines.pop()  # "A" may be the start of "A good answer"
    elif lines:
        yield from _in_last_line(lines[-1], is_alone=len(lines) == 1, is_truncated=is_truncated)
    for number, line in enumerate(lines):
        if (label := _label(KEYED, SENTENCE_END.split(line)[0])) or (
            number == 0 and (label := _label(STATED, SENTENCE_END.split(line)[0])) and _opens(lines)
        ):
            yield label


def _opens(lines: list[str]) -> bool:
    """Returns whether the first sentence, which names a label, is a verdict and not the start of a list."""
    first = SENTENCE_END.split(lines[0])[0]
    if len(_words(first).split()) > 2:
        return True
    others = (_words(re.split(r"[.:)]", line)[0]) for line in lines[1:])
    is_listed = any(
        word in ("a", "b", "response a", "response b") and word != _words(first) for word in others
    )
    return first == lines[0] and not HEADING.fullmatch(first) and not first.startswith("#") and not is_listed


def _in_last_line(line: str, is_alone: bool, is_truncated: bool) -> Iterator[str]:
    sentence = SENTENCE_END.split(line)[-1]
    if line.startswith(">") or sentence.rstrip("* ").endswith(":") or (is_truncated and not is_alone):
        return
    if label := _label(KEYED, sentence) or _label(STATED, sentence):
        yield label
    elif re.search(r"\]\][\s.*$]*$", sentence) and not DOUBT.search(sentence):
        yield from (label.lower() for label in MARKED.findall(sentence))


def _in_json(prose: str) -> list[str]:
    """Reads an object that ends the reply, such as {"reason": "...", "winner": "A"}."""
    for start in re.finditer(r"^\s*\{", prose, re.MULTILINE):
        with suppress(ValueError, RecursionError):
            pairs = json.loads(prose[start.start() :], object_pairs_hook=list)
            values = (
                value for key, value in pairs if re.fullmatch(KEYS, _words(key)) and isinstance(value, str)
            )
            return [label for value in values if (label := _label(STATED, value))]
    return []


def _label(pattern: re.Pattern[str], sentence: str) -> str | None:
    if len(sentence) > LONGEST_STATEMENT or re.search(r"^>|\?|~~|[<>=] ", sentence):
        return None
    match = pattern.fullmatch(_words(MARKED.sub(r" \1 ", sentence)))
    return match["label"] if match else None


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.lower()))
