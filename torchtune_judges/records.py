"""The records that pass from the data set to the sampler, and on to the judge."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from torchtune_judges.chat.reasoning import open_thought, split_reasoning
from torchtune_judges.chat.transcript import reasoning_of, transcript, without_reasoning

Message = dict[str, Any]
# Only an episode runs out of turns or of context.
FinishReason = Literal["stop", "length", "turns", "context"]
LARGEST_REWARD = 1e100  # sums and variances of larger ones would overflow


@dataclass(frozen=True)
class TrainerState:
    """The run's progress, under the names that TRL's reward functions read."""

    global_step: int = 0  # completed steps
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
    part: str | None = None  # the name of its part, in a mixture
    repeat: int = 0  # earlier draws of this row in this step, with a mixture or `skip_tied`
    template_options: Mapping[str, Any] = field(default_factory=dict)  # the chat template's keyword arguments

    @property
    def place(self) -> tuple[int, int]:
        """The sort key for a step's prompts."""
        return self.row, self.repeat

    @property
    def text(self) -> str:
        """The last user message."""
        return next(message["content"] for message in reversed(self.messages) if message["role"] == "user")

    @property
    def preamble(self) -> list[int]:
        """The indices of the messages that the config has added: its system prompt and examples."""
        own = as_chat(self.content)
        first = int(own[0]["role"] == "system")
        return list(range(first, first + len(self.messages) - len(own)))

    @property
    def open_thought(self) -> str | None:
        """The marker of a thought that the prompt leaves open, or "". None if it was never rendered."""
        if not len(self.token_ids):
            return None
        prefill = [message["content"] for message in self.messages[-1:] if message["role"] == "assistant"]
        return open_thought(self.rendered, *prefill)


@dataclass
class Episode:
    """The data of a multi-turn completion, apart from its sampled tokens."""

    messages: list[Message] = field(default_factory=list)  # all after the prompt; the last is the assistant's
    inserts: list[tuple[int, list[int]]] = field(default_factory=list)  # (tokens sampled so far, ids added)
    observation: str = ""  # what the environment added to the prompt
    prompt_ids: Sequence[int] | None = None  # with that observation
    num_characters: int = 0  # written by the policy
    num_errors: int = 0  # tool calls that returned an error
    rewards: Mapping[str, float | None] = field(default_factory=dict)  # from the environment's `get_reward`
    environment: Any = field(default=None, repr=False, compare=False)

    @property
    def num_turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)

    @property
    def num_calls(self) -> int:
        return sum(len(message.get("tool_calls", ())) for message in self.messages)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the environment out when pickling, so that it stays on its own rank."""
        return vars(self) | {"environment": None}


@dataclass(frozen=True)
class Completion:
    """One sample. Its ids include the stop token, and its text holds no turn marker or padding.

    For an episode, the ids are those that the policy sampled in all its turns, and the text is a transcript.
    """

    text: str
    token_ids: Sequence[int] = ()
    finish_reason: FinishReason = "stop"
    logprobs: Sequence[float] = ()  # the sampler's, at its temperature, before top-k, top-p and min-p
    episode: Episode | None = None
    open_thought: str | None = field(default=None, compare=False)  # its prompt's, which `Rollout` fills in

    @property
    def reasoning(self) -> str:
        """What the model thought, without the markers around it."""
        if self.episode is None:
            return split_reasoning(self.text, self.open_thought).reasoning
        return "\n".join(filter(None, map(reasoning_of, self.episode.messages)))

    @property
    def answer(self) -> str:
        """The text without the reasoning. It is empty after an unfinished thought."""
        if self.episode is None:
            return split_reasoning(self.text, self.open_thought).answer
        return transcript(without_reasoning(self.episode.messages), self.episode.observation)

    @property
    def num_characters(self) -> int:
        """The number of characters that the policy wrote."""
        return len(self.text) if self.episode is None else self.episode.num_characters

    def as_json(self) -> dict[str, Any]:
        fields = asdict(replace(self, episode=self.episode and replace(self.episode, environment=None)))
        return {name: value for name, value in fields.items() if name != "open_thought"}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Completion":
        return cls(**{**fields, "episode": fields["episode"] and Episode(**fields["episode"])})


@dataclass(frozen=True)
class Rollout:
    """A prompt with its completions."""

    prompt: Prompt
    completions: tuple[Completion, ...]

    def __post_init__(self) -> None:
        """Tells each completion whether it starts inside a thought, which only the prompt shows."""
        opened = self.prompt.open_thought
        if opened is not None and any(one.open_thought != opened for one in self.completions):
            told = tuple(replace(one, open_thought=opened) for one in self.completions)
            object.__setattr__(self, "completions", told)

    @property
    def texts(self) -> list[str]:
        return [completion.text for completion in self.completions]

    @classmethod
    def from_texts(cls, prompt: str, candidates: Sequence[str], columns: Mapping[str, Any]) -> "Rollout":
        """Builds a rollout from plain texts. Token ids, if any, come from the column "completion_ids"."""
        messages = [{"role": "user", "content": prompt}]
        ids = columns.get("completion_ids") or [()] * len(candidates)
        completions = tuple(Completion(*parts) for parts in zip(candidates, ids, strict=True))
        return cls(Prompt(prompt, messages, columns, rendered=prompt), completions)


def as_chat(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def as_reward(value: Any) -> float | None:
    """Converts what a reward function or an environment returned to a float or None."""
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # as from an array of several numbers
        if hasattr(value, "__float__") and abs(float(value)) <= LARGEST_REWARD:
            return float(value)
    raise ValueError(
        f"It must give a finite number within ±{LARGEST_REWARD:g}, or None for a completion that it "
        "cannot score."
    )
