"""Notices a policy that has stopped exploring."""

from collections.abc import Sequence

from torchtune_judges.reporting.statistics import mean
from torchtune_judges.reporting.ties import WINDOW
from torchtune_judges.run_folder import Line

COLLAPSED = 0.1  # of the entropy in the run's first steps


def entropy_advice(steps: Sequence[Line]) -> str | None:
    """It looks at the first and the last few of these steps."""
    first, last = (mean(line.get("entropy") for line in part) for part in (steps[:WINDOW], steps[-WINDOW:]))
    if len(steps) < 2 * WINDOW or not first or last is None or last > COLLAPSED * first:
        return None
    return (
        f"Entropy has collapsed, from {first:.2g} to {last:.2g} nats a token, so the policy tries little "
        "that is new. Unless the task is learned, lower optimizer.lr, or raise loss.beta or the temperature."
    )
