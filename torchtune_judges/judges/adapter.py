"""Wraps any judge as a `Judge`, checks its answers, and judges lists or streams of rollouts."""

import inspect
import threading
from collections import UserList
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torchtune_judges.columns import RequiredColumns
from torchtune_judges.concurrency.threads import judging, no_grad, thread_pool, uses_gpu
from torchtune_judges.config.components import build
from torchtune_judges.errors import InputError, RunError, excerpt
from torchtune_judges.hosted.meter import Meter, collecting_meters
from torchtune_judges.judges.batching import checked_index, judge_all, refuses_threads
from torchtune_judges.judges.pairs import Judgement, prefer_finished, tie_if_equal
from torchtune_judges.judges.protocol import Verdict
from torchtune_judges.judges.ranking import rank_groups
from torchtune_judges.records import Rollout

TEXT_METHODS = ("run", "judge_all", "judge")


@dataclass(frozen=True)
class Judge:
    """A user's judge, with everything that it declares about itself. Make one with `as_judge`."""

    source: Any  # the user's object
    call: Callable[[Sequence[Rollout]], list[Verdict]]  # its answers, unchecked
    required_columns: RequiredColumns
    reward_names: Sequence[str] | None  # None if it does not declare them
    ranks_many: bool  # whether it takes more than two completions at once
    thread_safe: bool  # whether it takes small batches from several threads at once
    meters: Sequence[Meter] = ()  # of the hosted models that were built with it
    # The run's settings for its training judge
    length_control: Callable[[Verdict, Rollout], Verdict] | None = None
    prefer_finished: bool = False
    pairs_per_prompt: int = 1
    comparisons_per_prompt: int | None = None
    # With `sampling.steps_ahead`, this queues rollouts for the thread that judges in the background.
    submit: Callable[["Judge", Iterable[Rollout]], Future[list[Judgement]]] | None = None

    @property
    def named_parts(self) -> dict[str, Any]:
        return {"": self.source}

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        """Returns one checked verdict per rollout. A pairwise judge ranks more than two in rounds."""
        if self.submit is not None:
            return [judgement.verdict for judgement in self.submit(self, rollouts).result()]
        if not rollouts:
            return []
        if self.ranks_many or all(len(one.completions) <= 2 for one in rollouts):
            verdicts = self._ask(rollouts)
        else:
            of_two = replace(self, length_control=None).compare
            verdicts = rank_groups(of_two, rollouts, self.comparisons_per_prompt)
        results = []
        for rollout, verdict in zip(rollouts, verdicts, strict=True):
            verdict = tie_if_equal(verdict, rollout.completions)
            if self.length_control is not None:
                verdict = self.length_control(verdict, rollout)
            if self.prefer_finished:
                verdict = prefer_finished(verdict, rollout.completions)
            results.append(verdict)
        return results

    def judgements(self, rollouts: Sequence[Rollout], verdicts: Sequence[Verdict]) -> list[Judgement]:
        """Joins each rollout to its verdict, which may be a stored one."""
        return [Judgement(*both, self.pairs_per_prompt) for both in zip(rollouts, verdicts, strict=True)]

    def _ask(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        try:
            with judging(), no_grad():
                verdicts = self.call(rollouts)
        except Exception as error:
            _name_the_rows(error, rollouts)
            raise
        _check_count(self.source, verdicts, rollouts)
        for rollout, verdict in zip(rollouts, verdicts, strict=True):
            _check_verdict(self.source, verdict, rollout)
        return verdicts


def as_judge(judge: Any) -> Judge:
    """Normalises an object that has `compare`, or one of the text methods `run`, `judge_all` and `judge`."""
    if isinstance(judge, Judge):
        return judge
    columns = RequiredColumns(getattr(judge, "required_columns", {}))
    if _gives_verdicts(judge):
        return Judge(
            judge,
            judge.compare,
            columns,
            reward_names=getattr(judge, "reward_names", None),
            ranks_many=getattr(judge, "ranks_many", False),
            thread_safe=getattr(judge, "thread_safe", False),
        )
    text = _TextJudge(judge)
    # A lone `judge` method is called from threads in any case. But on a GPU it might draw random numbers or
    # synchronize while the sampler captures a graph, which CUDA forbids.
    thread_safe = getattr(judge, "thread_safe", text.batch_method is None and not uses_gpu())
    return Judge(judge, text.compare, columns, reward_names=(), ranks_many=False, thread_safe=thread_safe)


def _gives_verdicts(judge: Any) -> bool:
    """Returns whether to call `compare`. The most derived class decides, so no override is bypassed."""
    for owner in (judge, *type(judge).__mro__):
        methods = getattr(owner, "__dict__", {})
        if callable(methods.get("compare")):
            return True
        if any(hasattr(judge, name) and name in methods for name in TEXT_METHODS):
            return False
    raise InputError(f"{type(judge).__name__} is not a judge: it needs a method judge(prompt, candidates).")


class _TextJudge:
    """Gets verdicts from a judge that reads texts and only names a winner. Equal texts tie."""

    def __init__(self, judge: Any) -> None:
        self.inner = judge
        self.batch_method = getattr(judge, "run", None) or getattr(judge, "judge_all", None)
        self._one_at_a_time = threading.Lock() if refuses_threads(judge) else nullcontext()

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        differ = [len(set(rollout.texts)) > 1 for rollout in rollouts]
        asked = [rollout for rollout, ask in zip(rollouts, differ, strict=True) if ask]
        with self._one_at_a_time:
            winners = iter(self._winners(asked) if asked else [])
        return [Verdict("pair", next(winners)) if ask else Verdict("tie") for ask in differ]

    def _winners(self, rollouts: Sequence[Rollout]) -> list[int]:
        prompts, texts = [r.prompt.text for r in rollouts], [r.texts for r in rollouts]
        if self.batch_method is None:
            return judge_all(self.inner.judge, prompts, texts, pbar=False)
        quiet = {"pbar": False} if "pbar" in inspect.signature(self.batch_method).parameters else {}
        answers = self.batch_method(prompts, texts, **quiet)
        _check_count(self.inner, answers, rollouts)
        return [checked_index(a, len(t), p) for a, t, p in zip(answers, texts, prompts, strict=True)]


class GivenJudge(dict[str, Any]):
    """A config block for a judge object that was passed to `train`. Its `_component_` names the class."""

    def __init__(self, judge: Any) -> None:
        if isinstance(judge, type):
            raise InputError(f"judge: pass an object, {judge.__name__}(), and not its class.")
        super().__init__(_component_=f"{type(judge).__module__}.{type(judge).__qualname__}")
        self.judge = as_judge(judge)


def build_judge(block: Any, key: str = "judge", rank: int = 0) -> Judge:
    """Builds the judge that a config block names. A constructor that takes `rank` gets it."""
    if isinstance(block, GivenJudge):
        return block.judge
    with collecting_meters() as meters:
        return replace(as_judge(build(block, key, rank=rank)), meters=meters)


def judge_rollouts(judge: Any, rollouts: Sequence[Rollout]) -> list[Judgement]:
    """Returns each rollout with its checked verdict."""
    judge = as_judge(judge)
    return judge.judgements(rollouts, judge.compare(rollouts))


def judge_both_orders(judge: Any, rollouts: Sequence[Rollout]) -> list[tuple[Verdict, Verdict]]:
    """Judges each rollout as it is, and with its completions swapped, so that position bias cancels."""
    swapped = [replace(rollout, completions=rollout.completions[::-1]) for rollout in rollouts]
    verdicts = as_judge(judge).compare([*rollouts, *swapped])
    return list(zip(verdicts[: len(rollouts)], verdicts[len(rollouts) :], strict=True))


def judge_stream(
    judge: Any, stream: Iterable[Sequence[Rollout]], overlap: bool | None = None
) -> Sequence[Judgement]:
    """Judges the groups of rollouts that a sampler streams, and returns them in the order of their rows.

    With `overlap`, each group goes to a thread as it arrives. Otherwise all are judged at the end. The
    default is the judge's `thread_safe`. Which rollouts share a call never depends on timing.

    With `sampling.steps_ahead`, the run's judge works in the background, and reading the result waits for it.
    """
    judge = as_judge(judge)
    if judge.submit is not None:
        return _PendingJudgements(judge.submit(judge, _in_row_order(stream)))
    if not (judge.thread_safe if overlap is None else overlap):
        return judge_rollouts(judge, list(_in_row_order(stream)))
    pool = thread_pool()
    try:
        futures = []
        for rollouts in stream:
            futures.append(pool.submit(judge_rollouts, judge, rollouts))
            _raise_first_error(futures, timeout=0)
        _raise_first_error(futures, timeout=None)
        judgements = (judgement for future in futures for judgement in future.result())
        return sorted(judgements, key=lambda judgement: judgement.rollout.prompt.place)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class _PendingJudgements(UserList[Judgement]):
    """A list that waits for its items when it is first read."""

    def __init__(self, items: Future[list[Judgement]] | list[Judgement]) -> None:
        self._items = items  # UserList passes a list when it slices or adds

    @cached_property
    def data(self) -> list[Judgement]:  # type: ignore[override]
        return self._items.result() if isinstance(self._items, Future) else self._items


def _in_row_order(stream: Iterable[Sequence[Rollout]]) -> Iterator[Rollout]:
    """Yields rollouts in row order. It is lazy, so the thread that reads it waits for the sampler."""
    yield from sorted((one for group in stream for one in group), key=lambda rollout: rollout.prompt.place)


def _raise_first_error(futures: list[Future[Any]], timeout: float | None) -> None:
    for future in wait(futures, timeout, FIRST_EXCEPTION).done:
        future.result()


def _check_count(judge: Any, answers: Any, rollouts: Sequence[Rollout]) -> None:
    if not hasattr(answers, "__len__") or len(answers) != len(rollouts):
        raise InputError(
            f"{type(judge).__name__} must give one answer for each of {len(rollouts)} prompts, "
            f"got {excerpt(answers, 200)}."
        )


def _check_verdict(judge: Any, verdict: Any, rollout: Rollout) -> None:
    if not isinstance(verdict, Verdict):
        raise InputError(f"{type(judge).__name__}.compare must return Verdicts, got {verdict!r}.")
    if verdict.winner is not None:
        winner, loser = (
            checked_index(i, len(rollout.completions), rollout.prompt.text) for i in verdict.order
        )
        if winner == loser or (verdict.loser is None and len(rollout.completions) > 2):
            raise InputError(f"{type(judge).__name__}.compare must name a winner and another as the loser.")


def _name_the_rows(error: Exception, rollouts: Sequence[Rollout]) -> None:
    """Adds a note to a judge's exception that names the rows. Our own errors name their row already."""
    if not isinstance(error, InputError | RunError) and not hasattr(error, "__notes__"):
        text = getattr(error, "judged_prompt", None)
        prompts = [r.prompt for r in rollouts if r.prompt.text == text] or [r.prompt for r in rollouts]
        origins = list(dict.fromkeys(prompt.origin for prompt in prompts))
        more = f", and {len(origins) - 8} more" if len(origins) > 8 else ""
        error.add_note(f"The judge was judging {'; '.join(origins[:8])}{more}.")
