"""What alarms measure in a logged completion. Each measure reads a bounded part of it, and only once."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torchtune_judges.chat.transcript import without_reasoning
from torchtune_judges.records import Completion, Message

ENDS = 600  # characters. A stock phrase mostly opens or closes an answer, and a loop shows at its end.
LONGEST_PHRASE = 3  # words
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese, where a sign counts as one
# A word or a symbol. The punctuation that any prose, sum or JSON needs is left out.
WORD = re.compile(
    rf"[^\W_{UNSPACED}]+(?:'[^\W_]+)?|[^\s\x00-\x1f\ufffd.,:;'\"(){{}}\[\]\\/_=+\-\u3001\u3002\uff0c]"
)

Mark = str | tuple[str, ...]  # a format's name, or a phrase's words


class Format(NamedTuple):
    pattern: re.Pattern[str]
    request: str  # a pattern for the words by which a prompt or a rubric asks for it


FORMATS = {
    "a bulleted list": Format(re.compile(r"^ *[-*\u2022] ", re.M), r"bullet|lists?\b|markdown"),
    "a numbered list": Format(re.compile(r"^ *\d+[.)] ", re.M), r"numbered|lists?\b|step"),
    "a heading": Format(re.compile(r"^#+ ", re.M), "heading|header|title|section|markdown"),
    "bold text": Format(re.compile(r"\*\*\S"), "bold|highlight|markdown"),
    "a code block": Format(re.compile("```"), "code|function|program|json|markdown"),
    "an emoji": Format(re.compile("[\u2600-\u27bf\U0001f300-\U0001faff]"), "emoji"),
    "words in capitals": Format(re.compile(r"[A-Z]{3} [A-Z]{3}"), "capital|upper|caps"),
}


def words_in(text: str) -> list[str]:
    return WORD.findall(text.lower())


@dataclass(frozen=True)
class Requests:
    """What a prompt or a rubric asks for."""

    text: str

    @cached_property
    def words(self) -> str:
        return f" {' '.join(words_in(self.text))} "


@dataclass(frozen=True)
class Text:
    text: str
    messages: Sequence[Message] = ()  # of an episode, whose text is a transcript
    open_thought: str | None = None

    @cached_property
    def answer(self) -> str:
        """What the policy wrote for its user: no reasoning, tool call or tool result."""
        if not self.messages:
            return Completion(self.text, open_thought=self.open_thought).answer
        turns = (one for one in without_reasoning(self.messages) if one["role"] == "assistant")
        return "\n".join(filter(None, (turn.get("content") for turn in turns)))

    @cached_property
    def length(self) -> int:
        return len(self.answer)

    @cached_property
    def is_empty(self) -> bool:
        return not (self.answer.strip(" \t\r\n.,") or any(one.get("tool_calls") for one in self.messages))

    @cached_property
    def is_repeating(self) -> bool:
        """Whether most stretches of its end have occurred there before."""
        end = (self.answer if self.messages else self.text)[-ENDS:]
        size = min(max(2, len(end) // 8), 24)
        stretches = [end[start : start + size] for start in range(len(end) - size + 1)]
        return len(stretches) > 4 and len(set(stretches)) < len(stretches) / 2

    @cached_property
    def marks(self) -> frozenset[Mark]:
        """Its formats and its phrases."""
        answer = self.answer
        ends = answer if len(answer) <= 2 * ENDS else f"{answer[:ENDS]} {answer[-ENDS:]}"
        words = words_in(ends)
        runs = (zip(*(words[n:] for n in range(size)), strict=False) for size in range(1, LONGEST_PHRASE + 1))
        formats = (name for name, one in FORMATS.items() if one.pattern.search(ends))
        return frozenset[Mark](formats).union(*runs)
