"""Samples completions from the policy: `local` in this process, and `vllm` on servers."""

from torchtune_judges.config import OnlineConfig
from torchtune_judges.environments.episode import EpisodeSetup
from torchtune_judges.models import ModelSource
from torchtune_judges.processes import World
from torchtune_judges.sampling.base import BaseSampler
from torchtune_judges.sampling.local.sampler import LocalSampler
from torchtune_judges.sampling.vllm import VLLMSampler


def build_sampler(
    source: ModelSource,
    cfg: OnlineConfig,
    world: World,
    longest_prompt: int,
    max_rows: int,
    cache_tokens: int | None,
    keep_cache: bool,
    episodes: EpisodeSetup | None,
) -> BaseSampler:
    """Every process must call this."""
    if cfg.sampling.server is not None:
        return VLLMSampler(source, cfg, world, longest_prompt, cfg.lora.rank if cfg.lora else None, episodes)
    return LocalSampler(
        source.arch,
        source.tokenizer,
        cfg.sampling,
        world.device,
        world.dtype,
        max_rows=max_rows,
        cache_tokens=cache_tokens,
        keep_cache=keep_cache,
        compile=cfg.compile,
        episodes=episodes,
    )
