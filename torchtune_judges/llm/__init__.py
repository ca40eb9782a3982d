"""Puts a question with two possible answers to a language model, on a server or in this process.

`questions` writes one and reads its reply, with the readers in `preference` and `yes_no`, which share
`prose`. `server` and `local` are the back ends. LLM judges and rubrics both use this.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torchtune_judges.config.components import locate
from torchtune_judges.errors import InputError, suggest
from torchtune_judges.llm.questions import Question, QuestionType, Reply

SHARED_KEYS = ("model", "base_url", "reasoning", "include_reasoning", "max_consecutive_failures")


class Backend(Protocol):
    def ask(self, questions: Sequence[Question]) -> list[Reply]:
        """Returns one reply per question. Equal questions are asked once."""

    def forget_failures(self) -> None:
        """Lets the questions that got an unreadable reply be asked again."""


def build_backend(
    kind: QuestionType,
    model: Any,
    base_url: str | None,
    reasoning: bool,
    options: Mapping[str, Any],
    own_keys: Sequence[str],
) -> Backend:
    """Builds the back end from `options`. `own_keys` are the caller's, to suggest for a misspelt key."""
    if "api_key" in options:
        raise InputError("api_key: put the key in the environment variable that api_key_env names.")
    # Import only the back end in use, since each has dependencies that the other does not need.
    path, place = ("local.LocalBackend", []) if base_url is None else ("server.ServerBackend", [base_url])
    args = (kind, reasoning, model, *place)
    backend = locate(f"{__package__}.{path}", "model")
    known = list(inspect.signature(backend).parameters)[len(args) :]
    if unknown := [key for key in options if key not in known]:
        raise InputError(
            f"{unknown[0]}: no such key for a model {'on a server' if place else 'without base_url'}. "
            f"{suggest(unknown[0], [*SHARED_KEYS, *own_keys, *known])} "
            f"If it is left from another component, add '~{unknown[0]}' to the command line."
        )
    return backend(*args, **options)
