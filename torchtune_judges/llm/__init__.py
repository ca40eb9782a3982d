"""Puts a question with two possible answers to a language model, on a server or in this process.

`questions` writes one and reads its reply, with the readers in `preference` and `yes_no`. `server` and
`local` are the back ends. LLM judges and rubrics both use this.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torchtune_judges.config.components import bind
from torchtune_judges.errors import InputError
from torchtune_judges.llm.questions import Question, QuestionType, Reply


class Backend(Protocol):
    def ask(self, questions: Sequence[Question]) -> list[Reply]:
        """Returns one reply per question. Equal questions are asked once."""

    def forget_failures(self) -> None:
        """Lets the questions that got an unreadable reply be asked again."""


def build_backend(
    kind: QuestionType, model: Any, base_url: str | None, reasoning: bool, options: Mapping[str, Any]
) -> Backend:
    if "api_key" in options:
        raise InputError("api_key: put the key in the environment variable that api_key_env names.")
    # Import only the back end in use, since each has dependencies that the other does not need.
    path, place = ("local.LocalBackend", []) if base_url is None else ("server.ServerBackend", [base_url])
    args = (kind, reasoning, model, *place)
    backend, keys = bind({"_component_": f"{__package__}.{path}", **options}, "", *args)
    return backend(*args, **keys)
