"""Rewards for a correct final answer."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchtune_judges.chat.reasoning import split_reasoning
from torchtune_judges.config.components import Number, PositiveCount, check_arguments
from torchtune_judges.errors import InputError
from torchtune_judges.rewards.arguments import (
    LogExtra,
    check_lists,
    completion_texts,
    thread_safe,
    token_lists,
)
from torchtune_judges.rewards.grading.pool import grade_all

NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?")


@thread_safe
def accuracy_reward(
    completions: Sequence[Any], solution: Sequence[Any], log_extra: LogExtra | None = None, **kwargs: Any
) -> list[float | None]:
    r"""Gives 1.0 where the final answer equals the gold, else 0.0, and None where the gold is unreadable.

    >>> completions = [[{"role": "assistant", "content": r"\boxed{\frac{1}{3}}"}], r"\boxed{\frac{1}{2}}"]
    >>> accuracy_reward(completions, solution=[r"\frac{1}{3}"] * 2)
    [1.0, 0.0]
    """
    texts = completion_texts(completions)
    check_lists(completions=texts, solution=solution)
    grades = grade_all(solution, texts)
    if log_extra is not None:
        log_extra("solution", list(solution))
        log_extra("gold_parsed", [grade.gold for grade in grades])
        log_extra("answer_parsed", [grade.answer for grade in grades])
        log_extra("grader_gave_up", [grade.gave_up for grade in grades])
    return [None if grade.gold is None else float(grade.correct) for grade in grades]


@thread_safe
def last_number_reward(
    completions: Sequence[Any], solution: Sequence[Any], log_extra: LogExtra | None = None, **kwargs: Any
) -> list[float | None]:
    """Applies `accuracy_reward` to the last number in the text, for a model that answers in a sentence.

    >>> last_number_reward(["Of 2,000 bolts, 1,124 are left.", "1124 - 2 = 1122", "None."], [1124] * 3)
    [1.0, 0.0, 0.0]
    """
    numbers = (["", *NUMBER.findall(text)][-1] for text in completion_texts(completions))
    return accuracy_reward([number.replace(",", "") for number in numbers], solution, log_extra)


@thread_safe
def keyword_reward(completions: Sequence[Any], keywords: Sequence[Any], **kwargs: Any) -> list[float | None]:
    """Gives the share of a row's keywords that start a word of the answer, in any case, or None without any.

    A row has a list of keywords, or a text of them with commas.

    >>> keyword_reward(["Plants need Light.", "Delight."], [["light", "plant", "water", "air"], "light, air"])
    [0.5, 0.0]
    """
    answers = kwargs.get("completion_answers") or completion_texts(completions)
    check_lists(completions=answers, keywords=keywords)
    shares: list[float | None] = []
    for answer, cell in zip(answers, keywords, strict=True):
        listed = cell if isinstance(cell, list | tuple) else [] if cell is None else str(cell).split(",")
        words = [re.escape(str(word).strip()) for word in listed if str(word).strip()]
        found = [bool(re.search(rf"(?<!\w){word}", answer, re.IGNORECASE)) for word in words]
        shares.append(sum(found) / len(found) if found else None)
    return shares


@thread_safe
def reasoning_accuracy_reward(
    completions: Sequence[Any],
    solution: Sequence[Any],
    reasoning_delimiters: Sequence[str] | None = None,
    log_extra: LogExtra | None = None,
    **kwargs: Any,
) -> list[float | None]:
    r"""Applies `accuracy_reward` to the text after the last delimiter. Unfinished reasoning earns 0.0.

    Without delimiters, that is `</think>`, or else whatever ends the reasoning in the model's family.

    >>> reasoning_accuracy_reward([r"<think>\boxed{1}?</think> \boxed{2}", r"<think>\boxed{2}"], [2, 2])
    [1.0, 0.0]
    """
    texts, delimiters = completion_texts(completions), reasoning_delimiters
    if delimiters is None:
        return accuracy_reward(list(map(_after_reasoning, texts)), solution, log_extra)
    if isinstance(delimiters, str) or not delimiters or not all(isinstance(d, str) and d for d in delimiters):
        raise InputError(f"reasoning_delimiters must be a list of non-empty strings, got {delimiters!r}.")
    answers = [
        text[max((text.rfind(d) + len(d) for d in delimiters if d in text), default=len(text)) :]
        for text in texts
    ]
    return accuracy_reward(answers, solution, log_extra)


def _after_reasoning(text: str) -> str:
    reasoning, answer = split_reasoning(text)
    if "</think>" in text and "</think>" not in reasoning:
        return text.rpartition("</think>")[2]
    return answer if reasoning else ""


@thread_safe
@dataclass(frozen=True)
class _CosineScaled:
    max_len: int
    wrong: tuple[float, float]  # the value at length 0, and at `max_len`
    correct: tuple[float, float]
    __name__ = "cosine_scaled_reward"

    def __call__(
        self,
        completions: Sequence[Any],
        solution: Sequence[Any],
        completion_ids: Sequence[Sequence[int]],
        **kwargs: Any,
    ) -> list[float | None]:
        check_lists(completions=completions, solution=solution, completion_ids=completion_ids)
        accuracies = accuracy_reward(completions, solution, kwargs.get("log_extra"))
        return [
            None if accuracy is None else self._value(len(ids), *(self.correct if accuracy else self.wrong))
            for accuracy, ids in zip(accuracies, token_lists(completion_ids), strict=True)
        ]

    def _value(self, length: int, short: float, long: float) -> float:
        return long + (short - long) * (1 + math.cos(math.pi * min(length / self.max_len, 1))) / 2


@check_arguments
def get_cosine_scaled_reward(
    max_len: PositiveCount,
    min_value_wrong: Number = -1.0,
    max_value_wrong: Number = -0.5,
    min_value_correct: Number = 0.5,
    max_value_correct: Number = 1.0,
) -> _CosineScaled:
    r"""Favours short right answers and long wrong ones, along a cosine (arXiv 2502.03373, appendix C.1).

    >>> get_cosine_scaled_reward(max_len=100)([r"\boxed{4}", r"\boxed{5}"], [4, 4], [[0] * 50] * 2)
    [0.75, -0.75]
    """
    return _CosineScaled(max_len, (min_value_wrong, max_value_wrong), (max_value_correct, min_value_correct))
