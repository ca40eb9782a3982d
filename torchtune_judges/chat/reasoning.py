"""Tells a model's reasoning from its answer, whichever way its family marks them."""

import re
from collections.abc import Container
from typing import NamedTuple


class Thought(NamedTuple):
    opening: str
    closing: str


# A model may mention these in an answer, so they count only at the start of a text.
TAGGED = (
    Thought("<think>", "</think>"),
    Thought("[THINK]", "[/THINK]"),
    Thought("<|channel>thought", "<channel|>"),
    Thought("<thinking>", "</thinking>"),
    Thought("<thought>", "</thought>"),
    Thought("<seed:think>", "</seed:think>"),
    Thought("◁think▷", "◁/think▷"),
    Thought("<|START_THINKING|>", "<|END_THINKING|>"),
    Thought("<|inner_prefix|>", "<|inner_suffix|>"),
)

# In these families a turn is a series of messages, and these patterns find the one with the reasoning.
HARMONY = Thought(
    r"<\|channel\|>\s*+analysis(?:(?!to=)[^<]|<\|constrain\|>)*+(?:<\|message\|>|\Z)", r"<\|end\|>"
)
MUSE = Thought(r"to=self<\|message\|>", r"<\|eom\|>")
INKLING = Thought(r"<\|content_thinking\|>", r"<\|end_message\|>")
CHANNEL_START = re.compile(
    r"\s*+(?:<\|start\|>assistant\s*)?(?:to=[\w.-]*+\s*)?<\|(?:channel|message|content_thinking|content_text)\|>"
)
CHANNEL_THOUGHT = re.compile("|".join(rf"{a}(.*?)(?:{b}|\Z)" for a, b in (HARMONY, MUSE, INKLING)), re.DOTALL)
CHANNEL_MARKUP = re.compile(
    r"<\|start\|>\w*|<\|(?:channel|constrain)\|>\w*|(?:to=user)?<\|message\|>"
    r"|<\|(?:end|eom|call|return|message_model|content_text|end_message)\|>"
)
# A tokenizer that has all the tokens of one row is of that family.
MARKER_TOKENS = (
    *TAGGED,
    ("<|channel>", "<channel|>"),
    ("<|start|>", "<|channel|>", "<|message|>", "<|end|>"),
    ("<|start|>", "<|message|>", "<|eom|>"),
    ("<|message_model|>", "<|content_thinking|>", "<|content_text|>", "<|end_message|>"),
)


class Parts(NamedTuple):
    reasoning: str
    answer: str


def split_reasoning(text: str, opened: str | None = None) -> Parts:
    """Splits a model's text. An unfinished thought has no answer, and a text without one is all answer.

    `opened` is the marker that the prompt left open, or "" if it left none. If that is unknown, a closing
    marker without an opening one is taken to end a thought that the prompt began.

    >>> split_reasoning("<|channel>thought\\nIt could be 1<channel|>7")
    Parts(reasoning='It could be 1', answer='7')
    >>> split_reasoning("It could be 1", opened="<think>")
    Parts(reasoning='It could be 1', answer='')
    """
    if not opened and CHANNEL_START.match(text):
        thoughts = ["".join(groups) for groups in CHANNEL_THOUGHT.findall(text)]
        pieces = CHANNEL_MARKUP.split(CHANNEL_THOUGHT.sub("", text))
        return Parts(_joined(thoughts), _joined(pieces))
    if opened is None:
        opened = "" if _leading_thought(text) else _implied_opening(text)
    if not text.lstrip().startswith(opened):  # a model may repeat the marker
        text = opened + text
    thoughts = []
    while (thought := _leading_thought(text)) is not None:
        inside, _, text = text.lstrip().removeprefix(thought.opening).partition(thought.closing)
        thoughts.append(inside)
    return Parts(_joined(thoughts), text.lstrip() if thoughts else text)


def open_thought(prompt: str, prefill: str = "") -> str:
    """Returns the marker of the thought that a rendered prompt leaves open, or "".

    `prefill` is the start of the model's turn, if the prompt ends with one.
    """
    if (thought := _leading_thought(prefill)) is not None and thought.closing not in prefill:
        return thought.opening
    end = prompt.rstrip().removesuffix(prefill.strip()).rstrip()
    still_open = (one.opening for one in TAGGED if end.endswith(one.opening) and one.closing not in prefill)
    return next(still_open, "")


def marker_tokens(vocabulary: Container[str]) -> set[str]:
    """Returns the special tokens that must stay in a text, or its reasoning and answer would run together."""
    return {token for row in MARKER_TOKENS if all(one in vocabulary for one in row) for token in row}


def _leading_thought(text: str) -> Thought | None:
    start = text.lstrip()
    return next((thought for thought in TAGGED if start.startswith(thought.opening)), None)


def _implied_opening(text: str) -> str:
    for opening, closing in TAGGED:
        before, found, after = text.partition(closing)
        is_mentioned = before.endswith(tuple(" `'\"")) and re.match(r""" [a-z]|[`'".,?]""", after)
        if found and opening not in before and not is_mentioned:
            return opening
    return ""


def _joined(pieces: list[str]) -> str:
    return "\n".join(filter(None, map(str.strip, pieces)))
