"""Samples a stored model, outside of training."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from torchtune_judges.config import OnlineConfig
from torchtune_judges.environments.episode import EpisodeSetup
from torchtune_judges.errors import InputError
from torchtune_judges.models import LanguageModel, ModelSource, open_pretrained
from torchtune_judges.models.peft import ADAPTER_WEIGHTS
from torchtune_judges.processes import World
from torchtune_judges.records import Prompt
from torchtune_judges.sampling.base import BaseSampler
from torchtune_judges.sampling.local.sampler import LocalSampler
from torchtune_judges.sampling.vllm import VLLMSampler
from torchtune_judges.storage.atomic import written_files
from torchtune_judges.storage.run_folder import RunFolder
from torchtune_judges.training.kernel_choice import choose_kernels
from torchtune_judges.training.loading import load_for_sampling
from torchtune_judges.training.memory import cache_tokens_without_training
from torchtune_judges.training.server_checks import check_servers

log = logging.getLogger(__name__)


def open_as_sampled(name: str, key: str, trust_remote_code: bool, world: World) -> ModelSource:
    """For a LoRA run's merge, the adapter that it was made from. In bf16 the merge is another model."""
    folder = Path(name).expanduser()
    is_final = folder.name == "final" and not RunFolder(folder.parent).unfinished.exists()
    adapter = folder.with_name("adapter") if is_final else folder / "adapter"
    if "config.json" in written_files(folder) and (adapter / ADAPTER_WEIGHTS).exists():
        try:
            return open_pretrained(str(adapter), key, world=world, trust_remote_code=trust_remote_code)
        except InputError as error:
            log.warning(f"Warning: the merged model is sampled in place of its adapter. {error}")
    return open_pretrained(name, key, world=world, trust_remote_code=trust_remote_code)


def run_of(source: ModelSource) -> Path:
    """The folder of the run that wrote this model, if any did."""
    parent = (source.adapter or source).folder.absolute().parent
    return parent.parent if parent.name == "best" else parent


@contextmanager
def on_servers(
    source: ModelSource,
    cfg: OnlineConfig,
    world: World,
    longest_prompt: int,
    probe: Prompt,
    as_started: bool,
    episodes: EpisodeSetup | None,
) -> Iterator[BaseSampler]:
    """`as_started` takes the model to be the one that the servers were started with.

    Under an adapter, the servers supply the base. It is then loaded here too, to check them on the `probe`.
    """
    lora = source.adapter.lora if source.adapter else cfg.lora if as_started else None
    if lora is not None and lora.quantize_base:
        raise InputError("sampling.server: the adapter was trained on a base in NF4, which a server lacks.")
    with closing(
        VLLMSampler(source, cfg, world, longest_prompt, lora.rank if lora else None, episodes)
    ) as sampler:
        sampler.switch_to(sampler.writer.as_started() if as_started else sampler.writer.stored())
        if lora is not None:
            check_servers(
                sampler,
                load_for_sampling(source, cfg, world, choose_kernels(source.arch, cfg, world)),
                probe,
                world,
            )
        yield sampler
        world.barrier()  # the main process keeps the servers up to date until all are done


def in_process(
    model: LanguageModel, source: ModelSource, cfg: OnlineConfig, world: World, episodes: EpisodeSetup | None
) -> BaseSampler:
    sampler = LocalSampler(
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
