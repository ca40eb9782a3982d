"""Simulates group ranking under a noisy judge, with the default comparisons and with all of them.

python -m benchmarks.ranking [GROUPS]
"""

import math
import random
import sys
from dataclasses import replace
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

from torchtune_judges import Rollout, Verdict
from torchtune_judges.judges import Judgement, as_judge

SAMPLES = 8


class NoisyJudge:
    """Each text is its own quality. The judge errs as Bradley and Terry's does, or at random with `flips`."""

    def __init__(self, sharpness: float, flips: float = 0.0) -> None:
        self.sharpness, self.flips = sharpness, flips
        self.asked = self.right = 0

    def compare(self, rollouts: list[Rollout]) -> list[Verdict]:
        return [self._verdict(*rollout.texts) for rollout in rollouts]

    def _verdict(self, first: str, second: str) -> Verdict:
        gap = float(first) - float(second)
        chance = self.flips + (1 - 2 * self.flips) * (1 + math.tanh(self.sharpness * gap / 2)) / 2
        first_wins = random.Random(f"{first} {second}").random() < chance  # the same under any budget
        self.asked, self.right = self.asked + 1, self.right + (first_wins == (gap > 0))
        return Verdict("pair", 0 if first_wins else 1)


class Result(NamedTuple):
    comparisons: float  # of a group
    judge_right: float  # the share of those verdicts
    scores_right: float  # the share of all pairs that the scores order rightly
    trained: dict[int, tuple[float, float]]  # by pairs_per_prompt: the pairs of a group, and the share right


def simulate(judge: NoisyJudge, budget: int | None, groups: int, seed: int = 0) -> Result:
    rng = random.Random(seed)
    qualities = [[rng.gauss(0, 1) for _ in range(SAMPLES)] for _ in range(groups)]
    rollouts = [Rollout.from_texts("", list(map(repr, own)), {}) for own in qualities]
    verdicts = replace(as_judge(judge), comparisons_per_prompt=budget).compare(rollouts)
    by_scores = [
        0.5 if v.scores[a] == v.scores[b] else (v.scores[a] > v.scores[b]) == (own[a] > own[b])
        for v, own in zip(verdicts, qualities, strict=True)
        for a, b in combinations(range(SAMPLES), 2)
    ]
    trained = {}
    for count in (1, 4, 8):
        right = [
            own[chosen] > own[rejected]
            for rollout, verdict, own in zip(rollouts, verdicts, qualities, strict=True)
            for chosen, rejected in Judgement(rollout, verdict, count).pairs
        ]
        trained[count] = len(right) / groups, fmean(right)
    return Result(judge.asked / groups, judge.right / judge.asked, fmean(by_scores), trained)


def main(groups: int) -> None:
    print("| judge | comparisons | verdicts right | 1 pair | 4 pairs | 8 pairs | all 28, by score |")
    print("| --- " * 7 + "|")
    judges = {"sharp": (4, 0), "fair": (2, 0), "poor": (1, 0), "flips a tenth": (1e9, 0.1)}
    for name, noise in judges.items():
        for budget in (None, math.comb(SAMPLES, 2)):
            result = simulate(NoisyJudge(*noise), budget, groups)
            shares = [
                result.judge_right,
                *(right for _, right in result.trained.values()),
                result.scores_right,
            ]
            print(f"| {name} | {result.comparisons:.0f} | {' | '.join(f'{one:.1%}' for one in shares)} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
