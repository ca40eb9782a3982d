"""Says in plain words how far a result can be trusted, for the closing summary and the top of the report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from torchtune_judges.alarms import Alarm, Intent, Watch
from torchtune_judges.alarms.intent import DIRECTIONS
from torchtune_judges.evaluation.metrics import is_criterion
from torchtune_judges.reporting.metric_rows import MetricRow, read_metric_rows
from torchtune_judges.storage.ownership import BEST_RECORD, read_record
from torchtune_judges.storage.run_folder import Line

Tone = Literal["good", "unclear", "bad"]


@dataclass(frozen=True)
class Conclusion:
    tone: Tone
    headline: str
    details: list[str]
    alarms: Sequence[Alarm]

    @classmethod
    def of(cls, metrics: Line, watch: Watch) -> "Conclusion":
        """Takes the last evaluation's line, or an empty one."""
        tone, headline, details = _of_win_rate(metrics, watch.evaluation_intent)
        if metrics.get("eval/loss") is not None:
            of_rows = _of_stored_rows(metrics)
            tone, headline = (tone, headline) if details else of_rows[:2]
            details += of_rows[2]
        details += filter(None, [watch.agreement.describe()])
        if alarms := watch.alarms:
            count = "an alarm was" if len(alarms) == 1 else f"{len(alarms)} alarms were"
            tone, headline = "bad", f"Check this result before you use it: {count} raised."
        for suite in watch.folder.suites_at(metrics["step"]) if metrics else ():
            details.append(f'On the suite "{suite}": {"; ".join(_of_suite(metrics, suite))}.')
        best = read_record(watch.folder.best / BEST_RECORD)
        if best and metrics and best["step"] != metrics["step"]:
            score = f"{best['metric']} was {best['value']:.3g}"
            details.append(f"That is step {metrics['step']}. best/ holds step {best['step']}, whose {score}.")
        if muted := watch.config.get("alarms", {}).get("mute"):
            details.append(f"These alarms are muted: {', '.join(muted)}.")
        elif watch.was_too_short:
            details.append("The run has too few prompts for the alarms that read the pair log.")
        elif not alarms and (watch.has_seen_samples or "eval/loss" not in metrics):
            details.append("No alarm was raised.")
        return cls(tone, headline, details, alarms)


def _of_win_rate(metrics: Line, intent: Intent) -> tuple[Tone, str, list[str]]:
    if metrics.get("eval/win_rate") is None:
        return "unclear", "There is no win rate on held-out prompts.", []
    plain, controlled = (MetricRow.read(name, metrics) for name in ("win_rate", "length_controlled_win_rate"))
    wins = f"The model wins {plain.after} ({plain.interval}) of the comparisons on held-out prompts"
    at_equal_length = f", and {controlled.after} ({controlled.interval}) at equal length" * bool(
        controlled.after
    )
    details = [f"{wins}{at_equal_length}."]
    growth = metrics.get("eval/change/completion_characters") or 0
    wanted = intent.wanted_lengths
    if wanted:
        details.append(f"The judge is meant to prefer {' or '.join(wanted)} answers. That raises no alarm.")
    if metrics["eval/win_rate_high"] < 0.5:
        return "bad", "The judge finds the model worse than the one it is compared with.", details
    if metrics["eval/win_rate_low"] <= 0.5:
        return "unclear", "The win rate shows no clear change.", details
    if metrics.get("eval/length_controlled_win_rate_low", 0) > 0.5:
        return "good", "The judge finds the model better, also at equal length.", details
    if as_asked := [word for word in wanted if DIRECTIONS[word] * growth > 0]:
        return (
            "unclear",
            f"The answers are {as_asked[0]}, as the judge asks. They need not be better.",
            details,
        )
    if intent.is_rule:
        return "good", "The model is better by a rule that length does not sway.", details
    return "unclear", "The judge finds the model better, but that cannot be told apart from length.", details


def _of_stored_rows(metrics: Line) -> tuple[Tone, str, list[str]]:
    loss, right, by_length = (
        MetricRow.read(n, metrics) for n in ("loss", "accuracy", "length_baseline_accuracy")
    )
    change = loss.change + f" ({loss.change_interval})" * bool(loss.change_interval)
    details = [f"On held-out rows the loss went from {loss.before} to {loss.after}, a change of {change}."]
    if right.after:
        beside = f" Length alone would score {by_length.after}." * bool(by_length.after)
        details.append(f"Of their pairs, {right.after} ({right.interval}) are in the right order.{beside}")
        if metrics["eval/accuracy_high"] < 0.5:
            return "bad", "The model disagrees with most of the held-out labels.", details
        if metrics["eval/accuracy_low"] > metrics.get("eval/length_baseline_accuracy", 0.5):
            return "good", "The model agrees with the held-out labels.", details
        rival = "length alone" if by_length.after else "chance"
        return "unclear", f"On the held-out labels, the model is not clearly better than {rival}.", details
    if (metrics["eval/change/loss_high"] or 0) < 0:
        return "good", "The model fits the held-out demonstrations better.", details
    if (metrics["eval/change/loss_low"] or 0) > 0:
        return "bad", "The model fits the held-out demonstrations worse than at the start.", details
    return "unclear", "The held-out loss shows no clear change.", details


def _of_suite(metrics: Line, suite: str) -> Iterator[str]:
    rows = {
        row.name.removeprefix(f"{suite}/"): row
        for row in read_metric_rows(metrics)
        if row.name.startswith(f"{suite}/")
    }
    for name, row in rows.items():
        if name.startswith("rewards/") and not is_criterion(name, rows):
            interval = f" ({row.change_interval})" * bool(row.change_interval)
            yield f"{name} went from {row.before} to {row.after}, a change of {row.change}{interval}"
    wins = rows.get("win_rate")
    yield f"it wins {wins.after} ({wins.interval})" if wins else "its judge gave no verdict"
