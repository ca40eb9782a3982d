"""Plain warnings about a run, from its metrics."""

from collections.abc import Sequence

from torchtune_judges.reporting.entropy import entropy_advice
from torchtune_judges.reporting.statistics import mean
from torchtune_judges.reporting.ties import WINDOW, tie_advice
from torchtune_judges.run_folder import Line


def find_symptoms(steps: Sequence[Line]) -> list[str]:
    checks = (_collapsing_length, entropy_advice, _identical_samples, tie_advice, _gamed_judge)
    found = (check(steps) for check in checks)
    warnings = [warning for warning in found if warning]
    for part in part_names(steps):
        own = [
            {
                key.removeprefix(f"{part}/"): line[key]
                for key in line
                if key == "step" or key.startswith(f"{part}/")
            }
            for line in steps
        ]
        if advice := tie_advice([line for line in own if "num_prompts" in line]):
            warnings.append(f"{part}: {advice}")
    return warnings


def part_names(steps: Sequence[Line]) -> list[str]:
    """Those of the run's mixture."""
    return sorted({key.split("/")[0] for line in steps for key in line if key.endswith("/num_prompts")})


def _collapsing_length(steps: Sequence[Line]) -> str | None:
    window = max(1, min(WINDOW, len(steps) // 2))
    first, last = (
        mean(line["completion_tokens"] for line in part) for part in (steps[:window], steps[-window:])
    )
    if first is None or last is None or last > first / 4:
        return None
    return (
        f"Length is collapsing: completions fell from {first:.0f} to {last:.0f} tokens. Read the last pairs. "
        "If they are no answers, lower optimizer.lr or raise loss.beta, and export an earlier checkpoint."
    )


def _identical_samples(steps: Sequence[Line]) -> str | None:
    rate = mean(line["identical_rate"] for line in steps[-WINDOW:])
    if rate is None or rate < 0.5:
        return None
    return (
        f"Samples have become identical: in the last steps, {rate:.0%} of prompts got the same text twice, "
        "which teaches nothing. Unless the task is learned, raise sampling.temperature or lower optimizer.lr."
    )


def _gamed_judge(steps: Sequence[Line]) -> str | None:
    evaluations = [line for line in steps if line.get("eval/training_judge/win_rate") is not None]
    if not evaluations or (last := evaluations[-1])["eval/win_rate"] is None:
        return None
    if last["eval/training_judge/win_rate_low"] <= 0.5 or last["eval/win_rate_low"] > 0.5:
        return None
    return (
        f"The training judge may be gamed: its win rate is {last['eval/training_judge/win_rate']:.0%}, "
        f"but the evaluation judge gives {last['eval/win_rate']:.0%}, which is no clear gain."
    )
