"""Finds the best and the worst of many completions with a judge that compares two at a time."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any

from torchtune_judges.judges.protocol import Verdict
from torchtune_judges.records import Rollout

Match = tuple[int, int]
# Yields a round's matches, is sent their verdicts, and returns the rollout's verdict.
Tournament = Generator[list[Match], list[Verdict], Verdict]


def play_knockouts(
    compare: Callable[[list[Rollout]], list[Verdict]], rollouts: Sequence[Rollout]
) -> list[Verdict]:
    """Ranks N completions in at most 1.5 N comparisons. Each round of all rollouts is one `compare` call."""
    tournaments = [_tournament(len(rollout.completions)) for rollout in rollouts]
    rounds = {index: next(tournament) for index, tournament in enumerate(tournaments)}
    results: dict[int, Verdict] = {}
    played: list[list[tuple[Match, Verdict]]] = [[] for _ in rollouts]
    while rounds:
        pairs = [_two_of(rollouts[index], match) for index, matches in rounds.items() for match in matches]
        verdicts = iter(compare(pairs))
        for index, matches in list(rounds.items()):
            own = [next(verdicts) for _ in matches]
            played[index] += zip(matches, own, strict=True)
            try:
                rounds[index] = tournaments[index].send(own)
            except StopIteration as end:
                results[index] = _with_details(end.value, played[index], len(rollouts[index].completions))
                del rounds[index]
    return [results[index] for index in range(len(rollouts))]


def _two_of(rollout: Rollout, match: Match) -> Rollout:
    return replace(rollout, completions=tuple(rollout.completions[index] for index in match))


def _tournament(size: int) -> Tournament:
    # The first round sorts completions into winners and losers. An odd one out is among both.
    matches, spare = _draw(list(range(size)))
    verdicts = yield matches
    best = [match[v.winner or 0] for match, v in zip(matches, verdicts, strict=True)] + spare
    worst = [match[1 - (v.winner or 0)] for match, v in zip(matches, verdicts, strict=True)] + spare
    while len(best) > 1:
        (upper, best_spare), (lower, worst_spare) = _draw(best), _draw(worst)
        verdicts = yield upper + lower
        best = [match[v.winner == 1] for match, v in zip(upper, verdicts, strict=False)] + best_spare
        worst = [
            match[v.winner == 0] for match, v in zip(lower, verdicts[len(upper) :], strict=True)
        ] + worst_spare
    if best == worst:  # the judge's preferences are cyclic
        return Verdict("tie")
    # A tie or an abstention advances one side arbitrarily, so the best and the worst must still meet. They
    # meet in sampled order, so that position bias cannot pass as a preference for the finalist.
    final = (min(best + worst), max(best + worst))
    [verdict] = yield [final]
    return _widen(verdict, final, size)


def _draw(players: list[int]) -> tuple[list[Match], list[int]]:
    return list(zip(players[::2], players[1::2], strict=False)), players[len(players) // 2 * 2 :]


def _widen(verdict: Verdict, match: Match, size: int) -> Verdict:
    """Expands a verdict on two completions to all of them, with None for the others' scores."""
    if verdict.winner is None:
        return Verdict(verdict.outcome)

    def spread(values: Sequence[Any]) -> list[Any]:
        return [values[match.index(index)] if index in match else None for index in range(size)]

    return replace(
        verdict,
        winner=match[verdict.winner],
        loser=match[1 - verdict.winner],
        scores=None if verdict.scores is None else spread(verdict.scores),
    )


def _with_details(verdict: Verdict, played: Sequence[tuple[Match, Verdict]], size: int) -> Verdict:
    """Gives each completion the rewards and columns of its last match, and any flag that a match set."""
    details: dict[str, Any] = {"rewards": {}, "extra": {}}
    for match, result in played:
        for kind, columns in details.items():
            for name, values in getattr(result, kind).items():
                column = columns.setdefault(name, [None] * size)
                for index, value in zip(match, values, strict=True):
                    column[index] = True if column[index] is True else value
    return replace(verdict, **details)
