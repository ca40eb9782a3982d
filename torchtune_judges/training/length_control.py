"""`length_control`: takes out of a judge's verdicts the part that the answers' lengths explain.

1. Scores lose their linear trend in length, which is fitted within prompts.
2. Of the verdicts that go the way that length usually wins, a random share becomes ties, until chosen and
   rejected answers are equally long on average. This is all that can be done where a judge only picks a side.

Both are estimated from earlier steps of all ranks, so no verdict depends on how a step's prompts are split.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from torchtune_judges.config.schema import StepKeys
from torchtune_judges.judges.pairs import Judgement, select_pairs
from torchtune_judges.judges.protocol import Verdict
from torchtune_judges.processes import World
from torchtune_judges.records import Rollout

HALF_LIFE = 128  # prompts. A judge's regard for length changes as the answers do.
# Columns of the pair log: the judge's own scores, and each completion's pairs won minus lost before stage 2
OWN_SCORE, NET_WINS = "length_control/score", "length_control/net_wins"


class Sums(NamedTuple):
    """What both stages are estimated from. Lengths and scores are measured from their prompt's mean."""

    length_squares: float = 0.0
    products: float = 0.0
    score_squares: float = 0.0
    freedom: float = 0.0
    longer_wins: float = 0.0  # the characters by which chosen answers were longer, where they were
    shorter_wins: float = 0.0

    @classmethod
    def of(cls, judgement: Judgement) -> "Sums":
        lengths, extra = _lengths(judgement.rollout), judgement.verdict.extra
        gap = float(lengths @ extra[NET_WINS]) if NET_WINS in extra else 0.0
        scored = [(x, y) for x, y in zip(lengths, extra.get(OWN_SCORE, ()), strict=False) if y is not None]
        x, y = (np.array(scored) - np.mean(scored, axis=0)).T if scored else np.zeros((2, 1))
        return cls(float(x @ x), float(x @ y), float(y @ y), len(x) - 1, max(gap, 0), max(-gap, 0))

    @property
    def slope(self) -> float:
        """The score that a character more earns."""
        return self.products / self.length_squares if self.length_squares else 0.0

    @property
    def slope_error(self) -> float:
        if not self.length_squares:
            return 0.0
        unexplained = max(self.score_squares - self.slope * self.products, 1e-12 * self.score_squares)
        return math.sqrt(unexplained / max(1, self.freedom - 1) / self.length_squares)

    def kept_share(self, gap: float) -> float:
        """Returns the share to keep of the verdicts whose chosen answers are longer by `gap`."""
        own, other = (self.longer_wins, self.shorter_wins)[:: 1 if gap > 0 else -1]
        return other / own if gap and own > other else 1.0


class LengthControl:
    """Keeps the estimates, for each part of a mixture. They are the same on every rank."""

    def __init__(self, cfg: StepKeys) -> None:
        self.seed = cfg.seed
        self.steps_ahead = cfg.sampling.steps_ahead
        self.pairs_per_prompt = cfg.sampling.pairs_per_prompt
        self._after_step: dict[int, dict[str, Sums]] = {}  # those that a step in flight may still need

    def __call__(self, verdict: Verdict, rollout: Rollout) -> Verdict:
        """Returns the controlled verdict. Until there is an estimate, it only measures, and gives a tie."""
        prompt, lengths = rollout.prompt, _lengths(rollout)
        step = prompt.trainer_state.global_step
        sums = self._as_of(step - self.steps_ahead).get(prompt.part or "")
        # A group that was ranked two at a time has scores too, but they only sum up its verdicts.
        if verdict.scores is not None and verdict.ordered_pairs is None:
            own = [None if score is None else float(score) for score in verdict.scores]
            verdict = replace(verdict, extra={**verdict.extra, OWN_SCORE: own})
            if verdict.outcome == "pair":
                verdict = _tie(verdict) if sums is None else _without_trend(verdict, own, lengths, sums)
        if verdict.outcome != "pair":
            return verdict
        pairs = select_pairs(verdict, rollout.completions, self.pairs_per_prompt)
        net_wins = [sum((index == a) - (index == b) for a, b in pairs) for index in range(len(lengths))]
        verdict = replace(verdict, extra={**verdict.extra, NET_WINS: net_wins})
        draw = np.random.default_rng([self.seed, step, *prompt.place, 4]).random()
        return verdict if sums and draw < sums.kept_share(lengths @ net_wins) else _tie(verdict)

    def _as_of(self, step: int) -> dict[str, Sums]:
        history = self._after_step  # which the main thread may replace meanwhile
        return history.get(max((known for known in history if known <= step), default=-1), {})

    def learn(self, step: int, judgements: Sequence[Judgement], world: World) -> dict[str, float]:
        """Adds a step to the estimates, and returns their metrics. Every rank must call this."""
        measured = world.gather_lists([(one.rollout.prompt.part or "", Sums.of(one)) for one in judgements])
        estimates, metrics = dict(self._as_of(step)), {}
        for part in sorted({part for part, _ in measured}):
            new = [sums for name, sums in measured if name == part]
            old = np.array(estimates.get(part, Sums())) * 0.5 ** (len(new) / HALF_LIFE)
            estimates[part] = sums = Sums(*map(math.fsum, zip(old, *new, strict=True)))
            prefix = f"{part}/length_control" if part else "length_control"
            metrics[f"{prefix}/slope"] = sums.slope
            metrics[f"{prefix}/kept_share"] = min(sums.kept_share(1), sums.kept_share(-1))
        recent = {known: one for known, one in self._after_step.items() if known >= step - self.steps_ahead}
        self._after_step = recent | {step: estimates}
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {str(step): estimates for step, estimates in self._after_step.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._after_step = {
            int(step): {part: Sums(*sums) for part, sums in own.items()} for step, own in state.items()
        }


def _lengths(rollout: Rollout) -> np.ndarray:
    return np.array([len(completion.answer) for completion in rollout.completions], dtype=float)


def _without_trend(
    verdict: Verdict, scores: Sequence[float | None], lengths: np.ndarray, sums: Sums
) -> Verdict:
    trend = sums.slope * (lengths - lengths.mean())
    rest = [None if score is None else score - own for score, own in zip(scores, trend, strict=True)]
    # Otherwise the slope's own error would order equally good answers by their length.
    margin = verdict.margin + 2 * sums.slope_error * float(np.ptp(lengths))
    return Verdict.from_scores(
        rest, margin, confidence=verdict.confidence, rewards=verdict.rewards, extra=verdict.extra
    )


def _tie(verdict: Verdict) -> Verdict:
    ordered_pairs = None if verdict.ordered_pairs is None else ()
    return replace(verdict, outcome="tie", winner=None, loser=None, ordered_pairs=ordered_pairs)
