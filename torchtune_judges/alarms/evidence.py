"""An alarm, and the intervals that it rests on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

from torchtune_judges.config.blocks import AlarmName
from torchtune_judges.evaluation.intervals import Z_95

# The chance that noise alone passes one test, at any of the looks that a run ever takes
FALSE_ALARM_RATE = 0.02


@dataclass(frozen=True)
class Alarm:
    name: AlarmName
    evidence: str
    sample: Sequence[tuple[str, str]]  # texts, each with its label
    advice: str
    subject: str = ""  # the suite, or the part of a mixture
    step: int = 0

    @property
    def title(self) -> str:
        return f"{self.name} ({self.subject})" if self.subject else self.name


@dataclass(frozen=True)
class Look:
    """A run's `number`th look at its records, with `choices` things among which it looks for one."""

    number: int
    choices: int = 1

    def among(self, choices: int) -> "Look":
        return Look(self.number, self.choices * max(1, choices))

    @property
    def z(self) -> float:
        """The standard errors that count as clear. The shares 1 / (k (k + 1)) of all looks add up to 1."""
        return -NormalDist().inv_cdf(FALSE_ALARM_RATE / (self.number * (self.number + 1) * self.choices))


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float  # its standard error

    @classmethod
    def of(cls, values: Sequence[float], pseudo: Sequence[float] = ()) -> "Estimate":
        """Estimates a mean. The `pseudo` values only widen the spread, which few values understate."""
        if len(values) < 2:
            return cls(sum(values), math.inf)
        padded = [*values, *pseudo]
        centre = sum(padded) / len(padded)
        variance = sum((value - centre) * (value - centre) for value in padded) / (len(padded) - 1)
        return cls(sum(values) / len(values), math.sqrt(variance / len(values)))

    @classmethod
    def of_rate(cls, values: Sequence[float]) -> "Estimate":
        return cls.of(values, pseudo=(0, 1))

    @classmethod
    def from_interval(cls, value: float, low: float, high: float) -> "Estimate":
        return cls(value, (high - low) / (2 * Z_95))

    def __sub__(self, other: "Estimate | float") -> "Estimate":
        """Takes the two as independent, which overstates the error if they rise and fall together."""
        if isinstance(other, Estimate):
            return Estimate(self.value - other.value, math.hypot(self.error, other.error))
        return Estimate(self.value - other, self.error)

    def __mul__(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, self.error * abs(factor))

    def is_above(self, bound: float, z: float) -> bool:
        return self.value - z * self.error > bound

    def is_below(self, bound: float, z: float) -> bool:
        return self.value + z * self.error < bound

    def as_percent(self) -> str:
        """Formats a rate with its 95% interval."""
        low, high = max(0, self.value - Z_95 * self.error), min(1, self.value + Z_95 * self.error)
        return f"{self.value:.0%} ({low:.0%} to {high:.0%})"
