"""Samples completions from the policy: `local` in this process, and `vllm` on servers."""

from torchtune_judges.config import OnlineConfig
from torchtune_judges.environments.episode import Episodes
from torchtune_judges.models import ModelSource
from torchtune_judges.processes import World
from torchtune_judges.sampling.base import BaseSampler
from torchtune_judges.sampling.local.sampler import Sampler
from torchtune_judges.sampling.vllm import ServerSampler


def build_sampler(
    source: ModelSource,
    cfg: OnlineConfig,
    world: World,
    longest_prompt: int,
    max_rows: int,
    cache_tokens: int | None,
    keep_cache: bool,
    episodes: Episodes | None,
) -> BaseSampler:
    """Every process must call this."""
    if cfg.sampling.server is not None:
        return ServerSampler(
            source, cfg, world, longest_prompt, cfg.lora.rank if cfg.lora else None, episodes
        )
    return Sampler(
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
