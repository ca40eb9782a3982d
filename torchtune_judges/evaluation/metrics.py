"""Computes an evaluation's metrics. Each is a mean over prompts, with a 95% confidence interval."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean, stdev

from torchtune_judges.judges import Verdict
from torchtune_judges.judges.pairs import share_of_first
from torchtune_judges.records import Completion, Episode, Rollout

Metrics = dict[str, float | None]
NEW, OLD = 0, 1  # the indices of a comparison's completions
MEASURES: dict[str, Callable[[Completion], float]] = {
    "completion_tokens": lambda completion: len(completion.token_ids),
    "completion_characters": lambda completion: completion.num_characters,
    "truncated_rate": lambda completion: completion.finish_reason != "stop",
}
EPISODE_MEASURES: dict[str, Callable[[Completion], float]] = {
    "turns": lambda completion: (completion.episode or Episode()).num_turns,
    "tool_calls": lambda completion: (completion.episode or Episode()).num_calls,
    "tool_errors": lambda completion: (completion.episode or Episode()).num_errors,
}
BOUNDS = ("_low", "_high")

Z_95 = 1.959964


@dataclass(frozen=True)
class Comparison:
    """A sample of the evaluated model and one of the baseline, from the same random draws, with verdicts."""

    rollout: Rollout
    sample: int
    verdicts: Mapping[str, tuple[Verdict, Verdict]]  # in both orders, keyed by the judge's metric prefix

    def share(self, judge: str = "") -> float | None:
        """Returns the new sample's share of the wins in both orders, or None if the judge abstained."""
        return share_of_first(*self.verdicts[judge])

    def rewards(self, side: int, judge: str = "") -> dict[str, float | None]:
        return {name: values[side] for name, values in self.verdicts[judge][0].rewards.items()}


Samples = Sequence[Comparison]  # of one prompt


def evaluation_metrics(comparisons: Sequence[Comparison]) -> Metrics:
    """Returns metrics for all prompts and for each part of a mixture. Sort `comparisons` by row first."""
    prompts = [
        list(group) for _, group in groupby(comparisons, lambda comparison: comparison.rollout.prompt.row)
    ]
    parts: dict[str, list[Samples]] = defaultdict(list)
    for samples in prompts:
        parts[""].append(samples)
        if part := samples[0].rollout.prompt.part:
            parts[f"{part}/"].append(samples)
    metrics: Metrics = {}
    has_episodes = any(comparison.rollout.completions[NEW].episode for comparison in comparisons)
    for part, own in parts.items():
        for name, measure in (MEASURES | EPISODE_MEASURES if has_episodes else MEASURES).items():
            new, old = (
                [
                    mean(measure(comparison.rollout.completions[side]) for comparison in samples)
                    for samples in own
                ]
                for side in (NEW, OLD)
            )
            metrics |= _compared(part + name, new, old, is_rate=name.endswith("rate"))
        for judge in comparisons[0].verdicts:
            metrics |= _judged(part + judge, judge, own)
    return metrics


def _judged(prefix: str, judge: str, prompts: Sequence[Samples]) -> Metrics:
    shares = [[comparison.share(judge) for comparison in samples] for samples in prompts]
    metrics = _with_interval(f"eval/{prefix}win_rate", [mean(own) for own in shares], is_rate=True)
    abstentions = [mean(share is None for share in own) for own in shares]
    metrics |= _with_interval(f"eval/{prefix}abstain_rate", abstentions, is_rate=True)
    for name in dict.fromkeys(
        name for samples in prompts for comparison in samples for name in comparison.rewards(NEW, judge)
    ):
        sides = [
            [[comparison.rewards(side, judge).get(name) for comparison in one] for one in prompts]
            for side in (NEW, OLD)
        ]
        values = {value for side in sides for own in side for value in own if value is not None}
        new, old = ([mean(own) for own in side] for side in sides)
        metrics |= _compared(f"{prefix}rewards/{name}", new, old, is_rate=values <= {0, 1})
        for k in pass_sizes(len(prompts[0])) if is_in_unit_range(values) else ():
            new, old = ([_pass_at(k, own) for own in side] for side in sides)
            metrics |= _compared(f"{prefix}pass@{k}/{name}", new, old, is_rate=True)
    return metrics


def is_criterion(name: str, names: Container[str]) -> bool:
    """Returns whether a reward's name, or a metric's, is that of a part of another among `names`."""
    return name.rpartition("/")[0] in names


def is_in_unit_range(values: Collection[float]) -> bool:
    """Whether a reward's values all lie from 0 to 1. For pass@k, only 1 then counts as a pass."""
    return all(0 <= value <= 1 for value in values)


def pass_sizes(num_samples: int) -> list[int]:
    """Returns each k for pass@k: the powers of 2 up to `num_samples`, and `num_samples` itself."""
    return sorted({num_samples, *(2**n for n in range(num_samples.bit_length()))}) if num_samples > 1 else []


def _pass_at(k: int, rewards: Sequence[float | None]) -> float | None:
    return (
        None if all(reward is None for reward in rewards) else pass_at(k, [reward == 1 for reward in rewards])
    )


def _compared(name: str, new: Sequence[float | None], old: Sequence[float | None], is_rate: bool) -> Metrics:
    """Returns a metric for both models, and its change. Pairing by prompt removes the prompts' variance."""
    changes = [a - b for a, b in zip(new, old, strict=True) if a is not None and b is not None]
    # A rate that changed on none of a few prompts is not yet known to be unchanged.
    low, high = t_interval(changes, pseudo=(-1, 1) if is_rate else ())
    key = f"eval/change/{name}"
    change = {key: mean(changes), f"{key}_low": low, f"{key}_high": high}
    return (
        _with_interval(f"eval/{name}", new, is_rate)
        | _with_interval(f"eval/start/{name}", old, is_rate)
        | change
    )


def _with_interval(key: str, values: Sequence[float | None], is_rate: bool) -> Metrics:
    known = [value for value in values if value is not None]
    low, high = wilson_interval(known) if is_rate else t_interval(known)
    return {key: mean(known), f"{key}_low": low, f"{key}_high": high}


def metric_names(metrics: Mapping[str, object]) -> list[str]:
    """Lists the evaluated model's metrics, without `eval/` or interval bounds, which older runs may lack."""
    keys = [
        key
        for key in metrics
        if key.startswith("eval/") and not key.startswith(("eval/start/", "eval/change/"))
    ]
    bounds = {key + bound for key in keys for bound in BOUNDS}
    return [key.removeprefix("eval/") for key in keys if key not in bounds]


def mean(values: Iterable[float | None]) -> float | None:
    """Returns the mean of the values that are not None, or None if there are none."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def wilson_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Returns a 95% interval for the mean of scores from 0 to 1. It is conservative for fractional ones."""
    if not scores:
        return 0.0, 1.0
    rate, weight = fmean(scores), Z_95**2 / len(scores)
    spread = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4)
    return max(0.0, (rate + weight / 2 - spread) / (1 + weight)), min(
        1.0, (rate + weight / 2 + spread) / (1 + weight)
    )


def t_interval(values: Sequence[float], pseudo: Sequence[float] = ()) -> tuple[float | None, float | None]:
    """Returns Student's 95% interval for the mean. The `pseudo` values count only towards the spread."""
    if len(values) < 2:
        return None, None
    spread = _t_95(len(values) - 1) * stdev([*values, *pseudo]) / math.sqrt(len(values))
    return fmean(values) - spread, fmean(values) + spread


def _t_95(freedom: int) -> float:
    """Returns the t value of a 95% interval. Above 2 degrees of freedom, Cornish-Fisher is within 1%."""
    if freedom <= 2:
        return (12.706, 4.303)[freedom - 1]
    z = Z_95
    terms = [
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    ]
    return z + sum(term / freedom**power for power, term in enumerate(terms, start=1))


def pass_at(k: int, passes: Sequence[bool]) -> float:
    """Returns the chance that k of these samples, drawn without replacement, include one that passes."""
    return 1 - math.comb(len(passes) - sum(passes), k) / math.comb(len(passes), k)
