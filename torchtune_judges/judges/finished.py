"""Keeps a policy from learning to run into the token cap."""

from collections.abc import Sequence
from dataclasses import replace

from torchtune_judges.judges.adapter import is_thread_safe, judge_rollouts, ranks_many, required_columns
from torchtune_judges.judges.base import BaseJudge
from torchtune_judges.judges.protocol import BatchJudge, Judgement, Verdict
from torchtune_judges.records import Rollout


class PreferFinished(BaseJudge):
    """A finished completion beats one that was cut off. `inner` decides the rest, and still scores all."""

    def __init__(self, inner: BatchJudge) -> None:
        super().__init__()
        self.inner = inner
        self.named_parts = {"": inner}
        self.required_columns = required_columns(inner)
        self.ranks_many = ranks_many(inner)
        self.thread_safe = is_thread_safe(inner)

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        return [_overrule(judgement) for judgement in judge_rollouts(self.inner, rollouts)]


def _overrule(judgement: Judgement) -> Verdict:
    finished = [completion.finish_reason == "stop" for completion in judgement.rollout.completions]
    if all(finished) or not any(finished):
        return judgement.verdict
    scores = judgement.verdict.scores or [0.0] * len(finished)
    if len(finished) > 2 and (judgement.verdict.scores is None or None in scores):  # from a routed knockout
        winner, loser = judgement.verdict.winner, judgement.verdict.loser
        scores = [float(index == winner) - float(index == loser) for index in range(len(finished))]
    ranking = sorted(range(len(finished)), key=lambda index: (finished[index], scores[index]))
    # The scores say the same, for a recipe that learns from them.
    worst_finished = min(score for score, done in zip(scores, finished, strict=True) if done)
    best_cut_off = max(score for score, done in zip(scores, finished, strict=True) if not done)
    if best_cut_off >= worst_finished:
        penalty = best_cut_off - worst_finished + (max(scores) - min(scores) or 1)
        scores = [score if done else score - penalty for score, done in zip(scores, finished, strict=True)]
    winner, loser = ranking[-1], ranking[0]
    return replace(
        judgement.verdict, outcome="pair", winner=winner, loser=loser, confidence=1.0, scores=scores
    )
