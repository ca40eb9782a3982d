"""Holds a server's log-probs to the policy's, at the start and after each sync."""

import time
from collections.abc import Mapping
from functools import partial

import torch
from torch.distributed.fsdp import FSDPModule

from torchtune_judges.config import SamplingConfig
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.models import LanguageModel
from torchtune_judges.processes import World
from torchtune_judges.records import Prompt
from torchtune_judges.sampling.vllm import VLLMSampler
from torchtune_judges.training.examples import CompletionBatch
from torchtune_judges.training.weight_sync import is_due

# Of a token's log-prob, on average. bf16 gives a few hundredths, and other weights whole nats.
LARGEST_GAP = 0.25
TEMPERATURE, NEW_TOKENS = 1.3, 8  # at 1, log-probs of the wrong mode would be right
QUICK_SECONDS, TIME_SHARE = 3.0, 0.05  # a slower check is spaced out, to take this share of the time


class ServerCheck:
    """Repeats `check_servers` where `sampler_gap` cannot tell. Every process must call each method."""

    def __init__(self, sampler: VLLMSampler, policy: LanguageModel, prompt: Prompt, world: World) -> None:
        self.world = world
        self.run = partial(check_servers, sampler, policy, prompt, world)
        self._next_time = 0.0

    def run_if_due(self, step: int, cfg: SamplingConfig) -> None:
        """Call it once the servers have been sent the weights that `step` begins with."""
        has_new_weights = step > 1 and is_due(step - 1, cfg.sync_every_n_steps)
        if not has_new_weights or not (_is_filtered(cfg) or cfg.steps_ahead):
            return
        if self.world.from_main((start := time.monotonic()) >= self._next_time):
            try:
                self.run()
            except InputError as error:
                raise RunError(str(error)) from None
            # Ahead of training, the wait for the servers to load would otherwise have been hidden.
            seconds = time.monotonic() - start
            self._next_time = (
                start + seconds / TIME_SHARE if cfg.steps_ahead and seconds > QUICK_SECONDS else 0
            )


@torch.no_grad()
def check_servers(sampler: VLLMSampler, policy: LanguageModel, prompt: Prompt, world: World) -> None:
    """Has each server sample a few tokens, and scores them. Every process must call this."""
    length, refusal = min(NEW_TOKENS, sampler.cfg.max_new_tokens), None
    try:
        answers = list(sampler.sample_on_each(prompt, TEMPERATURE, length))
    except InputError as error:
        answers, refusal = [], str(error)
    refusal, rollouts = world.from_main((refusal, [rollout for _, rollout in answers]))
    for index, rollout in enumerate(rollouts):
        batch = CompletionBatch.of([(prompt.token_ids, one) for one in rollout.completions], world.device)
        gap = batch.sampler_gap(policy(batch.scoring, TEMPERATURE)).mean().item()
        if isinstance(policy, FSDPModule):
            policy.reshard()  # it would wait for a backward pass
        if world.is_main and not gap <= LARGEST_GAP:
            cause = f"its log-probs are {gap:.2f} a token from ours, so it computes another model"
            refusal = str(sampler.requirements.refusal(answers[index][0], cause))
    if refusal := world.from_main(refusal):
        raise InputError(refusal)


def check_gap(metrics: Mapping[str, float], cfg: SamplingConfig, lag: int) -> None:
    """Older weights give a gap of their own. So does a filter, after which vLLM normalizes anew."""
    if not lag and not _is_filtered(cfg) and (gap := metrics.get("sampler_gap", 0)) > LARGEST_GAP:
        raise RunError(
            f"sampler_gap is {gap:.2f}, so a server computes another model than the policy. "
            "Start the servers again, and the run will check each of them."
        )


def _is_filtered(cfg: SamplingConfig) -> bool:
    return cfg.top_k is not None or cfg.top_p < 1 or cfg.min_p > 0
