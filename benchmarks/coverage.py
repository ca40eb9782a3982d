"""Simulates judges with a known regard for length, and counts how often the interval covers the truth.

python -m benchmarks.coverage
"""

from collections.abc import Callable

import numpy as np

from torchtune_judges.evaluation.length_controlled import Outcome, length_controlled_win_rate

# The log-odds that an answer gains over the baseline's by their lengths
SHAPES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "none": lambda new, old: 0 * new,
    "linear": lambda new, old: (new - old) / 40,
    "steep": lambda new, old: (new - old) / 8,
    "saturating": lambda new, old: 2 * np.tanh((new - old) / 30),
    "sign": lambda new, old: 1.5 * np.sign(new - old),
    "ratio": lambda new, old: 3 * np.log(new / old),
    "for brevity": lambda new, old: (old - new) / 60,
    "for one length": lambda new, old: (abs(old - 140) - abs(new - 140)) / 15,
}
MEAN, DEVIATION = 100, 28  # of the baseline's lengths. A shift of 300 leaves no overlap.


def coverage(rng: np.random.Generator, shape: str, shift: int, size: int, trials: int) -> tuple[float, float]:
    """Returns the share of intervals that hold the truth, and their mean width."""
    covered, widths = [], []
    for truth in rng.uniform(0.2, 0.95, trials):
        new, old = (rng.normal(MEAN + own, DEVIATION, size).round().clip(1) for own in (shift, 0))
        wins = rng.logistic(size=size) < np.log(truth / (1 - truth)) + SHAPES[shape](new, old)
        prompts = [[Outcome(float(win), a, b, False)] for win, a, b in zip(wins, new, old, strict=True)]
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
