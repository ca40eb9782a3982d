"""Lets training call any judge in one way, and checks what it answers."""

import inspect
import threading
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torchtune_judges.columns import RequiredColumns
from torchtune_judges.config.components import build
from torchtune_judges.errors import InputError, RunError, excerpt
from torchtune_judges.judges.batching import (
    checked_index,
    judge_all,
    judging,
    no_grad,
    refuses_threads,
    uses_gpu,
)
from torchtune_judges.judges.knockout import play_knockouts
from torchtune_judges.judges.protocol import BatchJudge, Judgement, Verdict
from torchtune_judges.records import Rollout

TEXT_METHODS = ("run", "judge_all", "judge")


class TextJudgeAdapter:
    """Lifts a judge that only names winners to one that gives verdicts. Equal texts tie."""

    def __init__(self, judge: Any) -> None:
        self.inner = judge
        self.named_parts = {"": judge}
        self.reward_names: list[str] = []
        self.required_columns = required_columns(judge)
        self.batch_method = getattr(judge, "run", None) or getattr(judge, "judge_all", None)
        # A lone `judge` method is called from threads in any case. But on a GPU it might draw random numbers
        # or synchronize while the sampler captures a graph, which CUDA forbids.
        self.thread_safe = getattr(judge, "thread_safe", self.batch_method is None and not uses_gpu())
        self._one_at_a_time = threading.Lock() if refuses_threads(judge) else nullcontext()

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        differ = [len(set(rollout.texts)) > 1 for rollout in rollouts]
        asked = [rollout for rollout, ask in zip(rollouts, differ, strict=True) if ask]
        with self._one_at_a_time:
            winners = iter(self._winners(asked) if asked else [])
        return [Verdict("pair", next(winners)) if ask else Verdict("tie") for ask in differ]

    def _winners(self, rollouts: Sequence[Rollout]) -> list[int]:
        prompts, texts = [r.prompt.text for r in rollouts], [r.texts for r in rollouts]
        if self.batch_method is None:
            return judge_all(self.inner.judge, prompts, texts, pbar=False)
        quiet = {"pbar": False} if "pbar" in inspect.signature(self.batch_method).parameters else {}
        answers = self.batch_method(prompts, texts, **quiet)
        _check_count(self.inner, answers, rollouts)
        return [checked_index(a, len(t), p) for a, t, p in zip(answers, texts, prompts, strict=True)]


def as_batch_judge(judge: Any) -> BatchJudge:
    """The judge itself if it has `compare`, or else the judge behind an adapter."""
    # The most derived class decides, so a subclass that overrides `judge` is never bypassed.
    for owner in (judge, *type(judge).__mro__):
        methods = getattr(owner, "__dict__", {})
        if callable(methods.get("compare")):
            return judge
        if any(hasattr(judge, name) and name in methods for name in TEXT_METHODS):
            return TextJudgeAdapter(judge)
    raise InputError(f"{type(judge).__name__} is no judge: it needs a method judge(prompt, candidates).")


def required_columns(*judges: Any) -> RequiredColumns:
    """The columns that each row must have for these judges, and who needs each."""
    return RequiredColumns.of_all(getattr(judge, "required_columns", {}) for judge in judges)


def reward_names(judges: Iterable[tuple[str, Any]]) -> list[str] | None:
    """Of these judges' rewards, each after its judge's prefix. It is None if a judge does not tell."""
    known = [(prefix, getattr(judge, "reward_names", None)) for prefix, judge in judges]
    if any(names is None for _, names in known):
        return None
    return [prefix + name for prefix, names in known for name in names or ()]


def is_thread_safe(judge: Any) -> bool:
    """Whether a judge or a reward says that it may get small batches, from several threads at once."""
    return getattr(judge, "thread_safe", False)


def ranks_many(judge: Any) -> bool:
    """Whether a judge takes any number of completions at once, as one that scores each can."""
    return getattr(judge, "ranks_many", False)


class GivenJudge(dict[str, Any]):
    """A config block for a judge that exists already. It reads as the name of that judge's class."""

    def __init__(self, judge: Any) -> None:
        if isinstance(judge, type):
            raise InputError(f"judge: pass an object, {judge.__name__}(), and not its class.")
        super().__init__(_component_=f"{type(judge).__module__}.{type(judge).__qualname__}")
        self.judge = as_batch_judge(judge)


def build_judge(block: Any, key: str = "judge", rank: int = 0) -> BatchJudge:
    """The judge that a config block names. A constructor that takes `rank` gets it."""
    if isinstance(block, GivenJudge):
        return block.judge
    return as_batch_judge(build(block, key, rank=rank))


def judge_rollouts(judge: BatchJudge, rollouts: Sequence[Rollout]) -> list[Judgement]:
    """Each rollout with its checked verdict."""
    if not rollouts:
        return []
    if not ranks_many(judge) and any(len(rollout.completions) > 2 for rollout in rollouts):
        verdicts = play_knockouts(lambda pairs: [j.verdict for j in judge_rollouts(judge, pairs)], rollouts)
    else:
        try:
            with judging(), no_grad():
                verdicts = judge.compare(rollouts)
        except Exception as error:
            _name_the_rows(error, rollouts)
            raise
    _check_count(judge, verdicts, rollouts)
    for rollout, verdict in zip(rollouts, verdicts, strict=True):
        if not isinstance(verdict, Verdict):
            raise InputError(f"{type(judge).__name__}.compare must return Verdicts, got {verdict!r}.")
        if verdict.winner is not None:
            chosen, rejected = Judgement(rollout, verdict).order
            for index in (chosen, rejected):
                checked_index(index, len(rollout.completions), rollout.prompt.text)
            if chosen == rejected or (verdict.loser is None and len(rollout.completions) > 2):
                raise InputError(
                    f"{type(judge).__name__}.compare must name a winner and another as the loser."
                )
    return [_tie_if_equal(Judgement(*both)) for both in zip(rollouts, verdicts, strict=True)]


def _tie_if_equal(judgement: Judgement) -> Judgement:
    """A judge with state or chance may tell two equal completions apart, but they teach nothing."""
    chosen, rejected = (
        (c.text, list(c.token_ids), c.finish_reason) for c in (judgement.chosen, judgement.rejected)
    )
    if judgement.verdict.outcome != "pair" or chosen != rejected:
        return judgement
    return replace(judgement, verdict=replace(judgement.verdict, outcome="tie", winner=None, loser=None))


def _name_the_rows(error: Exception, rollouts: Sequence[Rollout]) -> None:
    """Our own errors name their row already."""
    if not isinstance(error, InputError | RunError) and not hasattr(error, "__notes__"):
        text = getattr(error, "judged_prompt", None)
        prompts = [r.prompt for r in rollouts if r.prompt.text == text] or [r.prompt for r in rollouts]
        origins = list(dict.fromkeys(prompt.origin for prompt in prompts))
        more = f", and {len(origins) - 8} more" if len(origins) > 8 else ""
        error.add_note(f"The judge was judging {'; '.join(origins[:8])}{more}.")


def _check_count(judge: Any, answers: Any, rollouts: Sequence[Rollout]) -> None:
    if not hasattr(answers, "__len__") or len(answers) != len(rollouts):
        raise InputError(
            f"{type(judge).__name__} must give one answer for each of {len(rollouts)} prompts, "
            f"got {excerpt(answers, 200)}."
        )
