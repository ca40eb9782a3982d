"""Turns a verdict into the pairs to train on. These are pure functions: none of them calls a judge."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torchtune_judges.judges.protocol import Verdict, is_ahead
from torchtune_judges.records import Completion, Rollout


@dataclass(frozen=True)
class Judgement:
    """A rollout with its verdict."""

    rollout: Rollout
    verdict: Verdict
    max_pairs: int = 1

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        """The indices of each chosen and rejected completion to train on."""
        return select_pairs(self.verdict, self.rollout.completions, self.max_pairs)

    @property
    def chosen(self) -> Completion:
        return self.rollout.completions[self.verdict.order[0]]

    @property
    def rejected(self) -> Completion:
        return self.rollout.completions[self.verdict.order[1]]


def select_pairs(verdict: Verdict, completions: Sequence[Completion], count: int) -> list[tuple[int, int]]:
    """Returns up to `count` pairs, starting with the verdict's winner and loser. A tie gives none.

    Each further pair uses the completions that are in the fewest pairs so far, and among those the two whose
    scores are furthest apart.
    """
    if verdict.outcome != "pair":
        return []
    pairs, scores = [verdict.order], verdict.scores
    if count == 1 or scores is None or None in scores:
        return pairs
    contents = [(one.text, list(one.token_ids)) for one in completions]
    candidates = [
        (better, worse)
        for better in range(len(scores))
        for worse in range(len(scores))
        if is_ahead(scores[better], scores[worse], verdict.margin)
        and contents[better] != contents[worse]
        and (better, worse) != verdict.order
    ]
    uses = Counter(verdict.order)
    while candidates and len(pairs) < count:
        pair = min(candidates, key=lambda p: (uses[p[0]] + uses[p[1]], scores[p[1]] - scores[p[0]]))
        candidates.remove(pair)
        pairs.append(pair)
        uses.update(pair)
    return pairs


def tie_if_equal(verdict: Verdict, completions: Sequence[Completion]) -> Verdict:
    """Turns a pair of identical completions into a tie. A random judge may tell them apart."""
    chosen, rejected = (
        (one.text, list(one.token_ids), one.finish_reason) for one in (completions[i] for i in verdict.order)
    )
    if verdict.outcome != "pair" or chosen != rejected:
        return verdict
    return replace(verdict, outcome="tie", winner=None, loser=None)


def prefer_finished(verdict: Verdict, completions: Sequence[Completion]) -> Verdict:
    """Ranks each finished completion above each truncated one. The judge's scores decide the rest."""
    finished = [completion.finish_reason == "stop" for completion in completions]
    if all(finished) or not any(finished):
        return verdict
    scores = verdict.scores or [0.0] * len(finished)
    if len(finished) > 2 and (verdict.scores is None or None in scores):  # from a routed knockout
        scores = [float(i == verdict.winner) - float(i == verdict.loser) for i in range(len(finished))]
    ranking = sorted(range(len(finished)), key=lambda index: (finished[index], scores[index]))
    # The scores must give the same ranking, since a recipe such as GRPO learns from them.
    worst_finished = min(score for score, done in zip(scores, finished, strict=True) if done)
    best_truncated = max(score for score, done in zip(scores, finished, strict=True) if not done)
    if best_truncated >= worst_finished:
        penalty = best_truncated - worst_finished + (max(scores) - min(scores) or 1)
        scores = [score if done else score - penalty for score, done in zip(scores, finished, strict=True)]
    return replace(
        verdict, outcome="pair", winner=ranking[-1], loser=ranking[0], confidence=1.0, scores=scores
    )


def share_of_first(straight: Verdict, swapped: Verdict) -> float | None:
    """Returns the first completion's win rate over both orders. A tie is half; an abstention gives None."""
    if "abstain" in (straight.outcome, swapped.outcome):
        return None
    wins = [0.5 if v.winner is None else v.winner == place for place, v in enumerate((straight, swapped))]
    return sum(wins) / 2
