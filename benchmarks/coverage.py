"""Simulates judges with a known regard for length, and counts how often the interval covers the truth.

python -m benchmarks.coverage
"""

from collections.abc import Callable

import numpy as np

from torchtune_judges.evaluation.length_controlled import Outcome, length_controlled_win_rate

# The log-odds that an answer gains by being so many characters longer
SHAPES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "none": np.zeros_like,
    "linear": lambda gaps: gaps / 40,
    "steep": lambda gaps: gaps / 8,
    "saturating": lambda gaps: 2 * np.tanh(gaps / 30),
    "sign": lambda gaps: 1.5 * np.sign(gaps),
    "cube root": lambda gaps: np.cbrt(gaps) / 2,
    "for brevity": lambda gaps: -gaps / 60,
}
DEVIATION = 40  # of the gaps in length. A shift of 300 leaves no overlap.


def coverage(rng: np.random.Generator, shape: str, shift: int, size: int, trials: int) -> tuple[float, float]:
    """Returns the share of intervals that hold the truth, and their mean width."""
    covered, widths = [], []
    for truth in rng.uniform(0.2, 0.95, trials):
        gaps = rng.normal(shift, DEVIATION, size).round()
        wins = rng.logistic(size=size) < np.log(truth / (1 - truth)) + SHAPES[shape](gaps)
        prompts = [[Outcome(float(win), int(gap), False)] for win, gap in zip(wins, gaps, strict=True)]
        _, low, high = length_controlled_win_rate(prompts)
        covered.append(low <= truth <= high)
        widths.append(high - low)
    return float(np.mean(covered)), float(np.mean(widths))


if __name__ == "__main__":
    generator = np.random.default_rng(2)
    for prompts in (32, 256):
        for by in (0, 40, 80, 300):
            found = {shape: coverage(generator, shape, by, prompts, 2000) for shape in SHAPES}
            shares, width = (
                [share for share, _ in found.values()],
                np.mean([one for _, one in found.values()]),
            )
            print(f"{prompts} prompts, {by} longer: {min(shares):.1%} to {max(shares):.1%}, {width:.2f} wide")
