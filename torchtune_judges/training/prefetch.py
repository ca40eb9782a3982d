"""Runs a recipe's sample-and-judge method `sampling.steps_ahead` steps before its result is trained on.

At step t, the method is called for step t + k, on the main thread. It samples with the weights that the
sampler has at that moment. Its judging is queued for one background thread, which takes the steps in order.
So the judge works while the policy trains, and no result depends on timing.

The weights that sampled a later step are gone after a resume. A checkpoint therefore stores those samples,
and they are replayed when the method is called again.
"""

import itertools
import logging
import random
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from torchtune_judges.concurrency.threads import judging, thread_pool
from torchtune_judges.config.blocks import SamplingConfig
from torchtune_judges.config.comparison import comparable
from torchtune_judges.config.schema import OnlineConfig
from torchtune_judges.data.loader import PromptBatch, PromptLoader
from torchtune_judges.errors import InputError
from torchtune_judges.judges.adapter import Judge, judge_rollouts
from torchtune_judges.judges.pairs import Judgement
from torchtune_judges.judges.protocol import OrderedPair, Verdict
from torchtune_judges.judges.state import JudgeState, stateful_parts
from torchtune_judges.models.weights import digest
from torchtune_judges.processes.timing import PhaseTimer
from torchtune_judges.processes.world import World
from torchtune_judges.records import Completion, Prompt, Rollout
from torchtune_judges.sampling.base import BaseSampler, Interruptible, completed
from torchtune_judges.training.spending import Spending
from torchtune_judges.training.weight_sync import sampler_lag

log = logging.getLogger(__name__)

T = TypeVar("T")
NOT_USED = (
    "Warning: sampling.steps_ahead has no effect, so each step waits for its own samples. For it to work, "
    "the recipe must call self.run.prefetched(self.prompts_to_preferences, batch, step)."
)
# The contents of `ahead_<rank>.json`: each rollout's completions, or its verdict, keyed by `_Step.keys`.
Stored = dict[str, Any]


class _Step:
    """What the recipe's method has sampled and judged for one step."""

    def __init__(self, number: int, batch: PromptBatch) -> None:
        self.number = number
        self.batch = batch
        self.begun_at = time.perf_counter()
        self.result: Any = None  # what the method returned
        self.done: Future[float] = Future()  # the time at which the judge finished this step
        self.rollouts: dict[str, Future[Rollout]] = {}
        self.verdicts: dict[str, Verdict] = {}
        self.judge_calls: list[Future[list[Judgement]]] = []
        self.has_new_samples = False  # as opposed to replayed ones
        self.has_replayed_verdicts = False

    def keys(self, prompts: Iterable[Prompt], cfg: SamplingConfig, taken: Collection[str]) -> list[str]:
        """Returns each rollout's storage key. A prompt that is sampled or judged again gets a suffix."""
        keys: dict[str, None] = {}
        for prompt in prompts:
            settings = f"{cfg.num_samples} {cfg.of_part(prompt.part).max_new_tokens} {cfg.temperature}"
            first = key = f"{self.number} {prompt.row} {prompt.repeat} {settings}"
            numbers = itertools.count(2)
            while key in taken or key in keys:
                key = f"{first} #{next(numbers)}"
            keys[key] = None
        return list(keys)


class RolloutPrefetcher:
    """Holds the steps that were started ahead of training. It makes no collective call."""

    def __init__(
        self,
        cfg: OnlineConfig,
        world: World,
        loader: PromptLoader,
        sampler: BaseSampler,
        judge_state: JudgeState,
        clock: PhaseTimer,
        spending: Spending,
    ) -> None:
        self.cfg = cfg
        self.world = world
        self.sampler = sampler
        self.judge_state = judge_state
        self.clock = clock
        self.spending = spending
        self.is_used = False  # until the recipe first calls `get`
        self._batches = iter(loader.fork())
        self._first_step, self._last_begun = loader.start.step + 1, loader.start.step
        self._steps: dict[int, _Step] = {}  # those that are not committed yet
        self._in_method: _Step | None = None
        self._thread = thread_pool(1)
        self._busy: list[tuple[float, float]] = []  # from a committed step's first sample to its last verdict
        self._stored: Stored = {}
        # An environment object cannot be stored for a judge to read again, so its verdicts are stored too.
        self._stores_verdicts = judge_state.saves_steps_ahead
        self._verdict_suffix = f" verdict of {digest(repr(comparable(cfg.judge)).encode())}"

    def get(self, method: Callable[[PromptBatch, int], T], batch: PromptBatch, step: int) -> T:
        """Returns `method(batch, step)`, and calls `method` for the steps ahead that it has not begun."""
        self.is_used = True
        with self.clock.phase("sample"):
            while self._last_begun < step + self.cfg.sampling.steps_ahead:
                if (upcoming := next(self._batches, None)) is None:
                    break
                self._last_begun, batches = upcoming
                self._begin(_Step(self._last_begun, next(batches)), method)
        if step not in self._steps or _places(self._steps[step].batch) != _places(batch):
            raise InputError(
                "sampling.steps_ahead: run.prefetched takes each step's batch as the loader gives it. "
                "To change the prompts, do that within prompts_to_preferences."
            )
        with self.clock.phase("judge"):
            self._steps[step].done.result()
        return self._steps[step].result

    def _begin(self, step: _Step, method: Callable[[PromptBatch, int], Any]) -> None:
        self._thread.submit(self._prepare_judge, step.number)
        self._steps[step.number] = self._in_method = step
        try:
            with self.sampler.recording(partial(self._sample, step)):
                step.result = method(step.batch, step.number)
            step.done = self._thread.submit(self._finish, step)
        except BaseException as error:
            step.done.set_exception(error)  # so that the save that follows does not wait for it
            raise
        finally:
            self._in_method = None

    def _sample(
        self,
        step: _Step,
        prompts: Sequence[Prompt],
        cfg: SamplingConfig,
        submit: Callable[[], list[Future[Rollout]]],
    ) -> list[Future[Rollout]]:
        keys = step.keys(prompts, cfg, step.rollouts)
        if all(key in self._stored for key in keys):
            stored = (tuple(map(Completion.from_json, self._stored[key])) for key in keys)
            futures = [completed(Rollout(*both)) for both in zip(prompts, stored, strict=True)]
        else:
            futures, step.has_new_samples = submit(), True
        step.rollouts |= zip(keys, futures, strict=True)
        return futures

    def submit(self, judge: Judge, rollouts: Iterable[Rollout]) -> Future[list[Judgement]]:
        """Queues rollouts for the judge's thread. They may be lazy, and still being sampled by servers."""
        step = self._in_method
        if step is None and self.is_used and stateful_parts(judge):
            raise InputError(
                "sampling.steps_ahead: a judge that keeps state has already seen later steps, so a resume "
                "could not repeat this call. Call the judge only from prompts_to_preferences."
            )
        if step is None or all(future.done() for future in step.rollouts.values()):
            rollouts = list(rollouts)  # if this samples, it must do so now
        future = self._thread.submit(self._judge, replace(judge, submit=None), rollouts, step)
        if step is not None:
            step.judge_calls.append(future)
        return future

    def _prepare_judge(self, step: int) -> None:
        """Seeds `random` and NumPy for the judge. torch's generator is left to the main thread."""
        self.spending.begin_step(step)
        seed = self.world.library_seed(self.cfg.seed, step)
        random.seed(seed)
        np.random.seed(seed)

    def _judge(self, judge: Judge, lazy_rollouts: Iterable[Rollout], step: _Step | None) -> list[Judgement]:
        rollouts = list(lazy_rollouts)
        if step is None or not self._stores_verdicts:
            return judge_rollouts(judge, rollouts)
        keys = step.keys((rollout.prompt for rollout in rollouts), self.cfg.sampling, step.verdicts)
        stored = [self._stored.get(key + self._verdict_suffix) for key in keys]
        if stored and all(stored) and not step.has_new_samples:
            verdicts, step.has_replayed_verdicts = list(map(_read_verdict, stored)), True
        else:
            verdicts = judge.compare(rollouts)
        step.verdicts |= zip(keys, verdicts, strict=True)
        return judge.judgements(rollouts, verdicts)

    def _finish(self, step: _Step) -> float:
        for call in step.judge_calls:
            call.result()  # raises the judge's error
        with judging():  # the judge's state may be on the GPU
            if step.has_replayed_verdicts:
                self.judge_state.restore_step_ahead(step.number)
            self.judge_state.snapshot(step.number)
        return time.perf_counter()

    def commit(self, step: int, times: Mapping[str, float]) -> dict[str, float]:
        """Drops a step that has been trained on, and returns its lag and how long each side was idle."""
        if not self.is_used:
            if step == self._first_step and self.world.is_main:
                log.warning(NOT_USED)
            return {}
        ended, sampling = self._steps.pop(step), self.cfg.sampling
        self._busy = [*self._busy[-sampling.steps_ahead :], (ended.begun_at, ended.done.result())]
        return {
            "lag": sampler_lag(step, sampling.steps_ahead, sampling.sync_every_n_steps),
            "trainer_idle_seconds": times["seconds/sample"] + times["seconds/judge"],
            "sampler_idle_seconds": self._idle_seconds(times["step_seconds"]),
        }

    @contextmanager
    def paused(self, step: int, interruptible: Interruptible) -> Iterator[None]:
        """Pauses for an evaluation. In this block the judge is idle, with its state as of `step`."""
        with interruptible():
            wait([one.done for one in self._steps.values()])
        self.world.seed_libraries(self.cfg.seed, step)
        self.spending.begin_step(step)
        with self.judge_state.as_committed():
            yield

    def _idle_seconds(self, seconds: float) -> float:
        """Returns for how many of the last `seconds` nothing was being sampled or judged."""
        now = time.perf_counter()
        running = [
            (one.begun_at, one.done.result() if _succeeded(one.done) else now) for one in self._steps.values()
        ]
        idle, covered = 0.0, now - seconds
        for start, end in [*self._busy, *running]:
            idle, covered = idle + max(0, start - covered), max(covered, end)
        return idle + max(0, now - covered)

    def wait_for_verdicts(self, timeout: float | None) -> None:
        """Waits for the judge. Call it before `state_dict`, to save as many verdicts as possible."""
        if self._stores_verdicts:
            wait([step.done for step in self._steps.values()], timeout)

    def state_dict(self) -> Stored:
        """Returns the finished rollouts of uncommitted steps, and any verdicts that they need."""
        stored: Stored = {}
        for step in self._steps.values():
            for key, future in step.rollouts.items():
                if _succeeded(future):
                    stored[key] = [completion.as_json() for completion in future.result().completions]
            if _succeeded(step.done):
                stored |= {key + self._verdict_suffix: asdict(one) for key, one in step.verdicts.items()}
        return stored

    def load_state_dict(self, stored: Stored) -> None:
        """Loads rollouts to replay. Drops episodes that need a stored verdict of this judge but lack one."""
        if self._stores_verdicts:
            judged = {_prefix(key) for key in stored if key.endswith(self._verdict_suffix)}
            stored = {key: value for key, value in stored.items() if _prefix(key) in judged}
        self._stored = stored

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _places(batch: PromptBatch) -> list[tuple[int, int]]:
    return [prompt.place for prompt in batch.prompts]


def _prefix(key: str) -> str:
    """Returns the part of a key that names the step and the prompt."""
    return " ".join(key.split()[:3])


def _read_verdict(fields: Any) -> Verdict:
    """Builds a `Verdict`. It ignores older checkpoints' `more_pairs`, which follow from the scores."""
    fields = {name: value for name, value in fields.items() if name != "more_pairs"}
    if fields.get("ordered_pairs"):
        fields["ordered_pairs"] = [OrderedPair(*pair) for pair in fields["ordered_pairs"]]
    return Verdict(**fields)


def _succeeded(future: Future[Any]) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None
