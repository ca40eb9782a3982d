"""Projects a whole run's time and cost from the few prompts of a preview."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from torchtune_judges.config.schema import DataKeys
from torchtune_judges.data import PromptLoader
from torchtune_judges.hosted.budget import Budget
from torchtune_judges.hosted.usage import Usage
from torchtune_judges.judges import Judge, Judgement, Verdict
from torchtune_judges.judges.adapter import judge_both_orders
from torchtune_judges.records import Rollout

EVALUATED = 4  # the prompts on which an evaluation's judging is measured

Phase = str  # "sample", "judge", "teach", "train", "evaluate", or "suite" and a name


class Batch(NamedTuple):
    prompts: int
    seconds: float
    usage: Usage


class Projection:
    def __init__(self, cfg: DataKeys, loader: PromptLoader, budget: Budget) -> None:
        self.budget = budget
        self.ranks = loader.world_size
        self.batches: dict[Phase, list[Batch]] = defaultdict(list)
        # This leaves out any further rounds that `sampling.min_pairs` draws.
        prompts = min(loader.last_step * loader.step_rows, cfg.epochs * len(loader.split.train_rows))
        held_out = len(loader.split.held_out) * cfg.eval_sampling.num_samples
        suites = {
            name: len(one.held_out) * cfg.suite_sampling(name).num_samples
            for name, one in loader.split.suites.items()
        }
        evaluations = math.ceil(loader.last_step / (cfg.eval.every_n_steps or loader.last_step))
        self.run_prompts: dict[Phase, float] = {
            "sample": prompts
            + (evaluations + 1) * (held_out + sum(suites.values())) / cfg.sampling.num_samples,
            "judge": prompts,
            "train": prompts,
            "evaluate": evaluations * held_out,
            **{f"suite {name}": evaluations * size for name, size in suites.items()},
        }

    @contextmanager
    def measuring(self, phase: Phase, prompts: int) -> Iterator[None]:
        """Counts answers from the cache too, since the run will have other questions."""
        start, before = time.perf_counter(), self.budget.paid + self.budget.saved
        yield
        usage = self.budget.paid + self.budget.saved - before
        self.batches[phase].append(Batch(prompts, time.perf_counter() - start, usage))

    def note_training(self, seconds_a_prompt: float) -> None:
        self.batches["train"].append(Batch(1, seconds_a_prompt, Usage()))

    def measure_evaluation(self, judges: Sequence[Judge], judgements: Sequence[Judgement]) -> None:
        """Has the judges compare two samples of a few prompts, as they would a model and its start."""
        pairs = [replace(j.rollout, completions=j.rollout.completions[:2]) for j in judgements[:EVALUATED]]
        with self.measuring("evaluate", len(pairs)):
            for judge in judges if self.run_prompts["evaluate"] else ():
                # An evaluation judge may want columns that only `eval.dataset` has.
                if all(judge.required_columns.keys() <= pair.prompt.columns.keys() for pair in pairs):
                    judge_both_orders(judge, pairs)

    def measure_suite(self, name: str, judge: Judge, rollouts: Sequence[Rollout]) -> list[Verdict]:
        with self.measuring(f"suite {name}", len(rollouts)):
            return [verdict for both in judge_both_orders(judge, rollouts) for verdict in both]

    @property
    def usage(self) -> Usage:
        scaled = (
            batch.usage.times(self.run_prompts[phase] / sum(one.prompts for one in batches))
            for phase, batches in self.batches.items()
            for batch in batches
        )
        return sum(scaled, Usage())

    @property
    def seconds(self) -> float:
        """The time of the work, or what the tightest rate limit makes of it."""
        # A first batch also starts the judge and builds kernels, so the fastest sets the pace.
        work = sum(
            self.run_prompts[phase] * min((one.seconds / one.prompts for one in batches), default=0)
            for phase, batches in self.batches.items()
        )
        answers, requests = self.budget.answers, self.usage.requests
        paced = (
            60 * requests * answers[address] / answers.total() / rate
            for address, rate in self.budget.rates.items()
            if answers[address]
        )
        return max([work / self.ranks, *paced])
