"""Lets a slow judge work on finished prompts while the rest are still being sampled."""

from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any

from torchtune_judges.judges.adapter import is_thread_safe, judge_rollouts
from torchtune_judges.judges.batching import thread_pool
from torchtune_judges.judges.protocol import BatchJudge, Judgement
from torchtune_judges.records import Rollout


def judge_stream(
    judge: BatchJudge, finished_rollouts: Iterable[Sequence[Rollout]], overlap: bool | None = None
) -> list[Judgement]:
    """Judges rollouts that come in finished_rollouts, and returns them in the order of their rows.

    With `overlap`, each wave goes to a thread as it comes; otherwise this thread judges all at the end. The
    default is the judge's `thread_safe`. Which rollouts share a call never depends on timing.
    """
    if not (is_thread_safe(judge) if overlap is None else overlap):
        return judge_rollouts(
            judge, sorted((r for wave in finished_rollouts for r in wave), key=lambda r: r.prompt.place)
        )
    pool = thread_pool()
    try:
        futures = []
        for wave in finished_rollouts:
            futures.append(pool.submit(judge_rollouts, judge, wave))
            _raise_first_error(futures, timeout=0)
        _raise_first_error(futures, timeout=None)
        return sorted(
            (j for future in futures for j in future.result()), key=lambda j: j.rollout.prompt.place
        )
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _raise_first_error(futures: list[Future[Any]], timeout: float | None) -> None:
    for future in wait(futures, timeout, FIRST_EXCEPTION).done:
        future.result()
