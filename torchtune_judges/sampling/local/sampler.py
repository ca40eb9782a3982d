"""The built-in sampler, with continuous batching: finished completions leave, and waiting prompts move in."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from torchtune_judges.config import SamplingConfig
from torchtune_judges.config.parts import ByPart
from torchtune_judges.data import PromptBatch
from torchtune_judges.environments.episode import EpisodeSetup
from torchtune_judges.models import ChatTokenizer, LanguageModel, ModelShape
from torchtune_judges.models.cache import CacheLayout
from torchtune_judges.records import Completion, Prompt, Rollout
from torchtune_judges.sampling.base import BaseSampler, StopConditions, sample_seed
from torchtune_judges.sampling.local.engine import BatchState, Engine
from torchtune_judges.sampling.local.episodes import EpisodeSchedule
from torchtune_judges.sampling.local.scheduler import Scheduler, SchedulerConfig, SequenceState


@dataclass(frozen=True)
class CacheLimits:
    """The limits that the memory plan sets for the built-in sampler."""

    max_rows: int = 64  # the most sequences that decode at once
    cache_tokens: int | None = None  # the KV cache's total size. None gives every slot room for the longest.
    keep_cache: bool = True  # keep the KV cache, and so the CUDA graphs, during training


class LocalSampler(BaseSampler):
    """A sampler that holds an unsharded copy of the weights, so sampling makes no collective call."""

    def __init__(
        self,
        arch: ModelShape,
        tokenizer: ChatTokenizer,
        cfg: SamplingConfig,
        device: torch.device,
        dtype: torch.dtype,
        *,
        max_rows: int = CacheLimits.max_rows,
        cache_tokens: int | None = None,
        keep_cache: bool = True,
        compile: bool = False,
        scheduling: SchedulerConfig | None = None,
        episodes: ByPart[EpisodeSetup] | None = None,
    ) -> None:
        super().__init__(arch, tokenizer, cfg, dtype, episodes or ByPart())
        self.scheduling = scheduling or SchedulerConfig.for_device(device)
        self.max_rows = cfg.max_batch_size or max_rows
        self.cache_tokens = cfg.cache_tokens or cache_tokens  # None gives every slot the full length
        self.keep_cache = keep_cache
        self.engine = Engine(arch, cfg, device, dtype, compile)
        self.uses_graphs = device.type == "cuda" and cfg.cuda_graphs and arch.has_static_decode
        self._scheduler: Scheduler | None = None

    def load_weights(self, policy: LanguageModel | Mapping[str, torch.Tensor]) -> None:
        """Copies the policy's current weights. Every rank must call this, as it gathers the shards."""
        self.engine.load(policy)

    def _configure(self, cfg: SamplingConfig) -> None:
        if cfg != self.cfg.model_copy(update={"num_samples": cfg.num_samples}):
            self.release_cache()  # the batch state and the graphs were built for the old settings
        super()._configure(cfg)
        self.engine.cfg = cfg

    def _generate(self, batch: PromptBatch, seed: Sequence[int], samples: int) -> Iterator[list[Rollout]]:
        scheduler = self._reserve(batch, samples)
        stops = list(map(self.stops_for, batch.prompts))
        if any(self.episodes.of(prompt.part) for prompt in batch.prompts):
            schedule = EpisodeSchedule(scheduler, self.episodes, batch.prompts, stops, samples, seed)
            yield from schedule.finished_rollouts()
        else:
            yield from _single_turns(scheduler, batch, stops, samples, seed)
        self.uses_graphs = scheduler.uses_graphs
        del scheduler  # or the cache would outlive its release
        if not self.keep_cache:
            self.release_cache()

    def release_cache(self) -> None:
        """Frees the KV cache, and the graphs that point into it."""
        if self._scheduler is not None:
            self._scheduler = None
            # Otherwise torch would allocate training's tensors in the cache's segments. It can release only
            # an entirely free segment, so the optimizer's state would leave no room for the next cache.
            torch.cuda.empty_cache()

    def _reserve(self, batch: PromptBatch, samples: int) -> Scheduler:
        """Returns a scheduler with room for this batch. It only grows, since new tensors need new graphs."""
        size = min(self.scheduling.rows(len(batch.prompts) * samples), max(samples, self.max_rows))
        length = self.scheduling.span(max(map(self._longest_sequence, batch.prompts, batch.lengths.tolist())))
        if self._scheduler is not None:
            had_size, had_length = self._scheduler.slots.size, self._scheduler.slots.length
            if size <= had_size and length <= had_length:
                self._scheduler.clear()
                return self._scheduler
            size, length = max(size, had_size), max(length, had_length)
            self.release_cache()
        like = torch.empty(0, device=self.engine.device, dtype=self.engine.dtype)
        layout = CacheLayout(size, length, self.scheduling.block_tokens, self.cache_tokens)
        # The device knows what ends every part's completions. The scheduler checks each part's own limits.
        stop_ids = frozenset.intersection(*(frozenset(one.ids) for one in self.all_stops))
        slots = BatchState(self.arch, layout, self.cfg.most_new_tokens, stop_ids, like)
        self._scheduler = Scheduler(self.engine, slots, self.scheduling, self.uses_graphs)
        return self._scheduler

    def _longest_sequence(self, prompt: Prompt, prompt_length: int) -> int:
        length = prompt_length + self.stops_for(prompt).max_new_tokens
        setup = self.episodes.of(prompt.part)
        return min(length + setup.spec.cfg.max_added_tokens, setup.context) if setup else length


def _rows(
    batch: PromptBatch, index: int, stops: StopConditions, samples: int, seed: Sequence[int]
) -> list[SequenceState]:
    prompt, context = batch.prompts[index], batch.tokens[index, : batch.lengths[index]].tolist()
    return [
        SequenceState(index, sample, sample_seed(prompt, sample, seed), context, stops)
        for sample in range(samples)
    ]


def _single_turns(
    scheduler: Scheduler,
    batch: PromptBatch,
    stops: Sequence[StopConditions],
    samples: int,
    seed: Sequence[int],
) -> Iterator[list[Rollout]]:
    ended: list[dict[int, Completion]] = [{} for _ in batch.prompts]
    started = 0
    while scheduler.has_work or started < len(batch.prompts):
        if count := scheduler.num_schedulable(len(batch.prompts) - started, samples, batch.tokens.shape[1]):
            scheduler.start(
                [_rows(batch, i, stops[i], samples, seed) for i in range(started, started + count)]
            )
            started += count
        else:
            scheduler.advance()
        rollouts = []
        for row, completion in scheduler.retire():
            ended[row.prompt][row.sample] = completion
            if len(group := ended[row.prompt]) == samples:
                rollouts.append(Rollout(batch.prompts[row.prompt], tuple(group[i] for i in range(samples))))
        if rollouts:
            yield rollouts
