"""Formats an evaluation's metrics as the rows of a table, for the terminal and the report."""

from dataclasses import dataclass

from torchtune_judges.evaluation.metrics import metric_names
from torchtune_judges.storage.run_folder import Line

ACCURACIES = ("accuracy", "length_baseline_accuracy")  # a reward of such a name may have any scale


@dataclass(frozen=True)
class MetricRow:
    """A row of the evaluation table, formatted as text. A win rate has no `before` and no `change`."""

    name: str
    before: str
    after: str
    interval: str  # of `after`
    change: str
    change_interval: str

    @classmethod
    def read(cls, name: str, metrics: Line) -> "MetricRow":
        is_share = name.endswith(("win_rate", "abstain_rate")) or name in ACCURACIES

        def number(key: str, sign: str = "") -> str:
            value = metrics.get(key)
            return "" if value is None else format(value, sign + (".0%" if is_share else ".2f"))

        def interval(key: str, sign: str = "") -> str:
            low, high = (number(f"{key}_{side}", sign) for side in ("low", "high"))
            return f"{low} to {high}" if low else ""

        now, start, change = (f"eval/{kind}{name}" for kind in ("", "start/", "change/"))
        return cls(
            name, number(start), number(now), interval(now), number(change, "+"), interval(change, "+")
        )


def read_metric_rows(metrics: Line) -> list[MetricRow]:
    """Returns the evaluation table's rows, without missing metrics or abstain rates of 0."""
    names = [name for name in metric_names(metrics) if metrics[f"eval/{name}"] is not None]
    return [
        MetricRow.read(name, metrics) for name in names if metrics[f"eval/{name}"] or "abstain" not in name
    ]
