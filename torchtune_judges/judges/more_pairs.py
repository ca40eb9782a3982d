"""Makes several pairs of one prompt's scored completions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from torchtune_judges.errors import InputError
from torchtune_judges.judges.adapter import is_thread_safe, judge_rollouts, ranks_many, required_columns
from torchtune_judges.judges.base import BaseJudge
from torchtune_judges.judges.combined import RoutedPairwiseJudge
from torchtune_judges.judges.finished import PreferFinished
from torchtune_judges.judges.protocol import BatchJudge, Judgement, Verdict, is_ahead
from torchtune_judges.records import Rollout


class MorePairs(BaseJudge):
    """Adds to the pair that `inner` names, up to `count` in all."""

    ranks_many = True

    def __init__(self, inner: BatchJudge, count: int) -> None:
        super().__init__()
        if unfit := _first_without_scores(inner, "judge"):
            raise InputError(
                "sampling.pairs_per_prompt: needs a judge that scores each completion, such as "
                f"RewardPairwiseJudge. The {unfit} compares two at a time."
            )
        self.inner = inner
        self.count = count
        self.named_parts = {"": inner}
        self.required_columns = required_columns(inner)
        self.thread_safe = is_thread_safe(inner)

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        judgements = judge_rollouts(self.inner, rollouts)
        return [replace(one.verdict, more_pairs=_further(one, self.count - 1)) for one in judgements]


def _first_without_scores(judge: BatchJudge, name: str) -> str | None:
    if isinstance(judge, PreferFinished):
        return _first_without_scores(judge.inner, name)
    if isinstance(judge, RoutedPairwiseJudge):
        routes = (_first_without_scores(one, f'judge "{key}"') for key, one in judge.judges.items())
        return next(filter(None, routes), None)
    return None if ranks_many(judge) else name


def _further(judgement: Judgement, count: int) -> list[tuple[int, int]]:
    """Each is of the completions that are in the fewest pairs so far, and of those the furthest apart."""
    scores, completions = judgement.verdict.scores, judgement.rollout.completions
    if judgement.verdict.outcome != "pair" or scores is None or None in scores:
        return []
    contents = [(one.text, list(one.token_ids)) for one in completions]
    candidates = [
        (better, worse)
        for better in range(len(scores))
        for worse in range(len(scores))
        if is_ahead(scores[better], scores[worse], judgement.verdict.margin)
        and contents[better] != contents[worse]
        and (better, worse) != judgement.order
    ]
    pairs, uses = [], Counter(judgement.order)
    for _ in range(min(count, len(candidates))):
        pair = min(candidates, key=lambda p: (uses[p[0]] + uses[p[1]], scores[p[1]] - scores[p[0]]))
        candidates.remove(pair)
        pairs.append(pair)
        uses.update(pair)
    return pairs
