"""Reads and checks the arguments that reward functions share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torchtune_judges.chat.reasoning import split_reasoning
from torchtune_judges.columns import RequiredColumns, RowCheck
from torchtune_judges.errors import InputError

LogExtra = Callable[[str, list[Any]], None]

F = TypeVar("F")


def thread_safe(reward: F) -> F:
    """Marks a reward that may be called on small batches from threads, while sampling goes on."""
    reward.thread_safe = True  # type: ignore[attr-defined]
    return reward


def checks_rows(check: RowCheck) -> Callable[[F], F]:
    """Has a run call `check` on each row's columns before any weights load."""

    def mark(reward: F) -> F:
        reward.required_columns = RequiredColumns({}, checks=[check])  # type: ignore[attr-defined]
        return reward

    return mark


def answer_texts(completions: Sequence[Any], completion_answers: Sequence[str] | None) -> list[str]:
    """Returns each completion without its reasoning. A run passes these, as it knows the chat template."""
    return list(
        completion_answers or (split_reasoning(text).answer for text in completion_texts(completions))
    )


def completion_texts(completions: Sequence[Any]) -> list[str]:
    """Returns each completion's text: the string itself, or the last assistant message."""
    check_lists(completions=completions)
    return [_text(completion) for completion in completions]


def _text(completion: Any) -> str:
    if isinstance(completion, str):
        return completion
    messages = completion if isinstance(completion, list | tuple) else [completion]
    own = [m for m in messages if isinstance(m, Mapping) and m.get("role", "assistant") == "assistant"]
    if not own or not isinstance(own[-1].get("content", 0), str | None):
        raise InputError(f'A completion is a string or [{{"content": text}}], got {repr(completion)[:80]}.')
    return own[-1]["content"] or ""


def check_lists(**lists: Any) -> None:
    """Checks that each argument is a list with one entry per completion."""
    for name, values in lists.items():
        if isinstance(values, str | Mapping) or not hasattr(values, "__len__"):
            raise InputError(f"{name} must be a list with one entry per completion, got {repr(values)[:80]}.")
    if len({len(values) for values in lists.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(values)}" for name, values in lists.items())
        raise InputError(f"The lists must have the same length, one entry per completion: {lengths}.")


def token_lists(completion_ids: Sequence[Sequence[int]]) -> list[list[int]]:
    check_lists(completion_ids=completion_ids)
    if any(isinstance(ids, str) or not hasattr(ids, "__len__") for ids in completion_ids):
        raise InputError("completion_ids must hold a list of token ids per completion.")
    return [list(map(int, ids)) for ids in completion_ids]
