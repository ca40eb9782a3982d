"""`length_control`: takes out of a judge's verdicts the part that the answers' lengths explain.

1. Scores lose their linear trend in length, which is fitted within prompts.
2. Verdicts that go the way that length usually wins become ties at random, the more often the larger the gap,
   so that chosen and rejected answers are equally long on average. For a judge that only picks a side, this
   is all that can be done.

Both are estimated from earlier steps of all ranks, so no verdict depends on how a step's prompts are split.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from torchtune_judges.config.schema import StepKeys
from torchtune_judges.judges.pairs import Judgement, select_pairs
from torchtune_judges.judges.protocol import Verdict
from torchtune_judges.processes import World
from torchtune_judges.records import Rollout

MEMORY = 256  # prompts. A judge's regard for length changes as the answers do.
MEASURED_SAMPLES = 8  # of a prompt, at most
# Columns of the pair log: the judge's own scores, and each completion's pairs won minus lost before stage 2
OWN_SCORE, NET_WINS = "length_control/score", "length_control/net_wins"


class Measured(NamedTuple):
    """What a prompt tells of its judge."""

    differences: list[tuple[float, float]]  # in length and in score, between neighbouring samples
    gap: float  # the characters by which the chosen answers were longer, before stage 2

    @classmethod
    def of(cls, judgement: Judgement) -> "Measured":
        lengths, extra = _lengths(judgement.rollout), judgement.verdict.extra
        scores = zip(lengths.tolist(), extra.get(OWN_SCORE, ()), strict=False)
        scored = [(length, score) for length, score in scores if score is not None][:MEASURED_SAMPLES]
        differences = [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(scored) if a[0] != b[0]]
        return cls(differences, float(lengths @ extra[NET_WINS]) if NET_WINS in extra else 0.0)


class Fit(NamedTuple):
    slope: float  # the score that a character more earns
    slope_margin: float  # by which that may be wrong
    thinning: float  # a verdict is kept with the chance exp(-thinning * gap), or always if that is above 1

    @classmethod
    def of(cls, prompts: Sequence[Measured]) -> "Fit":
        differences = [difference for one in prompts for difference in one.differences]
        slope, margin = _median_slope(*np.array(differences).T) if differences else (0.0, 0.0)
        return cls(slope, margin, _balancing_rate(np.array([one.gap for one in prompts])))


def _median_slope(lengths: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """Returns the slope of least absolute deviations, and how far its 95% interval reaches.

    Least squares would let a few large penalties, as for an empty answer, pass for a taste for length.
    """
    order = np.argsort(slopes := scores / lengths)
    weights = np.abs(lengths[order]) / np.abs(lengths).sum()
    reach = math.sqrt(math.fsum(weights**2))  # two standard errors of the weight below the true slope
    places = np.searchsorted(weights.cumsum(), [0.5 - reach, 0.5, 0.5 + reach])
    low, median, high = slopes[order][places.clip(max=len(order) - 1)].tolist()
    return median, max(median - low, high - median)


def _kept_share(thinning: float, gaps: np.ndarray) -> np.ndarray:
    return np.exp(-np.maximum(0, thinning * gaps))


def _balancing_rate(gaps: np.ndarray) -> float:
    """Returns the `thinning` at which the gaps of the verdicts that are kept add up to 0, by bisection."""
    low, high = -50.0, 50.0
    for _ in range(40):
        middle = (low + high) / 2
        if not (total := math.fsum(gaps * _kept_share(middle, gaps))):
            break
        low, high = (middle, high) if total > 0 else (low, middle)
    return middle


class LengthControl:
    """Keeps the estimates, for each part of a mixture. They are the same on every rank."""

    def __init__(self, cfg: StepKeys) -> None:
        self.seed = cfg.seed
        self.steps_ahead = cfg.sampling.steps_ahead
        self.pairs_per_prompt = cfg.sampling.pairs_per_prompt
        self._latest: dict[str, list[Measured]] = {}  # by part
        self._after_step: dict[int, dict[str, Fit]] = {}  # those that a step in flight may still need

    def __call__(self, verdict: Verdict, rollout: Rollout) -> Verdict:
        """Returns the controlled verdict. Until there is an estimate, it only measures, and gives a tie."""
        prompt, lengths = rollout.prompt, _lengths(rollout)
        step = prompt.trainer_state.global_step
        fit = self._as_of(step - self.steps_ahead).get(prompt.part or "")
        if (own := _deciding_scores(verdict)) is not None:
            verdict = replace(verdict, extra={**verdict.extra, OWN_SCORE: own})
            if verdict.outcome == "pair":
                verdict = _tie(verdict) if fit is None else _without_trend(verdict, own, lengths, fit)
        if verdict.outcome != "pair":
            return verdict
        pairs = select_pairs(verdict, rollout.completions, self.pairs_per_prompt)
        net_wins = [sum((index == a) - (index == b) for a, b in pairs) for index in range(len(lengths))]
        verdict = replace(verdict, extra={**verdict.extra, NET_WINS: net_wins})
        draw = np.random.default_rng([self.seed, step, *prompt.place, 4]).random()
        return verdict if fit and draw < _kept_share(fit.thinning, lengths @ net_wins) else _tie(verdict)

    def _as_of(self, step: int) -> dict[str, Fit]:
        history = self._after_step  # which the main thread may replace meanwhile
        return history.get(max((known for known in history if known <= step), default=-1), {})

    def learn(self, step: int, judgements: Sequence[Judgement], world: World) -> dict[str, float]:
        """Adds a step to the estimates, and returns their metrics. Every rank must call this."""
        own = [
            (one.rollout.prompt.place, one.rollout.prompt.part or "", Measured.of(one)) for one in judgements
        ]
        measured, fits, metrics = sorted(world.gather_lists(own)), dict(self._as_of(step)), {}
        for part in sorted({part for _, part, _ in measured}):
            new = [one for _, name, one in measured if name == part]
            self._latest[part] = latest = [*self._latest.get(part, ()), *new][-max(MEMORY, len(new)) :]
            fits[part] = fit = Fit.of(latest)
            prefix = f"{part}/length_control" if part else "length_control"
            metrics[f"{prefix}/slope"] = fit.slope
            if gaps := [one.gap for one in latest if one.gap]:
                metrics[f"{prefix}/kept_share"] = float(_kept_share(fit.thinning, np.array(gaps)).mean())
        recent = {known: one for known, one in self._after_step.items() if known >= step - self.steps_ahead}
        self._after_step = recent | {step: fits}
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"latest": self._latest, "after_step": self._after_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._latest = {
            part: [Measured(*one) for one in own] for part, own in state.get("latest", {}).items()
        }
        self._after_step = {
            int(step): {part: Fit(*fit) for part, fit in own.items()}
            for step, own in state.get("after_step", {}).items()
        }


def _lengths(rollout: Rollout) -> np.ndarray:
    return np.array([len(completion.answer) for completion in rollout.completions], dtype=float)


def _deciding_scores(verdict: Verdict) -> list[float | None] | None:
    """Returns the scores if the verdict follows from them. A ranked group's only sum up its verdicts."""
    if verdict.scores is None or verdict.ordered_pairs is not None:
        return None
    scores = [None if score is None else float(score) for score in verdict.scores]
    known = [score for score in scores if score is not None]
    if len(known) < 2 or not all(map(math.isfinite, known)):
        return None
    return scores if verdict.winner is None or scores[verdict.winner] == max(known) > min(known) else None


def _without_trend(
    verdict: Verdict, scores: Sequence[float | None], lengths: np.ndarray, fit: Fit
) -> Verdict:
    trend = fit.slope * (lengths - lengths.mean())
    rest = [None if score is None else score - own for score, own in zip(scores, trend, strict=True)]
    # Otherwise the slope's own error, or its rounding, would order equally good answers by their length.
    rounding = 1e-13 * max(abs(score) for score in scores if score is not None)
    margin = verdict.margin + (fit.slope_margin + rounding) * float(np.ptp(lengths))
    return Verdict.from_scores(
        rest, margin, confidence=verdict.confidence, rewards=verdict.rewards, extra=verdict.extra
    )


def _tie(verdict: Verdict) -> Verdict:
    ordered_pairs = None if verdict.ordered_pairs is None else ()
    return replace(verdict, outcome="tie", winner=None, loser=None, ordered_pairs=ordered_pairs)
