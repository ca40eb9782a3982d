"""Runs judges in threads, and tracks the calls in progress so that no CUDA graph is captured meanwhile."""

import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from tqdm import tqdm

from torchtune_judges.errors import InputError

MAX_THREADS = 32

LONGEST_WAIT = 600  # seconds. A call that an earlier run in this process abandoned may never end.

_changed = threading.Condition()
_calls: list[int] = []  # the thread id of each call in progress


def no_grad() -> AbstractContextManager[Any]:
    """Turns autograd off in this thread, without loading torch for a judge that has no use for it."""
    torch = sys.modules.get("torch")
    return torch.no_grad() if torch else nullcontext()


def uses_gpu() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.cuda.is_initialized()


def thread_pool(size: int = MAX_THREADS) -> ThreadPoolExecutor:
    """Returns a pool whose threads use the caller's GPU. By default they would use GPU 0 on every rank."""
    if not uses_gpu():
        return ThreadPoolExecutor(size, "judge")
    cuda = sys.modules["torch"].cuda
    return ThreadPoolExecutor(size, "judge", cuda.set_device, (cuda.current_device(),))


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


@contextmanager
def judging() -> Iterator[None]:
    """Marks a judge's call as in progress, for `judges_paused`."""
    with _changed:
        _calls.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _calls.remove(threading.get_ident())
            _changed.notify_all()


@contextmanager
def judges_paused() -> Iterator[None]:
    """Waits until no other thread is judging, and lets none begin within this block.

    A judge may draw random numbers on the GPU, or wait for it. Either can break a CUDA graph's capture.
    """
    with _changed:
        _changed.wait_for(lambda: set(_calls) <= {threading.get_ident()}, LONGEST_WAIT)
        yield
