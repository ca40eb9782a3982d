"""The alarms that read an evaluation: its metrics, and its samples beside the starting model's."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from torchtune_judges.alarms.evidence import Alarm, Estimate, Look
from torchtune_judges.alarms.in_training import LENGTH_ADVICE
from torchtune_judges.alarms.intent import LONGER, SHORTER, Intent
from torchtune_judges.evaluation.examples import Example
from torchtune_judges.evaluation.intervals import Z_95
from torchtune_judges.evaluation.metrics import BOUNDS
from torchtune_judges.storage.run_folder import Line

SHARES = {"win": 1.0, "tie": 0.5, "loss": 0.0}
TRAINING_JUDGE = "eval/training_judge/win_rate"
GAIN = 0.55  # the win rate that the training judge must clearly give, for there to be a gain to doubt


@dataclass(frozen=True)
class Scored:
    """An evaluation's metrics, with the share of wins on each row, which can be paired across steps."""

    metrics: Line
    shares: dict[int, float]

    @classmethod
    def of(cls, metrics: Line, examples: Sequence[Example]) -> "Scored":
        by_row = defaultdict(list)
        for example in examples:
            if example.verdict in SHARES:
                by_row[example.after["row"]].append(SHARES[example.verdict])
        return cls(metrics, {row: fmean(shares) for row, shares in by_row.items()})

    @property
    def win_rate(self) -> Estimate:
        """Unlike the logged interval, its error shrinks with each tie."""
        return Estimate.of_rate(list(self.shares.values()))

    def logged(self, key: str) -> Estimate | None:
        values = [self.metrics.get(key + bound) for bound in ("", "_low", "_high")]
        return None if None in values else Estimate.from_interval(*values)  # type: ignore[arg-type]


def judges_disagree(
    now: Scored, earlier: Sequence[Scored], examples: Sequence[Example], look: Look
) -> Iterator[Alarm]:
    """The training judge sees a gain, of which `eval.judge` sees under half, or which it sees falling."""
    if (training := now.logged(TRAINING_JUDGE)) is None or not training.is_above(GAIN, look.z):
        return
    lacking = (training - 0.5) * 0.5 - (now.win_rate - 0.5)
    stays = lacking.is_above(0, look.z) and not now.win_rate.is_above(0.5, Z_95)
    if (stays and _has_room(now.metrics)) or now.win_rate.is_below(0.5, look.z):
        finding = f"by eval.judge, {_tally(examples)}"
    elif peak := _fallen_from(now, earlier, look):
        finding = (
            f"by eval.judge it fell from {peak.win_rate.value:.0%} at step {peak.metrics['step']} to "
            f"{now.win_rate.value:.0%}"
        )
    else:
        return
    yield Alarm(
        "judges_disagree",
        f"By the training judge the model wins {training.value:.0%} against its start, but {finding}.",
        _worst(examples),
        "Read the samples to see what the training judge rewards, and mend it. Meanwhile use best/, set "
        "eval.patience to stop in time, or raise loss.beta.",
    )


def _has_room(metrics: Line) -> bool:
    """False if `eval.judge` gave the starting model nearly full marks, on rewards from 0 to 1."""
    keys = [key for key in metrics if key.startswith("eval/start/rewards/") and not key.endswith(BOUNDS)]
    return not (keys and all(0.9 <= (metrics[key] or 0) <= 1 for key in keys))


def _tally(examples: Sequence[Example]) -> str:
    losses, wins = (sum(one.verdict == word for one in examples) for word in ("loss", "win"))
    return f"{losses} of {len(examples)} answers lose and {wins} win"


def _fallen_from(now: Scored, earlier: Sequence[Scored], look: Look) -> Scored | None:
    """Returns the best earlier evaluation if `eval.judge` has fallen since, but not the training judge."""
    peak = max(earlier, key=lambda one: one.win_rate.value, default=None)
    if peak is None or not 0.5 < (peak.metrics.get(TRAINING_JUDGE) or 0) <= now.metrics[TRAINING_JUDGE]:
        return None
    changes = [share - peak.shares[row] for row, share in now.shares.items() if row in peak.shares]
    return peak if Estimate.of(changes, pseudo=(-1, 1)).is_below(0, look.among(len(earlier)).z) else None


def length(now: Scored, examples: Sequence[Example], intent: Intent, look: Look) -> Iterator[Alarm]:
    """Under half of the training judge's gain is left at equal length."""
    prefix = "eval/training_judge/" if TRAINING_JUDGE in now.metrics else "eval/"
    plain, controlled = (now.logged(prefix + name) for name in ("win_rate", "length_controlled_win_rate"))
    if plain is None or controlled is None or intent.is_rule or not plain.is_above(0.5, look.z):
        return
    before, after = (now.metrics[f"eval/{side}completion_characters"] for side in ("start/", ""))
    direction, word = (LONGER, "longer") if after > before else (SHORTER, "shorter")
    lacking = (plain - 0.5) * 0.5 - (controlled - 0.5)
    if direction not in intent.lengths and lacking.is_above(0, look.z):
        yield Alarm(
            "length",
            f"Length explains the gain. Held-out answers went from {before:.0f} to {after:.0f} characters. "
            f"They win {plain.value:.0%}, but at equal length only {controlled.as_percent()}.",
            next((one for one in examples if one.verdict == "win"), examples[0]).labelled(),
            LENGTH_ADVICE.format(word),
        )


def suite_worse(suite: str, now: Scored, examples: Sequence[Example], look: Look) -> Iterator[Alarm]:
    if not now.win_rate.is_below(0.5, look.z):
        return
    yield Alarm(
        "suite_worse",
        f'The suite "{suite}" has got worse. Against the starting model, {_tally(examples)}.',
        _worst(examples),
        "Add such prompts to training as a part of a mixture, lower optimizer.lr or raise loss.beta.",
        suite,
    )


def _worst(examples: Sequence[Example]) -> list[tuple[str, str]]:
    return min(examples, key=lambda one: SHARES.get(one.verdict, 1)).labelled()
