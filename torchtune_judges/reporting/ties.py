"""Notices a run that has next to nothing to learn from, and says what to try."""

from collections.abc import Sequence
from statistics import fmean

from torchtune_judges.run_folder import Line

WINDOW = 5
MOSTLY = 0.9


def tie_advice(steps: Sequence[Line]) -> str | None:
    """A warning if nearly no prompt of the last few steps gave a pair."""
    recent = [line for line in steps if line["num_prompts"]][-WINDOW:]
    if len(recent) < WINDOW:
        return None
    rate = mean_rates(recent)
    share = rate["tie"] + rate["abstain"]
    if share < MOSTLY:
        return None
    first, last = recent[0]["step"], recent[-1]["step"]
    return f"In steps {first} to {last}, {share:.0%} of prompts tied or abstained. {likely_cause(rate)}"


def why_untrained(steps: Sequence[Line]) -> str | None:
    """For a run in which no step made an update."""
    if any(line.get("loss") is not None for line in steps):
        return None
    if not (judged := [line for line in steps if line["num_prompts"]]):
        return "No prompt was judged: see the metric dropped_prompts."
    rate = mean_rates(judged)
    shares = f"Of the prompts, {rate['tie']:.0%} tied and {rate['abstain']:.0%} got no verdict."
    return f"{shares} {likely_cause(rate)}"


def judge_never_answered(steps: Sequence[Line]) -> bool:
    """Equal texts tie without the judge's word."""
    judged = [line for line in steps if line["num_prompts"]]
    no_verdicts = all(not line["num_pairs"] and line["tie_rate"] <= line["identical_rate"] for line in judged)
    return no_verdicts and any(line["abstain_rate"] for line in judged)


def mean_rates(steps: Sequence[Line]) -> dict[str, float]:
    return {
        key: fmean(line[f"{key}_rate"] for line in steps)
        for key in ("tie", "abstain", "identical", "truncated")
    }


def likely_cause(rate: dict[str, float]) -> str:
    if rate["abstain"] > 0.5:
        return "The judge mostly abstains: the pair log shows why, such as gold answers that it cannot read."
    if rate["identical"] > 0.5:
        return "The samples are mostly identical: raise sampling.temperature, or lower optimizer.lr."
    if rate["truncated"] > 0.5:
        return (
            "Most completions are cut off: raise sampling.max_new_tokens or an environment's limits, or set "
            "prefer_finished=true."
        )
    return (
        "If both samples are mostly wrong, try easier prompts, dataset.examples or a format "
        "reward. If both are mostly right, try harder prompts."
    )
