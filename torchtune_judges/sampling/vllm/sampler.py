"""A sampler that holds no model, and sends each prompt, or each turn of an episode, to a server."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from torchtune_judges.config import SamplingConfig
from torchtune_judges.config.parts import ByPart
from torchtune_judges.config.schema import RunConfig, is_due
from torchtune_judges.data import PromptBatch
from torchtune_judges.environments.episode import EpisodeSetup, abandon
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.models import LanguageModel, ModelSource
from torchtune_judges.models.packing import CompletionBatch
from torchtune_judges.processes import World
from torchtune_judges.records import Prompt, Rollout
from torchtune_judges.sampling.base import BaseSampler, Interruptible, StopConditions
from torchtune_judges.sampling.vllm.episodes import OpenEpisodes, run_episodes
from torchtune_judges.sampling.vllm.pool import (
    PAUSE_SECONDS,
    ServerPool,
    check_settings,
    request_completions,
    request_for,
)
from torchtune_judges.sampling.vllm.server import Server, ServerRequirements, ServerUnavailable
from torchtune_judges.sampling.vllm.updater import ServerUpdater
from torchtune_judges.sampling.vllm.weights import WeightFiles, WeightWriter

FIRST_CONTACT_SECONDS = 20.0  # an address at which nothing has answered yet is more likely wrong than down
MAX_REQUESTS = 256  # in flight from one rank
LARGEST_GAP = 0.25  # in nats per token. bf16 rounding gives a few hundredths, and wrong weights whole nats.
PROBE_TEMPERATURE = 1.3  # at 1, a server with the wrong --logprobs-mode would pass
PROBE_TOKENS = 8
QUICK_SECONDS, TIME_SHARE = 3.0, 0.05  # checks that take longer are spaced out to this share of the time


class VLLMSampler(BaseSampler):
    """Samples on vLLM servers. Every rank must build one, which checks the servers without changing them."""

    def __init__(
        self,
        source: ModelSource,
        cfg: RunConfig,
        world: World,
        longest_prompt: int,
        lora_rank: int | None,
        episodes: ByPart[EpisodeSetup],
    ) -> None:
        super().__init__(source.arch, source.tokenizer, cfg.sampling, world.dtype, episodes)
        assert cfg.sampling.server is not None
        samplings = {"sampling": cfg.sampling, **cfg.eval_samplings}
        for key, own in samplings.items():
            check_settings(own, StopConditions(own, source.tokenizer, source.arch.vocab_size), key)
        for part in cfg.sampling.by_part.own:
            check_settings(
                cfg.sampling, self.all_stops.of(part) or self.stops, f"dataset.parts.{part}.sampling"
            )
        self.settings, self.world, self.lora = cfg.sampling.server, world, cfg.lora
        length = min(
            longest_prompt + max(own.most_new_tokens for own in samplings.values()), self.arch.max_length
        )
        self.requirements = ServerRequirements(source, length, lora_rank, cfg.most_added_tokens)
        servers = [Server(url, self.settings) for url in self.settings.urls]
        self.updaters = [ServerUpdater(server, self.requirements) for server in servers if world.is_main]
        self.pool = ServerPool(servers, self.settings, world.rank, self._server_errors)
        if refusal := world.from_main(self._connect() if world.is_main else None):
            raise InputError(refusal)
        if episodes:
            contexts = world.from_main([one.info.context for one in self.updaters if one.info])
            self.episodes = episodes.map(lambda one: one.with_context(min(one.context, *contexts)))
        run = Path(cfg.output_dir).expanduser()
        self.writer = WeightWriter(
            Path(self.settings.weights_dir or run / "server").expanduser(), run, source, world
        )
        self.version: WeightFiles | None = None
        self._unpublished: Mapping[str, Tensor] | None = None
        self._next_check_time = 0.0
        self._in_flight: list[Future[Rollout]] = []
        most = cfg.sampling.max_batch_size
        self._open_episodes = {
            one: OpenEpisodes(one.spec.cfg.max_open or 2 * (most or MAX_REQUESTS)) for one in self.episodes
        }
        self._threads = ThreadPoolExecutor(
            max(1, most // cfg.sampling.num_samples) if most else MAX_REQUESTS, "sample"
        )

    def _connect(self) -> str | None:
        """Connects to the servers. Returns why the run cannot start, or None once at least one answers."""
        deadline = time.monotonic() + min(FIRST_CONTACT_SECONDS, self.settings.max_outage_seconds)
        while True:
            causes = []
            for updater in self.updaters:
                try:
                    updater.connect()
                except ServerUnavailable as failure:
                    causes.append(str(failure))
                except InputError as error:
                    return str(error)
            if len(causes) < len(self.updaters):
                return None
            if time.monotonic() > deadline:
                command = self.requirements.command(self.updaters[0].server)
                return f"sampling.server: {' '.join(causes)}. {command}"
            time.sleep(1)

    def load_weights(self, policy: LanguageModel | Mapping[str, Tensor]) -> None:
        """Defers the sync to `wait_for_weights`, where a failure leaves a complete step to save."""
        self._unpublished = policy.state_dict() if isinstance(policy, LanguageModel) else policy

    def wait_for_weights(self, interruptible: Interruptible = nullcontext) -> None:
        if self._unpublished is None:
            return
        state, self._unpublished = self._unpublished, None
        if self.version is None:
            self.writer.take_over_run()
        if self.lora is not None:
            version = self.writer.adapters(state, self.lora)
        else:
            may_patch = all(updater.takes_patches for updater in self.updaters)
            last_patch = max((updater.last_patch for updater in self.updaters), default=0)
            version = self.writer.weights(state, *self.world.from_main((may_patch, last_patch)))
        self.switch_to(version, interruptible)

    def switch_to(self, version: WeightFiles, interruptible: Interruptible = nullcontext) -> None:
        """Switches the servers to files that are already written, once every rank has finished sampling."""
        with interruptible():
            wait(self._in_flight)
        self.world.barrier()
        # Keep the previous version's files for one more sync, since a slow server may still be reading them.
        if self.world.is_main and self.version is not None:
            self.writer.remove_all_but(version, self.version)
        self.version, self._in_flight = version, []
        for updater in self.updaters:
            updater.set_target(version)

    def load_stored(
        self, load_model: Callable[[], LanguageModel], probe: Callable[[], Prompt], is_served: bool
    ) -> None:
        self.switch_to(self.writer.as_started() if is_served else self.writer.stored())
        if self.requirements.lora_rank is not None:  # the servers supply the base model, which may be wrong
            self._check_servers(load_model(), probe())

    def verify(self, policy: LanguageModel, probe: Callable[[], Prompt], step: int = 0) -> None:
        """Checks the servers at the start, and after each weight sync that `check_gap` cannot check."""
        if step == 0:
            self._check_servers(policy, probe())
            return
        every, ahead = self.cfg.sync_every_n_steps, self.cfg.steps_ahead
        has_new_weights = step > 1 and is_due(step - 1, every)
        if not has_new_weights or not (_is_filtered(self.cfg) or ahead):
            return
        if self.world.from_main((start := time.monotonic()) >= self._next_check_time):
            try:
                self._check_servers(policy, probe())
            except InputError as error:
                raise RunError(str(error)) from None
            # When sampling ahead, the check waits for a weight load that would otherwise be hidden.
            seconds = time.monotonic() - start
            self._next_check_time = start + seconds / TIME_SHARE if ahead and seconds > QUICK_SECONDS else 0

    @torch.no_grad()
    def _check_servers(self, policy: LanguageModel, prompt: Prompt) -> None:
        """Has each server sample a few tokens, and compares their log-probs with the policy's."""
        world, length, refusal = self.world, min(PROBE_TOKENS, self.cfg.max_new_tokens), None
        try:
            answers = list(self._sample_on_each(prompt, PROBE_TEMPERATURE, length))
        except InputError as error:
            answers, refusal = [], str(error)
        refusal, rollouts = world.from_main((refusal, [rollout for _, rollout in answers]))
        for index, rollout in enumerate(rollouts):
            batch = CompletionBatch.of([(prompt.token_ids, one) for one in rollout.completions], world.device)
            gap = batch.sampler_gap(policy(batch.scoring, PROBE_TEMPERATURE)).mean().item()
            if isinstance(policy, FSDPModule):
                policy.reshard()  # FSDP would otherwise stay unsharded until a backward pass
            if world.is_main and not gap <= LARGEST_GAP:
                cause = f"its log-probs are {gap:.2f} a token from ours, so it computes another model"
                refusal = str(self.requirements.refusal(answers[index][0], cause))
        if refusal := world.from_main(refusal):
            raise InputError(refusal)

    def check_gap(self, gap: float, lag: int) -> None:
        """Raises on a large gap, unless stale weights or a filter (vLLM renormalizes) could cause it."""
        if not lag and not _is_filtered(self.cfg) and gap > LARGEST_GAP:
            raise RunError(
                f"sampler_gap is {gap:.2f}, so a server computes another model than the policy. "
                "Start the servers again, and the run will check each of them."
            )

    def take_metrics(self) -> dict[str, float]:
        return {"sync_bytes": self.writer.take_bytes_written()}

    def _generate(self, batch: PromptBatch, seed: Sequence[int], samples: int) -> Iterator[list[Rollout]]:
        """Yields in the batch's order, so that the groups do not depend on timing."""
        for future in self._submit(batch, seed, samples):
            yield [future.result()]

    def _submit(self, batch: PromptBatch, seed: Sequence[int], samples: int) -> list[Future[Rollout]]:
        if self.version is None or self._unpublished is not None:
            raise InputError("sampling.server: this recipe must call run.begin_step before it samples.")
        cfg = self.cfg.model_copy(update={"num_samples": samples})
        futures = [
            self._threads.submit(self._job(prompt, seed, cfg, self.version)) for prompt in batch.prompts
        ]
        self._in_flight = [*(future for future in self._in_flight if not future.done()), *futures]
        return futures

    def _job(
        self, prompt: Prompt, seed: Sequence[int], cfg: SamplingConfig, version: WeightFiles
    ) -> Callable[[], Rollout]:
        cfg, stops = cfg.of_part(prompt.part), self.stops_for(prompt)
        if (setup := self.episodes.of(prompt.part)) is not None:
            opened = self._open_episodes[setup]
            return partial(run_episodes, setup, self.pool, opened, prompt, seed, cfg, version, stops)
        return partial(self.pool.sample, prompt, request_for(prompt, seed, cfg, stops), version, stops)

    def _sample_on_each(
        self, prompt: Prompt, temperature: float, length: int
    ) -> Iterator[tuple[Server, Rollout]]:
        """Samples on each reachable server once it has the weights. It yields nothing except on rank 0."""
        assert self.version is not None
        cfg = self.cfg.model_copy(
            update={
                "num_samples": 2,
                "max_new_tokens": length,
                "temperature": temperature,
                "top_k": None,
                "top_p": 1.0,
                "min_p": 0.0,
            }
        )
        request = request_for(prompt, (0,), cfg, self.stops)
        request |= {"stop_token_ids": [], "stop": []}
        for updater in self.updaters:
            while updater.is_updating_to(self.version):
                time.sleep(PAUSE_SECONDS)
            try:
                if updater.error is not None:
                    raise updater.error
                yield (
                    updater.server,
                    Rollout(prompt, request_completions(updater.server, request, self.version, self.stops)),
                )
            except ServerUnavailable as failure:
                if failure.status is not None:
                    cause = f"{failure}. It must serve this model, and see {self.writer.folder} by that path"
                    raise self.requirements.refusal(updater.server, cause) from None

    def close(self) -> None:
        self.pool.closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
        abandon([episode for one in self._open_episodes.values() for episode in list(one.episodes)])
        for updater in self.updaters:
            updater.close()
        if self.world.is_main:
            self.writer.clear()

    def _server_errors(self) -> list[str]:
        return [str(updater.error) for updater in self.updaters if updater.error]


def _is_filtered(cfg: SamplingConfig) -> bool:
    return cfg.top_k is not None or cfg.top_p < 1 or cfg.min_p > 0
