"""Notices a run that has next to nothing to learn from, and says what to try."""

from collections.abc import Sequence
from statistics import fmean

from torchtune_judges.reporting.run_folder import Line

WINDOW = 5
MOSTLY = 0.9


def tie_advice(steps: Sequence[Line]) -> str | None:
    """A warning if nearly no prompt of the last few steps gave a pair."""
    recent = [line for line in steps if line["num_prompts"]][-WINDOW:]
    if len(recent) < WINDOW:
        return None
    rate = {
        key: fmean(line[f"{key}_rate"] for line in recent)
        for key in ("tie", "abstain", "identical", "truncated")
    }
    if rate["tie"] + rate["abstain"] < MOSTLY:
        return None
    if rate["abstain"] > 0.5:
        advice = (
            "The judge mostly abstains: the pair log shows why, such as gold answers that it cannot read."
        )
    elif rate["identical"] > 0.5:
        advice = "The samples are mostly identical: raise sampling.temperature, or lower optimizer.lr."
    elif rate["truncated"] > 0.5:
        advice = "Most completions are cut off: raise sampling.max_new_tokens, or set prefer_finished=true."
    else:
        advice = (
            "If both samples are mostly wrong, try easier prompts, dataset.examples or a format "
            "reward. If both are mostly right, try harder prompts."
        )
    share = rate["tie"] + rate["abstain"]
    first, last = recent[0]["step"], recent[-1]["step"]
    return f"In steps {first} to {last}, {share:.0%} of prompts tied or abstained. {advice}"
