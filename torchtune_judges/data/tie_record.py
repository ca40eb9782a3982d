"""Draws a prompt less often while it keeps tying."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

MAX_STREAK = 3  # each tie halves a prompt's weight, down to this power of 2


@dataclass
class TieRecord:
    """It is the same on every process."""

    streaks: dict[int, int] = field(default_factory=dict)  # by row: its latest ties in a row, if any
    # `streaks` as they were when an epoch's order was first asked for, which sampling ahead does early
    by_epoch: dict[int, dict[int, int]] = field(default_factory=dict)

    def note(self, outcomes: Iterable[tuple[int, bool]], epoch: int) -> None:
        """Takes a step's rows, each with whether it gave a pair."""
        for row, gave_pair in sorted(outcomes):
            streak = self.streaks.pop(row, 0)
            if not gave_pair:
                self.streaks[row] = min(streak + 1, MAX_STREAK)
        self.by_epoch = {number: streaks for number, streaks in self.by_epoch.items() if number >= epoch}

    def redraw(self, rows: np.ndarray, epoch: int, seed: int, shuffle: bool) -> np.ndarray:
        """As many draws as `rows`. Each is drawn as often as its weight says, rounded up or down."""
        streaks = self.by_epoch.setdefault(epoch, dict(self.streaks))
        weights = 0.5 ** np.array([streaks.get(row, 0) for row in rows.tolist()])
        if len(set(weights)) < 2:
            return rows
        rng = np.random.default_rng([seed, epoch, 3])
        points = (np.arange(len(rows)) + rng.random()) / len(rows) * weights.sum()
        drawn = rows[np.searchsorted(weights.cumsum(), points)]
        return rng.permutation(drawn) if shuffle else drawn

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TieRecord":
        def by_number(entries: dict[str, Any]) -> dict[int, Any]:
            return {
                int(key): by_number(item) if isinstance(item, dict) else item for key, item in entries.items()
            }

        return cls(**{name: by_number(entries) for name, entries in stored.items()})
