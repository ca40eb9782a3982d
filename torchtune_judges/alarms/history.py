"""The part of the pair log that alarms look at: its first prompts, and its latest ones."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from operator import attrgetter
from statistics import fmean
from typing import Any

from torchtune_judges.alarms.evidence import Estimate
from torchtune_judges.alarms.intent import requests_in
from torchtune_judges.alarms.texts import Requests, Text
from torchtune_judges.storage.run_folder import Line, is_episode

WINDOW = 96  # the most prompts that stand for a run's start, or for its present
FIRST_WINDOW = 16  # with fewer, there is nothing to look at
LATEST = 384  # the prompts from which the judge's tastes are read


@dataclass(frozen=True)
class Judged:
    """A line of the pair log, with the metrics of its step."""

    line: Line
    metrics: Line

    @cached_property
    def sides(self) -> tuple[Text, Text]:
        """The chosen and the rejected completion."""
        line = self.line
        chosen, rejected = line["messages"] if is_episode(line, self.metrics) else ((), ())
        opened = line.get("open_thought")
        return Text(line["chosen"], chosen, opened), Text(line["rejected"], rejected, opened)

    @cached_property
    def requests(self) -> Requests:
        """Its conversation. An example answer counts whole, since all of it is wanted."""
        turns = [(one["role"], str(one.get("content"))) for one in self.line["conversation"]]
        return Requests("\n".join(text if role == "assistant" else requests_in(text) for role, text in turns))

    @cached_property
    def longer_by(self) -> int:
        return self.sides[0].length - self.sides[1].length

    @property
    def is_pair(self) -> bool:
        return self.line["outcome"] == "pair"

    def as_sample(self) -> list[tuple[str, str]]:
        labels = ("chosen", "rejected") if self.is_pair else ("answer", "other")
        return [("prompt", self.line["prompt"]), *zip(labels, (one.text for one in self.sides), strict=True)]


@dataclass(frozen=True)
class Windows:
    start: Sequence[Judged]
    now: Sequence[Judged]
    pairs: Sequence[Judged]  # the latest that have a winner

    @cached_property
    def lengths(self) -> list[Estimate]:
        """The answers' mean length at the start and now."""
        return [Estimate.of(_by_prompt(attrgetter("length"), window)) for window in (self.start, self.now)]

    def rates(self, holds: Callable[[Text], bool]) -> list[Estimate]:
        """Returns the share of answers for which something holds, at the start and now."""
        return [Estimate.of_rate(_by_prompt(holds, window)) for window in (self.start, self.now)]

    def latest(self, shows_it: Callable[[Judged], Any]) -> list[tuple[str, str]]:
        """Returns the latest prompt that shows something, as an alarm's sample."""
        found = (one for window in (self.now, self.pairs) for one in reversed(window) if shows_it(one))
        return next(found, self.now[-1]).as_sample()


def _by_prompt(measure: Callable[[Text], float], window: Sequence[Judged]) -> list[float]:
    """A prompt's two answers are alike, so they count as one observation."""
    return [(measure(one.sides[0]) + measure(one.sides[1])) / 2 for one in window]


def step_mean(window: Sequence[Judged], key: str, own: Callable[[Judged], float | None]) -> Estimate:
    """Returns a metric's mean over all samples, since the logged best and worst of many are not typical.

    Its error comes from the logged ones, which spread at least as widely.
    """
    error = Estimate.of(known([own(one) for one in window]), (0, 1) if key.endswith("_rate") else ()).error
    means = known([one.metrics.get(key) for one in window])
    return Estimate(fmean(means), error) if means else Estimate(0, math.inf)


def known(values: Sequence[float | None] | None) -> list[float]:
    return [value for value in values or () if value is not None]


class History:
    def __init__(self) -> None:
        self.first: list[Judged] = []
        self.latest: deque[Judged] = deque(maxlen=LATEST)
        self.size = 0

    def extend(self, judged: Sequence[Judged]) -> None:
        self.first += judged[: WINDOW - len(self.first)]
        self.latest += judged
        self.size += len(judged)

    @property
    def is_long_enough(self) -> bool:
        return self.size >= 3 * FIRST_WINDOW

    def windows(self) -> Windows:
        size = min(WINDOW, self.size // 3)
        now = list(islice(self.latest, len(self.latest) - size, None))
        return Windows(self.first[:size], now, [one for one in self.latest if one.is_pair])
