"""Computes an evaluation's metrics. Each is a mean over prompts, with a 95% confidence interval."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean

from torchtune_judges.evaluation.intervals import t_interval, wilson_interval
from torchtune_judges.evaluation.length_controlled import Outcome, length_controlled_win_rate
from torchtune_judges.judges import Verdict
from torchtune_judges.judges.pairs import share_of_first
from torchtune_judges.records import Completion, Rollout

Metrics = dict[str, float | None]
NEW, OLD = 0, 1  # the indices of a comparison's completions
MEASURES: dict[str, Callable[[Completion], float]] = {
    "completion_tokens": lambda completion: len(completion.token_ids),
    "completion_characters": lambda completion: completion.num_characters,
    "truncated_rate": lambda completion: completion.finish_reason != "stop",
}
EPISODE_MEASURES: dict[str, Callable[[Completion], float | None]] = {
    "turns": lambda completion: completion.episode.num_turns if completion.episode else None,
    "tool_calls": lambda completion: completion.episode.num_calls if completion.episode else None,
    "tool_errors": lambda completion: completion.episode.num_errors if completion.episode else None,
}
BOUNDS = ("_low", "_high")


@dataclass(frozen=True)
class Comparison:
    """A sample of the evaluated model and one of the baseline, from the same random draws, with verdicts."""

    rollout: Rollout
    sample: int
    verdicts: Mapping[str, tuple[Verdict, Verdict]]  # in both orders, keyed by the judge's metric prefix

    def share(self, judge: str = "") -> float | None:
        """Returns the new sample's share of the wins in both orders, or None if the judge abstained."""
        return share_of_first(*self.verdicts[judge])

    def outcome(self, judge: str) -> Outcome | None:
        new, old = self.rollout.completions
        share = self.share(judge)
        return (
            None if share is None else Outcome(share, len(new.answer), len(old.answer), new.text == old.text)
        )

    def rewards(self, side: int, judge: str = "") -> dict[str, float | None]:
        return {name: values[side] for name, values in self.verdicts[judge][0].rewards.items()}


Samples = Sequence[Comparison]  # of one prompt


def evaluation_metrics(comparisons: Sequence[Comparison], suite: str = "") -> Metrics:
    """Returns metrics for all prompts and for each part of a mixture. Sort `comparisons` by row first."""
    prompts = [
        list(group) for _, group in groupby(comparisons, lambda comparison: comparison.rollout.prompt.row)
    ]
    parts: dict[str, list[Samples]] = defaultdict(list)
    prefix = f"{suite}/" if suite else ""
    for samples in prompts:
        parts[prefix].append(samples)
        if part := samples[0].rollout.prompt.part:
            parts[f"{prefix}{part}/"].append(samples)
    metrics: Metrics = {}
    for part, own in parts.items():
        has_episodes = any(samples[0].rollout.completions[NEW].episode for samples in own)
        for name, measure in (MEASURES | EPISODE_MEASURES if has_episodes else MEASURES).items():
            new, old = (
                [
                    mean(measure(comparison.rollout.completions[side]) for comparison in samples)
                    for samples in own
                ]
                for side in (NEW, OLD)
            )
            metrics |= compared(part + name, new, old, is_rate=name.endswith("rate"))
        for judge in comparisons[0].verdicts:
            metrics |= _judged(part + judge, judge, own)
    return metrics


def _judged(prefix: str, judge: str, prompts: Sequence[Samples]) -> Metrics:
    shares = [[comparison.share(judge) for comparison in samples] for samples in prompts]
    metrics = _with_interval(f"eval/{prefix}win_rate", [mean(own) for own in shares], is_rate=True)
    outcomes = [list(filter(None, (one.outcome(judge) for one in samples))) for samples in prompts]
    keys = (f"eval/{prefix}length_controlled_win_rate{bound}" for bound in ("", *BOUNDS))
    metrics |= zip(keys, length_controlled_win_rate(outcomes), strict=True)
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
        metrics |= compared(f"{prefix}rewards/{name}", new, old, is_rate=values <= {0, 1})
        for k in pass_sizes(len(prompts[0])) if is_in_unit_range(values) else ():
            new, old = ([_pass_at(k, own) for own in side] for side in sides)
            metrics |= compared(f"{prefix}pass@{k}/{name}", new, old, is_rate=True)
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


def compared(name: str, new: Sequence[float | None], old: Sequence[float | None], is_rate: bool) -> Metrics:
    """Returns a metric for both models, and its change. Pairing by prompt removes the prompts' variance."""
    changes = [a - b for a, b in zip(new, old, strict=True) if a is not None and b is not None]
    # A rate that changed on none of a few prompts is not yet known to be unchanged.
    low, high = t_interval(changes, pseudo=(-1, 1) if is_rate else ())
    if is_rate and low is not None and high is not None:
        low, high = max(-1, low), min(1, high)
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


def pass_at(k: int, passes: Sequence[bool]) -> float:
    """Returns the chance that k of these samples, drawn without replacement, include one that passes."""
    return 1 - math.comb(len(passes) - sum(passes), k) / math.comb(len(passes), k)
