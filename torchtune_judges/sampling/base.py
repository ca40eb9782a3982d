"""The interface that a run uses to sample, and the stop conditions that all samplers share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from torchtune_judges.config import SamplingConfig
from torchtune_judges.data import PromptBatch
from torchtune_judges.environments.episode import EpisodeSetup
from torchtune_judges.errors import InputError
from torchtune_judges.models import ChatTokenizer, LanguageModel, ModelShape
from torchtune_judges.models.tokenizer import stop_token_id
from torchtune_judges.records import Completion, Prompt, Rollout

CONTEXT_TOKENS = 4  # a tokenizer may drop a leading space, and a character may take several tokens


Guard = Callable[[], AbstractContextManager[None]]


class StopConditions:
    def __init__(self, cfg: SamplingConfig, tokenizer: ChatTokenizer, vocab_size: int) -> None:
        self.tokenizer = tokenizer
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

    def string_end(self, token_ids: Sequence[int], num_checked: int) -> int | None:
        """The fewest of these tokens that hold a stop string. The first `num_checked` hold none."""
        if self._first_end(self.tokenizer.decode(token_ids[max(0, num_checked - self._reach) :])) is None:
            return None
        counts = range(num_checked + 1, len(token_ids) + 1)
        return next((n for n in counts if self._first_end(self.tokenizer.decode(token_ids[:n]))), None)

    def completion(self, token_ids: list[int], logprobs: list[float]) -> Completion:
        """From the tokens up to its end. Its text keeps a stop string, and nothing after that."""
        is_stopped = token_ids[-1] in self.ids
        text = self.tokenizer.decode(token_ids[:-1] if is_stopped else token_ids)
        end = self._first_end(text)
        return Completion(text[:end], token_ids, "stop" if is_stopped or end else "length", logprobs)

    def _first_end(self, text: str) -> int | None:
        return min((text.index(stop) + len(stop) for stop in self.strings if stop in text), default=None)


def sample_seed(prompt: Prompt, sample: int, seed: Sequence[int]) -> list[int]:
    """All that a sample's random draws depend on."""
    return [prompt.row, sample, *seed, *([2, prompt.repeat] if prompt.repeat else [])]


def batch_key(batch: PromptBatch, seed: Sequence[int]) -> Hashable:
    return tuple(seed), tuple((prompt.place, tuple(prompt.token_ids)) for prompt in batch.prompts)


class BaseSampler(ABC):
    def __init__(
        self,
        arch: ModelShape,
        tokenizer: ChatTokenizer,
        cfg: SamplingConfig,
        dtype: torch.dtype,
        episodes: EpisodeSetup | None,
    ) -> None:
        self.arch = arch
        self.tokenizer = tokenizer
        self.cfg = cfg
        self.dtype = dtype
        self.episodes = episodes  # None if a completion is one turn
        self.stops = StopConditions(cfg, tokenizer, arch.vocab_size)
        # By `batch_key`, the rollouts that were begun in an earlier step, each of which `stream` gives once.
        self.begun: dict[Hashable, list[Future[Rollout]]] = {}

    @abstractmethod
    def load_weights(self, policy: LanguageModel | Mapping[str, torch.Tensor]) -> None:
        """Takes the policy's weights, which must then stay as they are until `wait_for_weights`.

        Every process must call both, as either may gather the shards.
        """

    def wait_for_weights(self, guard: Guard = nullcontext) -> None:  # noqa: B027
        """Call it between new weights and sampling. `guard` encloses each wait that a stop may cut short."""

    @abstractmethod
    def begin(self, batch: PromptBatch, seed: Sequence[int]) -> list[Future[Rollout]]:
        """A rollout per prompt, by the weights as they are now. It may return before they are done."""

    @abstractmethod
    def _generate(self, batch: PromptBatch, seed: Sequence[int], samples: int) -> Iterator[list[Rollout]]: ...

    def close(self) -> None:  # noqa: B027
        """Ends whatever goes on in the background."""

    def sample(
        self, batch: PromptBatch, seed: Sequence[int], num_samples: int | None = None
    ) -> list[Rollout]:
        """A rollout per prompt, in the batch's order.

        A draw depends only on `seed`, the prompt's row, the sample's index and the position.
        """
        rollouts = {
            id(one.prompt): one for wave in self._finished_rollouts(batch, seed, num_samples) for one in wave
        }
        return [rollouts[id(prompt)] for prompt in batch.prompts]

    def stream(
        self, batch: PromptBatch, seed: Sequence[int], num_samples: int | None = None
    ) -> Iterator[list[Rollout]]:
        """The same rollouts, in finished_rollouts as they finish."""
        is_usual = num_samples in (None, self.cfg.num_samples)
        if self.begun and is_usual and (futures := self.begun.pop(batch_key(batch, seed), None)):
            yield [future.result() for future in futures]
        else:
            yield from self._finished_rollouts(batch, seed, num_samples)

    def _finished_rollouts(
        self, batch: PromptBatch, seed: Sequence[int], num_samples: int | None
    ) -> Iterator[list[Rollout]]:
        return self._generate(batch, seed, num_samples or self.cfg.num_samples) if batch.prompts else iter(())

    @contextmanager
    def using(self, cfg: SamplingConfig) -> Iterator[None]:
        """Samples by other settings within this block."""
        own = self.cfg
        self._configure(cfg)
        try:
            yield
        finally:
            self._configure(own)

    def _configure(self, cfg: SamplingConfig) -> None:
        if (cfg.stop_tokens, cfg.stop_strings) != (self.cfg.stop_tokens, self.cfg.stop_strings):
            self.stops = StopConditions(cfg, self.tokenizer, self.arch.vocab_size)
        self.cfg = cfg


def finished(rollout: Rollout) -> Future[Rollout]:
    future: Future[Rollout] = Future()
    future.set_result(rollout)
    return future
