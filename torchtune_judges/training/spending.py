"""Gives all the hosted models of a run one budget over all ranks, and reports what each step has paid."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import astuple
from functools import partial
from typing import Any

from torchtune_judges.hosted.cache import FILE_NAME
from torchtune_judges.hosted.meter import sharing
from torchtune_judges.hosted.usage import Usage
from torchtune_judges.judges.state import meters_of
from torchtune_judges.processes.shutdown import open_store
from torchtune_judges.processes.world import World
from torchtune_judges.storage.ledger import Ledger
from torchtune_judges.storage.run_folder import RunFolder, read_lines


class Spending:
    """`askers` are the judges and the simulated user. Every rank must call each method but `begin_step`."""

    def __init__(self, askers: Sequence[Any], folder: RunFolder, world: World) -> None:
        self.folder = folder
        self.world = world
        groups = [meters_of(asker) for asker in askers]
        self.meters = [meter for group in groups for meter in group]
        self.has_price = any(meter.price for meter in self.meters)
        self._shared = ExitStack()
        self.budget = self._shared.enter_context(sharing(groups, folder.path / FILE_NAME, world.size))
        if world.size > 1 and self.budget.max_cost is not None:
            self.budget.add_to_total = partial(open_store().add, "cost")
        self._earlier: dict[int, Usage] = {}  # the ledger at the start, by step
        self._reported = 0, Usage()  # the last step, and its metrics so far

    def keep_ledger(self, starts_anew: bool) -> None:
        """Goes on from what the run has spent before, and stores each request from here on."""
        ledger, by_step = Ledger(self.folder, self.world.rank), defaultdict[int, Usage](Usage)
        if self.world.is_main and starts_anew:
            ledger.set_aside()
        if not self.meters:
            return
        for step, *counts in ledger.entries() if self.world.is_main else ():
            by_step[step] += Usage(*counts)
        self._earlier = by_step
        self.budget.spent_before = self.world.from_main(sum(by_step.values(), Usage()))
        self.budget.record = lambda step, usage: ledger.append([step, *astuple(usage)])

    def resume(self, last_step: int) -> None:
        """Lets coming steps report what the log lacks. Call it once the log is rewound to `last_step`.

        A step that is taken again gets its answers from the cache, and reports what they once cost.
        """
        self.begin_step(last_step)
        if not (self.meters and self.world.is_main):
            return
        logged = sum(map(Usage.from_metrics, read_lines(self.folder.metrics)), Usage())
        self._reported = last_step, Usage.from_metrics(self.folder.last_metrics())
        paid = sum((usage for step, usage in self._earlier.items() if step <= last_step), Usage())
        later = {step: usage for step, usage in self._earlier.items() if step > last_step}
        if logged.requests > paid.requests:  # a run that ended early has logged its steps ahead too
            later = {last_step + 1: sum(later.values(), paid) - logged}
        else:
            self.budget.carry_over(last_step, paid - logged)
        for step, usage in later.items():
            self.budget.carry_over(step, usage)

    def begin_step(self, step: int) -> None:
        self.budget.step = step

    def take_metrics(self, step: int, is_last: bool = False) -> dict[str, float | None]:
        """Returns the step's `judge/` metrics. A second call adds what its evaluation has paid.

        With `is_last`, they include the steps that were judged ahead and will not be taken.
        """
        if not self.meters:
            return {}
        last_step, usage = self._reported
        own = self.budget.take(sys.maxsize if is_last else step)
        usage = sum(self.world.gather(own), usage if step == last_step else Usage())
        self._reported = step, usage
        return usage.as_metrics(self.has_price)

    def wind_down(self, timeout: float) -> None:
        """Sends no more requests, and waits until all ranks have stored the answers to those in flight."""
        if self.meters:
            self.budget.close(timeout)
            self.world.barrier()

    def close(self) -> None:
        """Waits for this rank's answers in flight, and leaves the judges as they were before the run."""
        self._shared.close()
