"""The interface that a run uses to sample, and the stop conditions that all samplers share."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch

from torchtune_judges.config import SamplingConfig
from torchtune_judges.config.parts import ByPart
from torchtune_judges.data import PromptBatch
from torchtune_judges.environments.episode import EpisodeSetup
from torchtune_judges.errors import InputError
from torchtune_judges.models import ChatTokenizer, LanguageModel, ModelShape
from torchtune_judges.models.tokenizer import stop_token_id
from torchtune_judges.records import Completion, Prompt, Rollout

CONTEXT_TOKENS = 4  # a tokenizer may drop a leading space, and a character may take several tokens


class StopConditions:
    def __init__(self, cfg: SamplingConfig, tokenizer: ChatTokenizer, vocab_size: int) -> None:
        self.tokenizer = tokenizer
        self.max_new_tokens = cfg.max_new_tokens
        self.ids = tokenizer.stop_ids | {stop_token_id(t, tokenizer, vocab_size) for t in cfg.stop_tokens}
        self.strings = cfg.stop_strings
        for text in self.strings:
            if not text:
                raise InputError("sampling.stop_strings: an empty one would end every completion at once.")
            if (token := tokenizer.token_id(text)) is not None and not tokenizer.decode([token, token]):
                raise InputError(
                    f"sampling.stop_strings: {text!r} is a special token. Put it in stop_tokens."
                )
        self._reach = CONTEXT_TOKENS + max((len(text.encode()) for text in self.strings), default=0)

    def end(self, token_ids: Sequence[int], num_checked: int) -> int | None:
        """Returns the length at which a turn stops, if it does. Its first `num_checked` tokens go on."""
        stop = next((n + 1 for n in range(num_checked, len(token_ids)) if token_ids[n] in self.ids), None)
        return (self.string_end(token_ids[:stop], num_checked) if self.strings else None) or stop

    def string_end(self, token_ids: Sequence[int], num_checked: int) -> int | None:
        """Returns the length of the shortest prefix with a stop string. The first `num_checked` have none."""
        if self._first_end(self.tokenizer.decode(token_ids[max(0, num_checked - self._reach) :])) is None:
            return None
        counts = range(num_checked + 1, len(token_ids) + 1)
        return next((n for n in counts if self._first_end(self.tokenizer.decode(token_ids[:n]))), None)

    def completion(self, token_ids: list[int], logprobs: list[float]) -> Completion:
        """Builds a `Completion` from its tokens. Its text includes a stop string, but nothing after it."""
        is_stopped = token_ids[-1] in self.ids
        text = self.tokenizer.decode(token_ids[:-1] if is_stopped else token_ids)
        end = self._first_end(text)
        return Completion(text[:end], token_ids, "stop" if is_stopped or end else "length", logprobs)

    def _first_end(self, text: str) -> int | None:
        return min((text.index(stop) + len(stop) for stop in self.strings if stop in text), default=None)


# Wraps a wait that a stop signal may interrupt
Interruptible = Callable[[], AbstractContextManager[None]]
# Takes a call's prompts, its settings and a function that samples them, and returns a rollout per prompt
Recorder = Callable[
    [Sequence[Prompt], SamplingConfig, Callable[[], list[Future[Rollout]]]], list[Future[Rollout]]
]


def sample_seed(prompt: Prompt, sample: int, seed: Sequence[int]) -> list[int]:
    """Returns the seed of a sample's random draws. Saved runs resume with it, so it must not change."""
    return [prompt.row, sample, *seed, *([2, prompt.repeat] if prompt.repeat else [])]


def completed(rollout: Rollout) -> Future[Rollout]:
    future: Future[Rollout] = Future()
    future.set_result(rollout)
    return future


class BaseSampler(ABC):
    """The base of all samplers. A new one implements `load_weights` and `_generate`.

    Add it to `build_sampler`. A background sampler also overrides `_submit`, `wait_for_weights` and `close`.
    """

    def __init__(
        self,
        arch: ModelShape,
        tokenizer: ChatTokenizer,
        cfg: SamplingConfig,
        dtype: torch.dtype,
        episodes: ByPart[EpisodeSetup],
    ) -> None:
        self.arch = arch
        self.tokenizer = tokenizer
        self.cfg = cfg
        self.dtype = dtype
        self.episodes = episodes  # a part without one has completions of one turn
        self._read_stops(cfg)
        self._recorder: Recorder | None = None
        self._own_thread = threading.get_ident()

    @abstractmethod
    def load_weights(self, policy: LanguageModel | Mapping[str, torch.Tensor]) -> None:
        """Takes the policy's weights, which must then stay unchanged until `wait_for_weights` returns.

        Every rank must call both methods, since either may gather the shards. The policy's parameters may be
        fused and have our own names: `policy.as_stored(full_weights(policy, dtype), source.weights)` gives
        them whole, as a checkpoint names them. With LoRA, only the adapters change. A mapping is an earlier
        policy's weights, which a resume restores.
        """

    @abstractmethod
    def _generate(self, batch: PromptBatch, seed: Sequence[int], samples: int) -> Iterator[list[Rollout]]:
        """Yields one rollout per prompt, in groups as they finish. It must make no collective call.

        Seed each sample with `sample_seed`, and turn its tokens and their log-probs into a `Completion` with
        `stops_for(prompt)`, which has its limits. A rollout must hold the batch's own `Prompt` object.
        """

    def _submit(self, batch: PromptBatch, seed: Sequence[int], samples: int) -> list[Future[Rollout]]:
        """Starts one rollout per prompt, in the batch's order. Later weights must not affect them."""
        return list(map(completed, _in_batch_order(batch, self._generate(batch, seed, samples))))

    def wait_for_weights(self, interruptible: Interruptible = nullcontext) -> None:  # noqa: B027
        """Completes `load_weights`. Call it before sampling."""

    def load_stored(
        self, load_model: Callable[[], LanguageModel], probe: Callable[[], Prompt], is_served: bool
    ) -> None:
        """Loads a saved model's weights, outside of training. Every rank must call this.

        A remote sampler may skip `load_model`. `is_served` means that its servers already have these weights.
        """
        self.load_weights(load_model())
        self.wait_for_weights()

    def verify(self, policy: LanguageModel, probe: Callable[[], Prompt], step: int = 0) -> None:  # noqa: B027
        """Raises if the sampler's model does not match the policy. Every rank calls this before each step.

        Step 0 is the run's start. `probe` returns a prompt to try.
        """

    def check_gap(self, gap: float, lag: int) -> None:  # noqa: B027
        """Raises if a step's `sampler_gap` shows that a model other than the policy sampled it."""

    def take_metrics(self) -> dict[str, float]:
        """Returns the sampler's own metrics since the last call."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Ends any work in the background."""

    def stream(
        self, batch: PromptBatch, seed: Sequence[int], num_samples: int | None = None
    ) -> Iterator[list[Rollout]]:
        """Yields one rollout per prompt, in groups as they finish.

        A random draw depends only on `seed`, the prompt's row, the sample's index and the token's position.
        """
        if self.cfg.steps_ahead and threading.get_ident() != self._own_thread:
            raise InputError(
                "sampling.steps_ahead: the sampler was called from another thread, where its weights may "
                "change at any time. Call it from prompts_to_preferences itself, and not within a generator."
            )
        if not batch.prompts:
            return iter(())
        samples = num_samples or self.cfg.num_samples
        if self._recorder is None:
            return self._generate_using(self.cfg, batch, seed, samples)
        submit = partial(self._submit, batch, seed, samples)
        futures = self._recorder(batch.prompts, self.cfg.model_copy(update={"num_samples": samples}), submit)
        return ([future.result()] for future in futures)

    def _generate_using(
        self, cfg: SamplingConfig, batch: PromptBatch, seed: Sequence[int], samples: int
    ) -> Iterator[list[Rollout]]:
        """Keeps the settings of the call to `stream`, whose `using` block may end before it is read."""
        with nullcontext() if cfg is self.cfg else self.using(cfg):
            yield from self._generate(batch, seed, samples)

    def sample(
        self, batch: PromptBatch, seed: Sequence[int], num_samples: int | None = None
    ) -> list[Rollout]:
        """Returns the rollouts of `stream` all at once, in the batch's order."""
        return _in_batch_order(batch, self.stream(batch, seed, num_samples))

    @contextmanager
    def recording(self, recorder: Recorder) -> Iterator[None]:
        """Passes each call within this block through `recorder`, which may replay it from a checkpoint."""
        self._recorder = recorder
        try:
            yield
        finally:
            self._recorder = None

    @contextmanager
    def using(self, cfg: SamplingConfig) -> Iterator[None]:
        """Samples with other settings within this block."""
        own = self.cfg
        self._configure(cfg)
        try:
            yield
        finally:
            self._configure(own)

    def _configure(self, cfg: SamplingConfig) -> None:
        self._read_stops(cfg)
        self.cfg = cfg

    def _read_stops(self, cfg: SamplingConfig) -> None:
        self.all_stops = cfg.by_part.map(
            lambda own: StopConditions(own, self.tokenizer, self.arch.vocab_size)
        )
        self.stops = next(iter(self.all_stops))  # the run's own

    def stops_for(self, prompt: Prompt) -> StopConditions:
        return self.all_stops.of(prompt.part) or self.stops


def _in_batch_order(batch: PromptBatch, stream: Iterable[list[Rollout]]) -> list[Rollout]:
    by_prompt = {id(rollout.prompt): rollout for group in stream for rollout in group}
    return [by_prompt[id(prompt)] for prompt in batch.prompts]
