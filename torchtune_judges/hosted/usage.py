"""Counts of requests, tokens and money."""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from typing import Any

# Cost is counted in whole units this small, so that a sum does not depend on its order.
UNITS_PER_COST = 10**12
METRICS = ("judge/requests", "judge/input_tokens", "judge/output_tokens", "judge/cost")


@dataclass(frozen=True)
class Usage:
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_units: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __sub__(self, other: "Usage") -> "Usage":
        """Subtracts, but goes no lower than 0."""
        return Usage(*(max(0, a - b) for a, b in zip(astuple(self), astuple(other), strict=True)))

    def times(self, factor: float) -> "Usage":
        return Usage(*(round(factor * value) for value in astuple(self)))

    @property
    def cost(self) -> float:
        return self.cost_units / UNITS_PER_COST

    def as_metrics(self, has_price: bool) -> dict[str, float | None]:
        values = (self.requests, self.input_tokens, self.output_tokens, self.cost if has_price else None)
        return dict(zip(METRICS, values, strict=True))

    @classmethod
    def from_metrics(cls, line: Mapping[str, Any]) -> "Usage":
        requests, inputs, outputs, cost = (line.get(key) or 0 for key in METRICS)
        return cls(requests, inputs, outputs, round(cost * UNITS_PER_COST))


def describe_usage(metrics: Mapping[str, Any]) -> str:
    requests, inputs, outputs, cost = (metrics[key] for key in METRICS)
    if requests and not inputs:
        return f"{requests:,} requests, with no count of their tokens"
    text = f"{requests:,} requests, {inputs:,} tokens in and {outputs:,} out"
    return text if cost is None else f"{text}, at a cost of {describe_cost(cost)}"


def describe_total(steps: Iterable[Mapping[str, Any]]) -> str | None:
    """Sums a run's metrics. Returns None if it has asked no hosted model."""
    total = sum(map(Usage.from_metrics, steps), Usage())
    return describe_usage(total.as_metrics(total.cost > 0)) if total.requests else None


def describe_cost(cost: float) -> str:
    return f"{cost:,.2f}" if cost >= 1 else f"{cost:.3g}"
