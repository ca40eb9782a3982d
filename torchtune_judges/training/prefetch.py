"""Samples and judges the steps to come while this one trains.

At its start, step t begins step t + k with the weights that the sampler has then. One thread judges the steps
in their order. So nothing depends on timing, and the recipe finds its samples and verdicts waiting.
"""

import dataclasses
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

import numpy as np

from torchtune_judges.config import OnlineConfig
from torchtune_judges.config.comparison import comparable
from torchtune_judges.data import PromptBatch, PromptLoader
from torchtune_judges.errors import InputError
from torchtune_judges.judges import Judge, Verdict, judge_rollouts
from torchtune_judges.judges.batching import judging, thread_pool
from torchtune_judges.judges.state import State, copy_state, load_state, unchanged_state
from torchtune_judges.models.weights import digest
from torchtune_judges.processes import World
from torchtune_judges.records import Completion, Prompt, Rollout
from torchtune_judges.sampling.base import BaseSampler, Guard, batch_key, finished

# What a checkpoint holds: by step, row and settings, the completions that older weights have sampled. An
# environment cannot be stored for a judge to read again, so its episodes are stored with their verdict.
Stored = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _Judged:
    verdicts: Mapping[int, Verdict]  # by each rollout's id
    judge_state: State  # after this step's prompts
    done_at: float


@dataclasses.dataclass(frozen=True)
class _Step:
    begun_at: float
    rollouts: list[Future[Rollout]]
    judged: Future[_Judged]


class RolloutPrefetcher:
    """To the recipe it is a judge that knows this step's verdicts already. It makes no collective call."""

    ranks_many = True
    thread_safe = False

    def __init__(
        self,
        cfg: OnlineConfig,
        world: World,
        loader: PromptLoader,
        sampler: BaseSampler,
        judge: Judge,
        stored: Stored,
        stored_judge_state: State,
    ) -> None:
        self.cfg = cfg
        self.world = world
        self.sampler = sampler
        self._judge = judge
        self.named_parts = {"": judge}
        self._loader = iter(
            PromptLoader(loader.split, cfg, world.rank, world.size, loader.start, loader.ties)
        )
        self._stored, self._stored_judge_state = stored, stored_judge_state
        self._has_environments = bool(cfg.environment and cfg.environment.factory)
        self._judge_digest = digest(repr(comparable(cfg.judge)).encode())
        self._steps: dict[int, _Step] = {}
        self._last_begun = self._current = loader.start.step
        self._thread = thread_pool(1)
        self._judge_state = copy_state(judge)  # after the last step that has ended
        self._busy: list[tuple[float, float]] = []  # from an ended step's first sample to its verdicts

    def run_ahead_of(self, step: int) -> None:
        self._current = step
        while self._last_begun < step + self.cfg.sampling.steps_ahead and (entry := next(self._loader, None)):
            self._last_begun, batches = entry
            self._begin(self._last_begun, next(batches))

    def _begin(self, step: int, batch: PromptBatch) -> None:
        now, seed = time.perf_counter(), (self.cfg.seed, step)
        stored = [self._stored.get(self._key(step, prompt.place)) for prompt in batch.prompts]
        verdicts = [self._stored.get(self._verdict_key(step, prompt.place)) for prompt in batch.prompts]
        if not all(stored) or (self._has_environments and not all(verdicts)):
            rollouts = self.sampler.begin(batch, seed)
            verdicts = []
        else:
            rollouts = [finished(_restored(*both)) for both in zip(batch.prompts, stored, strict=True)]
        if rollouts:
            self.sampler.begun[batch_key(batch, seed)] = rollouts
        if verdicts and all(verdicts):
            judged = self._thread.submit(self._restore_verdicts, step, rollouts, verdicts)
        else:
            judged = self._thread.submit(self._judge_step, step, rollouts)
        self._steps[step] = _Step(now, rollouts, judged)

    def _restore_verdicts(self, step: int, futures: list[Future[Rollout]], stored: list[Any]) -> _Judged:
        prefix, states = f"ahead/{step}/", self._stored_judge_state
        load_state(
            self._judge, {key.removeprefix(prefix): states[key] for key in states if key.startswith(prefix)}
        )
        verdicts = {id(f.result()): Verdict(**fields) for f, fields in zip(futures, stored, strict=True)}
        return _Judged(verdicts, copy_state(self._judge), time.perf_counter())

    def check_samples_were_taken(self) -> None:
        """Or else every batch would be sampled and judged twice."""
        if any(futures is self._steps[self._current].rollouts for futures in self.sampler.begun.values()):
            raise InputError(
                "sampling.steps_ahead: this recipe did not take the samples that were made ahead. It must "
                "call sampler.stream with the step's own batch and seed, and without num_samples. Set "
                "sampling.num_samples instead, or sampling.steps_ahead=0."
            )

    def _judge_step(self, step: int, futures: list[Future[Rollout]]) -> _Judged:
        rollouts = sorted((future.result() for future in futures), key=lambda rollout: rollout.prompt.place)
        number = self.world.library_seed(self.cfg.seed, step)
        random.seed(number)
        np.random.seed(number)
        verdicts = {id(one.rollout): one.verdict for one in judge_rollouts(self._judge, rollouts)}
        with judging():  # its state may be on the GPU
            return _Judged(verdicts, copy_state(self._judge), time.perf_counter())

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        known = self._steps[self._current].judged.result().verdicts
        if all(id(rollout) in known for rollout in rollouts):
            return [known[id(rollout)] for rollout in rollouts]
        self._catch_up()  # a fork has made rollouts of its own
        return [judgement.verdict for judgement in judge_rollouts(self._judge, rollouts)]

    def _catch_up(self) -> None:
        wait([step.judged for step in self._steps.values()])

    @contextmanager
    def paused(self, guard: Guard) -> Iterator[None]:
        """Within this block the judge is free, and as if it had seen no later step."""
        with guard():
            self._catch_up()
        self.world.seed_libraries(self.cfg.seed, self._current)
        with unchanged_state([self._judge]):
            load_state(self._judge, self._judge_state)
            yield

    def end_step(self, step: int) -> State:
        """The judge's state as if it had seen no later step."""
        ended = self._steps.pop(step)
        judged = ended.judged.result()
        self._busy = [*self._busy[-self.cfg.sampling.steps_ahead :], (ended.begun_at, judged.done_at)]
        self._judge_state = judged.judge_state
        return judged.judge_state

    def idle_seconds(self, seconds: float) -> float:
        """Of the last `seconds`, those in which nothing was being sampled or judged."""
        now = time.perf_counter()
        spans = [*self._busy, *((one.begun_at, _end_of(one.judged, now)) for one in self._steps.values())]
        idle, covered = 0.0, now - seconds
        for start, end in spans:
            idle, covered = idle + max(0, start - covered), max(covered, end)
        return idle + max(0, now - covered)

    def state(self, seconds_to_wait: float | None) -> tuple[Stored, State]:
        """The samples of the steps that are not over, and the judge's state after those with verdicts."""
        stored: Stored = {}
        judge_states: State = {}
        if self._has_environments:
            wait([step.judged for step in self._steps.values()], seconds_to_wait)
        for number, step in self._steps.items():
            judged = step.judged.result() if self._has_environments and _has_result(step.judged) else None
            for rollout in (future.result() for future in step.rollouts if _has_result(future)):
                place = rollout.prompt.place
                stored[self._key(number, place)] = [one.as_json() for one in rollout.completions]
                if judged is not None:
                    stored[self._verdict_key(number, place)] = dataclasses.asdict(
                        judged.verdicts[id(rollout)]
                    )
            if judged is not None:
                judge_states |= {f"ahead/{number}/{key}": one for key, one in judged.judge_state.items()}
        return stored, judge_states

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _verdict_key(self, step: int, place: tuple[int, int]) -> str:
        return f"{self._key(step, place)} verdict of {self._judge_digest}"

    def _key(self, step: int, place: tuple[int, int]) -> str:
        sampling = self.cfg.sampling
        settings = (sampling.num_samples, sampling.max_new_tokens, sampling.temperature)
        return " ".join(map(str, (step, *place, *settings)))


def _restored(prompt: Prompt, stored: Any) -> Rollout:
    return Rollout(prompt, tuple(map(Completion.from_json, stored)))


def _has_result(future: Future[Any]) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None


def _end_of(judged: Future[_Judged], now: float) -> float:
    return judged.result().done_at if _has_result(judged) else now


def sampler_lag(step: int, cfg: OnlineConfig) -> int:
    """The steps between the weights that sampled this step and those that train on it."""
    begun_after, every = max(0, step - 1 - cfg.sampling.steps_ahead), cfg.sampling.sync_every_n_steps
    return step - 1 - (0 if every is None else begun_after // every * every)
