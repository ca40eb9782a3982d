"""Turns a verdict into the pairs to train on. These are pure functions: none of them calls a judge."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torchtune_judges.judges.protocol import OrderedPair, Verdict, is_ahead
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

    def confidence(self, pair: tuple[int, int]) -> float:
        """Returns the probability that one of `pairs` is in the right order."""
        own = (one.confidence for one in self.verdict.ordered_pairs or () if one[:2] == pair)
        return next(own, self.verdict.confidence)

    @property
    def chosen(self) -> Completion:
        return self.rollout.completions[self.verdict.order[0]]

    @property
    def rejected(self) -> Completion:
        return self.rollout.completions[self.verdict.order[1]]


def select_pairs(verdict: Verdict, completions: Sequence[Completion], count: int) -> list[tuple[int, int]]:
    """Returns up to `count` pairs, starting with the verdict's winner and loser. A tie gives none.

    Each further pair uses the completions that are in the fewest pairs so far, and among those the two whose
    scores are furthest apart. In a group ranked two at a time, only that gap counts, since a close pair is
    often misordered there.
    """
    if verdict.outcome != "pair":
        return []
    pairs, scores = [verdict.order], _known_scores(verdict)
    if count == 1:
        return pairs
    if verdict.ordered_pairs is None:
        ordered = [(a, b) for a in scores for b in scores if is_ahead(scores[a], scores[b], verdict.margin)]
    else:
        ordered = [(pair.winner, pair.loser) for pair in verdict.ordered_pairs]
    contents = [(one.text, list(one.token_ids)) for one in completions]
    candidates = [(a, b) for a, b in ordered if contents[a] != contents[b] and (a, b) != verdict.order]
    uses = Counter(verdict.order if verdict.ordered_pairs is None else ())
    while candidates and len(pairs) < count:
        pair = min(candidates, key=lambda p: (uses[p[0]] + uses[p[1]], scores[p[1]] - scores[p[0]]))
        candidates.remove(pair)
        pairs.append(pair)
        uses.update(pair if verdict.ordered_pairs is None else ())
    return pairs


def _known_scores(verdict: Verdict) -> dict[int, float]:
    scores = () if verdict.scores is None else verdict.scores  # which may be an array
    return {index: score for index, score in enumerate(scores) if score is not None}


def identity(completion: Completion) -> Hashable:
    """Returns what two completions share if no judge should tell them apart."""
    return completion.text, tuple(completion.token_ids), completion.finish_reason


def tie_if_equal(verdict: Verdict, completions: Sequence[Completion]) -> Verdict:
    """Turns a pair of identical completions into a tie. A random judge may tell them apart."""
    if verdict.outcome != "pair" or len({identity(completions[index]) for index in verdict.order}) > 1:
        return verdict
    return replace(verdict, outcome="tie", winner=None, loser=None)


def prefer_finished(verdict: Verdict, completions: Sequence[Completion]) -> Verdict:
    """Ranks each finished completion above each truncated one. The judge's scores decide the rest."""
    everyone = range(len(completions))
    scores = _known_scores(verdict) or {
        index: float(index == verdict.winner) - float(index == verdict.loser) if len(everyone) > 2 else 0.0
        for index in everyone
    }
    finished = [index for index in scores if completions[index].finish_reason == "stop"]
    truncated = [index for index in scores if completions[index].finish_reason != "stop"]
    if not (finished and truncated):
        return verdict
    winner, loser = max(reversed(finished), key=scores.__getitem__), min(truncated, key=scores.__getitem__)
    # The scores must give the same ranking, since a recipe such as GRPO learns from them.
    overlap = max(scores[index] for index in truncated) - min(scores[index] for index in finished)
    if overlap >= 0:
        penalty = overlap + (max(scores.values()) - min(scores.values()) or 1)
        scores |= {index: scores[index] - penalty for index in truncated}
    if (ordered := verdict.ordered_pairs) is not None:
        ordered = [pair for pair in ordered if (pair.winner in finished) == (pair.loser in finished)]
        ordered += [OrderedPair(better, worse, 1.0) for better in finished for worse in truncated]
    return replace(
        verdict,
        outcome="pair",
        winner=winner,
        loser=loser,
        confidence=1.0,
        scores=list(map(scores.get, everyone)),
        ordered_pairs=ordered,
    )


def share_of_first(straight: Verdict, swapped: Verdict) -> float | None:
    """Returns the first completion's win rate over both orders. A tie is half; an abstention gives None."""
    if "abstain" in (straight.outcome, swapped.outcome):
        return None
    wins = [0.5 if v.winner is None else v.winner == place for place, v in enumerate((straight, swapped))]
    return sum(wins) / 2
