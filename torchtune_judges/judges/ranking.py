"""Ranks a group of completions with a judge that compares two at a time.

A knockout finds the best and the worst. The remaining comparisons go to the pairs whose order is least sure.
Bradley-Terry scores are fitted to them all, and only an order that a chain of wins bears out is trained on.
"""

from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from torchtune_judges.judges.logistic import fit_logistic, sigmoid
from torchtune_judges.judges.pairs import identity
from torchtune_judges.judges.protocol import OrderedPair, Verdict
from torchtune_judges.records import Rollout

# Two indices in sampled order, so that position bias cannot pass as a preference for an earlier winner
Match = tuple[int, int]
Results = dict[Match, Verdict]
Rounds = Generator[list[Match], None, None]

COMPARISONS_PER_SAMPLE = 2
# Of the prior on each score. It keeps an unbeaten completion's score finite.
PRIOR_PRECISION = 0.5
SCORE_DECIMALS = 9  # so that equal records give equal scores on any machine


def rank_groups(
    compare: Callable[[list[Rollout]], list[Verdict]], rollouts: Sequence[Rollout], budget: int | None
) -> list[Verdict]:
    """Spends at most `budget` comparisons on each rollout. A round of all rollouts is one `compare` call."""
    groups = [_Group(rollout, budget) for rollout in rollouts]
    while matches := [(group, match) for group in groups for match in next(group.rounds, [])]:
        verdicts = compare([group.two(match) for group, match in matches])
        for (group, match), verdict in zip(matches, verdicts, strict=True):
            group.results[match] = verdict
    return [group.verdict() for group in groups]


class _Group:
    """One rollout's comparisons. Its players are the distinct completions, since equal ones need no judge."""

    def __init__(self, rollout: Rollout, budget: int | None) -> None:
        self.rollout = rollout
        numbers: dict[Any, int] = {}
        self.player_of = [numbers.setdefault(identity(one), len(numbers)) for one in rollout.completions]
        self.first_of = [self.player_of.index(player) for player in range(len(numbers))]
        self.size = len(numbers)
        self.budget = budget or COMPARISONS_PER_SAMPLE * len(rollout.completions)
        self.results: Results = {}
        self.rounds = self._within_budget(_schedule(self.size, self.results, self.budget))

    def _within_budget(self, rounds: Rounds) -> Rounds:
        if self.size == 1:  # the judge will call it a tie, but may have rewards to log
            yield [(0, 0)]
        for matches in rounds:
            new = [match for match in dict.fromkeys(matches) if match not in self.results]
            room = self.budget - len(self.results)
            if new and room:
                yield new[:room]
            if len(new) > room:
                return

    def two(self, match: Match) -> Rollout:
        completions = tuple(self.rollout.completions[self.first_of[player]] for player in match)
        return replace(self.rollout, completions=completions)

    def verdict(self) -> Verdict:
        details: dict[str, Any] = {kind: self._details(kind) for kind in ("rewards", "extra")}
        if not (read := _answered_on(self.results)):
            return Verdict("abstain", **details)
        scores, _ = bradley_terry(self.size, self.results)
        spread = [float(scores[player]) if player in read else None for player in self.player_of]
        ordered = [
            OrderedPair(self.first_of[winner], self.first_of[loser], confidence)
            for winner, loser, confidence in settled_pairs(scores, self.results)
        ]
        if not ordered:
            return Verdict("tie", scores=spread, ordered_pairs=[], **details)
        by_sample = scores[self.player_of]
        best = max(ordered, key=lambda pair: by_sample[pair.winner] - by_sample[pair.loser])
        return Verdict(
            "pair", best.winner, best.confidence, spread, loser=best.loser, ordered_pairs=ordered, **details
        )

    def _details(self, kind: str) -> dict[str, list[Any]]:
        """Gives each completion the rewards or columns of its last match, and any flag that a match set."""
        columns: dict[str, list[Any]] = {}
        for match, result in self.results.items():
            for name, values in getattr(result, kind).items():
                column = columns.setdefault(name, [None] * self.size)
                for player, value in zip(match, values, strict=True):
                    column[player] = True if column[player] is True else value
        return {name: [column[player] for player in self.player_of] for name, column in columns.items()}


def _schedule(size: int, results: Results, budget: int) -> Rounds:
    """Yields each round's matches. `results` holds their verdicts by the time that it goes on."""

    def advancing(matches: list[Match], side: int) -> list[int]:
        """Returns the winners for side 0, and the losers for side 1. A tie sends one each way.

        After an abstention, one that the judge has answered on goes ahead of one that it never has.
        """
        read = _answered_on(results)
        ranked = (
            (match[results[match].order[side]], match[results[match].order[1 - side]]) for match in matches
        )
        return [max(both, key=read.__contains__) for both in ranked]

    # The first round sorts completions into winners and losers. An odd one out is among both.
    matches, spare = _draw(list(range(size)))
    yield matches
    if len(matches) > 1 and not _answered_on(results):  # the judge refuses the prompt
        return
    best, worst = spare + advancing(matches, 0), spare + advancing(matches, 1)
    while len(best) > 1:
        (upper, best_spare), (lower, worst_spare) = _draw(best), _draw(worst)
        yield upper + lower
        best, worst = best_spare + advancing(upper, 0), worst_spare + advancing(lower, 1)
    # After a tie or an abstention, no chain of wins may lead from the best to the worst.
    if best != worst and any(verdict.winner is None for verdict in results.values()):
        yield _draw(best + worst)[0]
    while (room := budget - len(results)) and (
        matches := _least_sure(size, results, min(room, max(1, size // 4)))
    ):
        yield matches


def _answered_on(results: Results) -> set[int]:
    return {player for match, verdict in results.items() if verdict.outcome != "abstain" for player in match}


def _draw(players: list[int]) -> tuple[list[Match], list[int]]:
    matches = [(min(both), max(both)) for both in zip(players[::2], players[1::2], strict=False)]
    return matches, players[2 * len(matches) :]


def _least_sure(size: int, results: Results, count: int) -> list[Match]:
    """Returns new matches, with no player twice, whose verdicts would tell most about the scores."""
    scores, covariance = bradley_terry(size, results)
    chance, own = sigmoid(scores[:, None] - scores), covariance.diagonal()
    gains = (chance * (1 - chance) * (own[:, None] + own - 2 * covariance)).round(SCORE_DECIMALS)
    gains[np.tril_indices(size)] = -1
    for match in results:
        gains[match] = -1
    refused = Counter(player for match in results for player in match)
    unreadable = [player for player in refused.keys() - _answered_on(results) if refused[player] > 1]
    gains[unreadable] = gains[:, unreadable] = -1
    matches: list[Match] = []
    while len(matches) < count and gains.max() >= 0:
        matches.append(match := divmod(int(gains.argmax()), size))
        gains[list(match)] = gains[:, list(match)] = -1
    return matches


def bradley_terry(size: int, results: Mapping[Match, Verdict]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the scores and their covariance. A win counts by the judge's confidence, and a tie half."""
    answered = {match: verdict for match, verdict in results.items() if verdict.outcome != "abstain"}
    signs, first_wins = np.zeros((len(answered), size)), np.full(len(answered), 0.5)
    for row, ((first, second), verdict) in enumerate(answered.items()):
        signs[row, first] += 1
        signs[row, second] -= 1
        if verdict.winner is not None:
            confidence = verdict.confidence if verdict.confidence > 0.5 else 1.0  # it did name a winner
            first_wins[row] = 1 - confidence if verdict.winner else confidence
    scores, covariance = fit_logistic(signs, first_wins, PRIOR_PRECISION)
    return scores.round(SCORE_DECIMALS), covariance


def settled_pairs(scores: np.ndarray, results: Mapping[Match, Verdict]) -> list[OrderedPair]:
    """Returns the pairs that a chain of wins orders, each of which agrees with the scores.

    A pair's confidence is that of its own match, or else of its best chain's weakest win. Two that met and
    came out otherwise, even in a tie, are left out.
    """
    wins = {
        (match[verdict.winner], match[1 - verdict.winner]): verdict.confidence
        for match, verdict in results.items()
        if verdict.winner is not None
    }
    chains = np.full((len(scores), len(scores)), -1.0)
    for winner, loser in sorted(wins, key=lambda win: scores[win[0]]):  # a loser's own chains are complete
        if scores[winner] > scores[loser]:
            below = np.minimum(chains[loser], wins[winner, loser])
            below[loser] = wins[winner, loser]
            chains[winner] = np.maximum(chains[winner], below)
    met = {frozenset(match) for match, verdict in results.items() if verdict.outcome != "abstain"}
    return [
        OrderedPair(winner, loser, wins.get((winner, loser), float(chains[winner, loser])))
        for winner, loser in np.argwhere(chains >= 0).tolist()
        if (winner, loser) in wins or frozenset((winner, loser)) not in met
    ]
