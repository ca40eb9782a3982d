"""Rewards for a completion's form, whatever its answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchtune_judges.config.components import Count, Number, PositiveCount, check_arguments
from torchtune_judges.errors import InputError
from torchtune_judges.rewards.arguments import check_lists, completion_texts, thread_safe, token_lists


@thread_safe
def think_format_reward(completions: Sequence[Any], **kwargs: Any) -> list[float]:
    """Gives 1.0 to a text that starts with its only `<think>` and closes it, else 0.0.

    Where `rendered_prompts` shows that the chat template wrote the opening tag, that tag counts.

    >>> think_format_reward(["<think>2 + 2</think> 4", "<think>2 + 2", "4"])
    [1.0, 0.0, 0.0]
    """
    texts = completion_texts(completions)
    prompts = kwargs.get("rendered_prompts") or [""] * len(texts)
    check_lists(completions=texts, rendered_prompts=prompts)
    whole = [
        "<think>" + text if p.rstrip().endswith("<think>") else text
        for p, text in zip(prompts, texts, strict=True)
    ]
    return [float(t.startswith("<think>") and t.count("<think>") == 1 and "</think>" in t) for t in whole]


@thread_safe
@dataclass(frozen=True)
class _RepetitionPenalty:
    ngram_size: int
    max_penalty: float
    __name__ = "repetition_penalty_reward"

    def __call__(self, completion_ids: Sequence[Sequence[int]], **kwargs: Any) -> list[float]:
        return [self._penalty(ids) for ids in token_lists(completion_ids)]

    def _penalty(self, ids: list[int]) -> float:
        ngrams = [tuple(ids[i : i + self.ngram_size]) for i in range(len(ids) - self.ngram_size + 1)]
        repeats = len(ngrams) - len(set(ngrams))
        return self.max_penalty * repeats / len(ngrams) if repeats else 0.0


@check_arguments
def get_repetition_penalty_reward(
    ngram_size: PositiveCount = 3, max_penalty: Number = -1.0
) -> _RepetitionPenalty:
    """Returns a reward of `max_penalty` times the share of repeated token n-grams (arXiv 2502.03373, C.2).

    >>> get_repetition_penalty_reward(ngram_size=2)([[1, 2, 3], [7, 7, 7, 7, 7]])
    [0.0, -0.75]
    """
    if max_penalty > 0:
        raise InputError(f"max_penalty must be 0 or negative, or it would reward repeats, got {max_penalty}.")
    return _RepetitionPenalty(ngram_size, max_penalty)


@thread_safe
@dataclass(frozen=True)
class _OverlongPunishment:
    max_completion_len: int
    soft_punish_cache: int
    __name__ = "soft_overlong_punishment_reward"

    def __call__(self, completion_ids: Sequence[Sequence[int]], **kwargs: Any) -> list[float]:
        free = self.max_completion_len - self.soft_punish_cache
        excess = [len(ids) - free for ids in token_lists(completion_ids)]
        return [0.0 if n <= 0 else -n / max(n, self.soft_punish_cache) for n in excess]


@check_arguments
def get_soft_overlong_punishment(
    max_completion_len: PositiveCount, soft_punish_cache: Count
) -> _OverlongPunishment:
    """Returns a reward that falls from 0.0 to -1.0 as a completion nears `max_completion_len`.

    It falls over the last `soft_punish_cache` tokens. From arXiv 2503.14476, equation 13.

    >>> get_soft_overlong_punishment(100, 20)([[0] * 80, [0] * 90, [0] * 120])
    [0.0, -0.5, -1.0]
    """
    if soft_punish_cache > max_completion_len:
        raise InputError(
            f"soft_punish_cache ({soft_punish_cache}) exceeds max_completion_len ({max_completion_len})."
        )
    return _OverlongPunishment(max_completion_len, soft_punish_cache)
