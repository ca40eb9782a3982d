"""Watches whether a learned judge foretells its teacher's answers better than chance."""

from collections.abc import Iterator

from torchtune_judges.alarms.evidence import Alarm
from torchtune_judges.evaluation.intervals import wilson_interval
from torchtune_judges.storage.run_folder import Line

UNTAUGHT = 8  # its first guesses, which say little of what it can learn
FEWEST, LATEST = 20, 100
NEAR_CHANCE = 0.55
USEFUL = 0.7  # the interval must rule this out


class Agreement:
    """For each answer that named a winner, whether the judge had the same one before it learned of it."""

    def __init__(self) -> None:
        self.guesses: list[int] = []
        self.num_comparisons = 0

    def add(self, metrics: Line) -> Iterator[Alarm]:
        self.num_comparisons += metrics.get("judge/teacher_comparisons", 0)
        if not (count := metrics.get("judge/teacher_predictions")):
            return
        right = round(count * metrics["judge/teacher_agreement"])
        # Spread evenly, since the log does not keep a step's order.
        self.guesses += [(n + 1) * right // count - n * right // count for n in range(count)]
        latest = self.guesses[UNTAUGHT:][-LATEST:]
        is_poor = len(latest) >= FEWEST and sum(latest) <= NEAR_CHANCE * len(latest)
        if is_poor and wilson_interval(latest)[1] < USEFUL:
            yield Alarm(
                "judge_at_chance",
                f"The learned judge foretold {_share(latest)} of its teacher's latest answers, which is no "
                "better than chance. The policy may be learning noise.",
                [],
                "Read teacher_labels.jsonl. If the teacher is inconsistent, let it tie. If its taste is "
                "subtle, raise judge.max_comparisons, try another judge.encoder, or let it judge alone.",
            )

    def describe(self) -> str | None:
        if not self.num_comparisons:
            return None
        asked = f"The teacher was asked {self.num_comparisons} times"
        if not self.guesses:
            return f"{asked}, and the learned judge was never tested on an answer that names a winner."
        return f"{asked}. Before it learned them, the judge foretold {_share(self.guesses)} of its choices."


def _share(guesses: list[int]) -> str:
    low, high = wilson_interval(guesses)
    return f"{sum(guesses)} of {len(guesses)} ({low:.0%} to {high:.0%})"
