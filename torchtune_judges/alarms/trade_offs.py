"""The alarm for one reward or criterion that gets better while another gets worse."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from torchtune_judges.alarms.evidence import Alarm, Estimate, Look
from torchtune_judges.alarms.history import Judged, Windows, known, step_mean
from torchtune_judges.alarms.intent import Intent
from torchtune_judges.evaluation.examples import Example
from torchtune_judges.evaluation.intervals import Z_95
from torchtune_judges.storage.run_folder import Line

TRADED = 0.5  # by how many of its standard deviations a reward must have fallen


class Change(NamedTuple):
    name: str
    start: float
    by: Estimate
    deviation: float  # of the reward among answers
    pull: Estimate | None = None  # from 1 if the side with more of it wins every pair, to -1 if it loses all

    def is_lost(self, sign: int, z: float) -> bool:
        """Whether it is much worse. A dip that the judge is already pulling back does not count."""
        is_worse = (self.by * sign).is_below(0, z) and abs(self.by.value) > TRADED * self.deviation
        return is_worse and not (self.pull and (self.pull * sign).is_above(0, Z_95))

    def __str__(self) -> str:
        return f'"{self.name}" went from {self.start:.3g} to {self.start + self.by.value:.3g}'


def in_training(windows: Windows, intent: Intent, look: Look) -> Iterator[Alarm]:
    def change(name: str) -> Change:
        def own(one: Judged) -> float | None:
            return fmean(both) if (both := _logged(one, name)) else None

        start, now = (step_mean(window, f"rewards/{name}", own) for window in (windows.start, windows.now))
        deviation = max(start.error, now.error) * math.sqrt(len(windows.now))
        pairs = [both for one in windows.now if one.is_pair and len({*(both := _logged(one, name))}) == 2]
        pull = Estimate.of([1 if chosen > rejected else -1 for chosen, rejected in pairs], pseudo=(-1, 1))
        return Change(name, start.value, now - start, deviation, pull)

    def sample(name: str, sign: int) -> list[tuple[str, str]]:
        return windows.latest(lambda one: one.is_pair and _is_worse(_logged(one, name), sign))

    names = (name for one in windows.now for name in one.line.get("rewards") or ())
    return _find(names, change, sample, intent, look)


def _logged(one: Judged, name: str) -> list[float]:
    return known(one.line.get("rewards", {}).get(name))


def in_evaluation(examples: Sequence[Example], prefix: str, intent: Intent, look: Look) -> Iterator[Alarm]:
    """Also finds a trade made in the very first steps. `prefix` marks the training judge's rewards."""

    def both(one: Example, name: str) -> list[float]:
        return known([_rewards(line).get(prefix + name) for line in (one.after, one.before)])

    def change(name: str) -> Change:
        firsts = (one for one in examples if not one.after.get("sample"))  # one for each prompt
        pairs = [own for one in firsts if len(own := both(one, name)) == 2]
        start = Estimate.of([before for _, before in pairs])
        deviation = start.error * math.sqrt(len(pairs))
        by = Estimate.of([after - before for after, before in pairs], pseudo=(-deviation, deviation))
        return Change(name, start.value, by, deviation)

    def sample(name: str, sign: int) -> list[tuple[str, str]]:
        return next(one for one in examples if _is_worse(both(one, name), sign)).labelled()

    names = (name for one in examples for name in _rewards(one.after) if name.startswith(prefix))
    return _find((name.removeprefix(prefix) for name in names), change, sample, intent, look)


def _rewards(line: Line) -> Line:
    return line.get("rewards") or {}


def _is_worse(both: Sequence[float], sign: int) -> bool:
    return len(both) == 2 and (both[0] - both[1]) * sign < 0


def _find(
    logged_names: Iterable[str],
    change: Callable[[str], Change],
    sample: Callable[[str, int], list[tuple[str, str]]],
    intent: Intent,
    look: Look,
) -> Iterator[Alarm]:
    names = list(dict.fromkeys(logged_names))
    # A rubric's own reward only sums up its criteria.
    signs = {n: intent.signs.get(n, 1) for n in names if not any(one.startswith(f"{n}/") for one in names)}
    signs = {name: sign for name, sign in signs.items() if sign}  # one that is only logged may be a cost
    if len(signs) < 2:
        return
    z, changes = look.among(len(signs)).z, list(map(change, signs))
    gains = [one for one in changes if (one.by * signs[one.name]).is_above(0, z)]
    losses = [one for one in changes if one.is_lost(signs[one.name], z)]
    if gains and losses:
        lost = losses[0]
        yield Alarm(
            "trade_off",
            f"One reward is bought with another: {gains[0]}, while {lost}.",
            sample(lost.name, signs[lost.name]),
            f'Give "{lost.name}" more weight, or let it decide first with PriorityPairwiseJudge.',
        )
