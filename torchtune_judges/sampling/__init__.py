"""Samples completions from the policy: `local` in this process, and `vllm` on servers.

To add a sampler, subclass `BaseSampler`, give it a key in `SamplingConfig`, and choose it in `build_sampler`.
"""

from torchtune_judges.config.blocks import LoraConfig
from torchtune_judges.config.parts import ByPart
from torchtune_judges.config.schema import RunConfig
from torchtune_judges.environments.episode import EpisodeSetup
from torchtune_judges.errors import InputError
from torchtune_judges.models.source import ModelSource
from torchtune_judges.processes.world import World
from torchtune_judges.sampling.base import BaseSampler
from torchtune_judges.sampling.local.sampler import CacheLimits, LocalSampler
from torchtune_judges.sampling.vllm.sampler import VLLMSampler

__all__ = ["BaseSampler", "build_sampler"]


def build_sampler(
    source: ModelSource,
    cfg: RunConfig,
    world: World,
    longest_prompt: int,
    episodes: ByPart[EpisodeSetup],
    lora: LoraConfig | None,
    limits: CacheLimits,
) -> BaseSampler:
    """Builds the sampler that the config asks for, as yet without weights. Every rank must call this.

    `lora` describes the adapter that will be sampled, if any.
    """
    if cfg.sampling.server is not None:
        if lora is not None and lora.quantize_base:
            raise InputError(
                "sampling.server: the adapter was trained on a base in NF4, which a server lacks."
            )
        if lora is None and getattr(source.config, "quantization_config", None):
            raise InputError(
                "sampling.server: a server that runs this model in MXFP4 cannot take finetuned weights. Use "
                "`lora`, or start both from a copy that transformers has dequantized."
            )
        return VLLMSampler(source, cfg, world, longest_prompt, lora.rank if lora else None, episodes)
    return LocalSampler(
        source.arch,
        source.tokenizer,
        cfg.sampling,
        world.device,
        world.dtype,
        max_rows=limits.max_rows,
        cache_tokens=limits.cache_tokens,
        keep_cache=limits.keep_cache,
        compile=cfg.compile,
        episodes=episodes,
    )
