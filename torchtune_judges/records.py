"""What passes from the data set to the sampler, and on to the judge."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]


@dataclass(frozen=True)
class TrainerState:
    """How far the run is, under the names that TRL's rewards read."""

    global_step: int = 0  # steps that are done
    max_steps: int = 1
    epoch: float = 0.0


@dataclass(frozen=True)
class Prompt:
    """One row of a data set, ready to be sampled from."""

    content: str | list[Message]  # in the data set's own form, after `dataset.template`
    messages: list[Message]  # the whole conversation, with the system prompt and examples
    columns: Mapping[str, Any] = field(default_factory=dict)
    token_ids: Sequence[int] = ()
    rendered: str = ""  # after the chat template
    row: int = 0  # index in the data set; it seeds the samples
    origin: str = "the prompt"  # for messages, as in "prompts.jsonl, row 41"
    trainer_state: TrainerState = TrainerState()  # when the prompt was drawn

    @property
    def text(self) -> str:
        """The last user message."""
        return next(message["content"] for message in reversed(self.messages) if message["role"] == "user")


@dataclass(frozen=True)
class Completion:
    """One sample. Its ids include the stop token, and its text holds no turn marker or padding."""

    text: str
    token_ids: Sequence[int] = ()
    finish_reason: Literal["stop", "length"] = "stop"
    logprobs: Sequence[float] = ()  # the sampler's, at its temperature, before top-k, top-p and min-p


@dataclass(frozen=True)
class Rollout:
    """A prompt with its completions."""

    prompt: Prompt
    completions: tuple[Completion, ...]

    @property
    def texts(self) -> list[str]:
        return [completion.text for completion in self.completions]

    @classmethod
    def from_texts(cls, prompt: str, candidates: Sequence[str], columns: Mapping[str, Any]) -> "Rollout":
        """For texts that were not sampled here. Token ids, if any, come from the column "completion_ids"."""
        messages = [{"role": "user", "content": prompt}]
        ids = columns.get("completion_ids") or [()] * len(candidates)
        completions = tuple(Completion(*parts) for parts in zip(candidates, ids, strict=True))
        return cls(Prompt(prompt, messages, columns, rendered=prompt), completions)
