"""Asks a judge about two completions in both orders, so that a liking for one position cancels."""

from collections.abc import Sequence
from dataclasses import replace

from torchtune_judges.judges.adapter import judge_rollouts
from torchtune_judges.judges.protocol import BatchJudge, Verdict
from torchtune_judges.records import Rollout


def judge_both_orders(judge: BatchJudge, rollouts: Sequence[Rollout]) -> list[tuple[Verdict, Verdict]]:
    """Each rollout's verdict as it is, and with its completions swapped."""
    swapped = [replace(rollout, completions=rollout.completions[::-1]) for rollout in rollouts]
    verdicts = [judgement.verdict for judgement in judge_rollouts(judge, [*rollouts, *swapped])]
    return list(zip(verdicts[: len(rollouts)], verdicts[len(rollouts) :], strict=True))


def share_of_first(straight: Verdict, swapped: Verdict) -> float | None:
    """How much of the two verdicts the first completion won. A tie is half; None if the judge abstained."""
    if "abstain" in (straight.outcome, swapped.outcome):
        return None
    wins = [0.5 if v.winner is None else v.winner == place for place, v in enumerate((straight, swapped))]
    return sum(wins) / 2
