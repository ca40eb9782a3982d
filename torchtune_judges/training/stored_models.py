"""Samples a stored model, outside of training."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from torchtune_judges.config import OnlineConfig
from torchtune_judges.environments.episodes import Episodes
from torchtune_judges.models import LanguageModel, ModelSource
from torchtune_judges.processes import World
from torchtune_judges.sampling import Sampler
from torchtune_judges.sampling.front import BaseSampler
from torchtune_judges.sampling.servers import ServerSampler
from torchtune_judges.training.memory import cache_tokens_without_training


@contextmanager
def on_servers(
    source: ModelSource,
    cfg: OnlineConfig,
    world: World,
    longest_prompt: int,
    as_started: bool,
    episodes: Episodes | None,
) -> Iterator[BaseSampler]:
    """No process loads the model. `as_started` takes it to be the one that the servers were started with."""
    lora = source.adapter.lora if source.adapter else cfg.lora if as_started else None
    with closing(
        ServerSampler(source, cfg, world, longest_prompt, lora.rank if lora else None, episodes)
    ) as sampler:
        sampler.switch_to(sampler.publisher.as_started() if as_started else sampler.publisher.stored())
        yield sampler
        world.barrier()  # the main process keeps the servers up to date until all are done


def in_process(
    model: LanguageModel, source: ModelSource, cfg: OnlineConfig, world: World, episodes: Episodes | None
) -> BaseSampler:
    sampler = Sampler(
        source.arch,
        source.tokenizer,
        cfg.sampling,
        world.device,
        world.dtype,
        cache_tokens=cache_tokens_without_training(source.arch, cfg, world),
        compile=cfg.compile,
        episodes=episodes,
    )
    sampler.load_weights(model)
    return sampler
