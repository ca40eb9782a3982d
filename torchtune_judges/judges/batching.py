"""Calls a judge of texts on a batch of prompts, from threads, and checks its answers."""

import operator
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from typing import Any

from tqdm import tqdm

from torchtune_judges.concurrency.threads import no_grad, thread_pool
from torchtune_judges.errors import InputError


def refuses_threads(judge: Any) -> bool:
    """Returns whether a judge, or the object whose method it is, has `thread_safe = False`."""
    return not getattr(getattr(judge, "__self__", judge), "thread_safe", True)


def check_candidates(candidates: Sequence[str]) -> None:
    if isinstance(candidates, str) or len(candidates) < 2:
        raise InputError(f"Each prompt needs a list of at least two candidates, got {candidates!r}.")


def check_batch(prompts: Sequence[str], completions: Sequence[Sequence[str]]) -> None:
    if len(prompts) != len(completions):
        raise InputError(
            f"Got {len(prompts)} prompts and {len(completions)} lists of candidates. Each prompt needs one."
        )
    for candidates in completions:
        check_candidates(candidates)


def checked_index(answer: Any, count: int, prompt: str) -> int:
    """Returns the answer as an int, and raises unless it is the index of one of `count` candidates."""
    # A bool is refused: `return a > b` reads as "the first is better" but would choose the second.
    value = answer.item() if getattr(answer, "ndim", None) == 0 else answer
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 0 <= value < count:
        raise InputError(
            f"The judge answered {answer!r} for the prompt {prompt[:60]!r}. "
            f"It must return a candidate's index, an int from 0 to {count - 1}."
        )
    return operator.index(value)


def judge_all(
    judge_fn: Callable[[str, list[str]], int],
    prompts: Sequence[str],
    completions: Sequence[Sequence[str]],
    pbar: bool = True,
) -> list[int]:
    """Returns the index of the better candidate for each prompt, in the prompts' order.

    The calls come from threads, unless `judge_fn` or its object has `thread_safe = False`.

    >>> judge_all(lambda prompt, texts: texts.index(prompt), ["a", "b"], [["a", "b"]] * 2, pbar=False)
    [0, 1]
    """
    check_batch(prompts, completions)

    def judge_one(prompt: str, candidates: Sequence[str]) -> int:
        with no_grad():
            try:
                answer = judge_fn(prompt, list(candidates))
            except Exception as error:
                error.judged_prompt = prompt  # type: ignore[attr-defined]
                raise
            return checked_index(answer, len(candidates), prompt)

    tasks = list(zip(prompts, completions, strict=True))
    if refuses_threads(judge_fn):
        return [judge_one(*task) for task in tqdm(tasks, "Judging", disable=not (pbar and tasks))]
    pool = thread_pool()
    try:
        futures = [pool.submit(judge_one, *task) for task in tasks]
        for future in tqdm(as_completed(futures), "Judging", len(futures), disable=not (pbar and futures)):
            future.result()
        return [future.result() for future in futures]
    finally:
        # After an error, do not wait for calls that may hang.
        pool.shutdown(wait=False, cancel_futures=True)
