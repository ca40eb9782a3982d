"""Tells a model's reasoning from its answer, whichever way its family marks them."""

import re
from collections.abc import Container
from typing import NamedTuple


class Thought(NamedTuple):
    opening: str
    closing: str


THINK = Thought("<think>", "</think>")
MISTRAL = Thought("[THINK]", "[/THINK]")
GEMMA = Thought("<|channel>thought", "<channel|>")
# A model may mention these in an answer, so they count only at the start of a text.
TAGGED = (
    THINK,
    MISTRAL,
    GEMMA,
    Thought("<thinking>", "</thinking>"),
    Thought("<thought>", "</thought>"),
    Thought("<seed:think>", "</seed:think>"),
    Thought("◁think▷", "◁/think▷"),
    Thought("<|START_THINKING|>", "<|END_THINKING|>"),
    Thought("<|inner_prefix|>", "<|inner_suffix|>"),
)

# In these families a turn is a series of messages, and each one's header names its channel.
HARMONY = Thought("<|channel|>analysis<|message|>", "<|end|>")
MUSE = Thought("to=self<|message|>", "<|eom|>")
INKLING = Thought("<|content_thinking|>", "<|end_message|>")
CHANNEL_START = re.compile(
    r"\s*+(?:<\|start\|>assistant\s*)?(?:to=[\w.-]*+\s*)?<\|(?:channel|message|content_thinking|content_text)\|>"
)
CHANNEL_THOUGHT = re.compile(
    "|".join(rf"{re.escape(a)}(.*?)(?:{re.escape(b)}|\Z)" for a, b in (HARMONY, MUSE, INKLING)), re.DOTALL
)
CHANNEL_MARKUP = re.compile(
    r"<\|start\|>\w*|<\|(?:channel|constrain)\|>\w*|(?:to=user)?<\|message\|>"
    r"|<\|(?:end|eom|call|return|message_model|content_text|end_message)\|>"
)
# A tokenizer that has all the tokens of one row is of that family.
CHANNEL_TOKENS = (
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
    if CHANNEL_START.match(text):
        thoughts = ["".join(groups) for groups in CHANNEL_THOUGHT.findall(text)]
        pieces = CHANNEL_MARKUP.split(CHANNEL_THOUGHT.sub("", text))
        return Parts(_joined(thoughts), _joined(pieces))
    if _leading_thought(text) is None:
        text = (_implied_opening(text) if opened is None else opened) + text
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
    is_open = (end.endswith(one.opening) and one.closing not in prefill for one in TAGGED)
    return next((one.opening for one, found in zip(TAGGED, is_open, strict=True) if found), "")


def channel_tokens(vocabulary: Container[str]) -> set[str]:
    """Returns the special tokens that must stay in a text, or its reasoning and answer would run together."""
    return {token for row in CHANNEL_TOKENS if all(one in vocabulary for one in row) for token in row}


def _leading_thought(text: str) -> Thought | None:
    start = text.lstrip()
    return next((thought for thought in TAGGED if start.startswith(thought.opening)), None)


def _implied_opening(text: str) -> str:
    closed = (one for one in TAGGED if one.closing in text)
    return next((one.opening for one in closed if one.opening not in text.partition(one.closing)[0]), "")


def _joined(pieces: list[str]) -> str:
    return "\n".join(filter(None, map(str.strip, pieces)))
