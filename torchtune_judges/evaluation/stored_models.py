"""Opens, samples and compares stored models outside of training, for `evaluate` and `preview`."""

import gc
import logging
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from torchtune_judges.checkpoint.format import Checkpoint
from torchtune_judges.config import OnlineConfig
from torchtune_judges.config.parts import ByPart
from torchtune_judges.config.schema import OutputKeys
from torchtune_judges.data.reading_rules import rules_for_run
from torchtune_judges.environments.episode import EpisodeSetup, episode_setups
from torchtune_judges.environments.spec import EnvironmentSpec
from torchtune_judges.errors import InputError
from torchtune_judges.evaluation.evaluator import (
    HeldOutSamples,
    compare_sets,
    record_comparisons,
    sample_sets,
)
from torchtune_judges.evaluation.held_out import choose_prompts, evaluation_seed
from torchtune_judges.evaluation.metrics import Metrics
from torchtune_judges.evaluation.prompt_sets import PromptSet, prompt_sets
from torchtune_judges.judges.adapter import Judge
from torchtune_judges.models import LanguageModel, ModelSource, open_pretrained
from torchtune_judges.models.peft import ADAPTER_WEIGHTS
from torchtune_judges.models.source import DTYPES, dtype_name, noted_dtype
from torchtune_judges.models.torchtune_blocks import open_model
from torchtune_judges.processes import World
from torchtune_judges.records import Prompt, TrainerState
from torchtune_judges.sampling import build_sampler
from torchtune_judges.sampling.base import BaseSampler
from torchtune_judges.sampling.local.sampler import CacheLimits
from torchtune_judges.storage.atomic import replace_text, written_files
from torchtune_judges.storage.config_history import config_text
from torchtune_judges.storage.fingerprint_keys import Key
from torchtune_judges.storage.ownership import stored_fingerprint
from torchtune_judges.storage.run_folder import RunFolder, new_folder
from torchtune_judges.training.kernel_choice import choose_kernels
from torchtune_judges.training.loading import load_for_sampling
from torchtune_judges.training.memory import cache_tokens_without_training

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredModel:
    name: str
    source: ModelSource
    run: Path  # the folder of the run that wrote it, if any did
    is_start: bool = False  # whether it is the model that the config starts from


@contextmanager
def open_stored(name: str | None, key: str, cfg: OnlineConfig, world: World) -> Iterator[StoredModel]:
    """Opens a model, an adapter or a checkpoint. With no name, it opens the config's starting model."""
    if name is None:
        source = open_model(cfg, world, rules_for_run(cfg).unties_output_layer)
        yield StoredModel(cfg.pretrained or "start", source, _run_of(source), is_start=True)
    elif not any((Path(name).expanduser() / file).exists() for file in ("checkpoint.json", ".metadata")):
        source = _open_as_sampled(name, key, cfg.trust_remote_code, world)
        yield StoredModel(name, source, _run_of(source))
    else:
        path, parent = Path(name).expanduser().resolve(), RunFolder(cfg.output_dir).path
        parent.mkdir(parents=True, exist_ok=True)
        scratch = world.from_main(tempfile.mkdtemp(prefix=".export-", dir=parent) if world.is_main else "")
        try:
            model, dtype = (
                Path(scratch, "model"),
                "fp32" if world.device.type == "cpu" else dtype_name(world.dtype),
            )
            Checkpoint.open(path).export(model, dtype, cfg.trust_remote_code, world)
            world.barrier()
            source = open_pretrained(str(model), key, world=world, trust_remote_code=cfg.trust_remote_code)
            yield StoredModel(name, source, path.parent.parent)
        finally:
            if world.is_main:
                shutil.rmtree(scratch)


@contextmanager
def stored_sampler(
    source: ModelSource,
    load_model: Callable[[], LanguageModel],
    cfg: OnlineConfig,
    world: World,
    longest_prompt: int,
    probe: Callable[[], Prompt],
    episodes: ByPart[EpisodeSetup],
    is_served: bool,
) -> Iterator[BaseSampler]:
    """Yields a sampler of this model. `is_served` says that any servers were started with its weights."""
    lora = source.adapter.lora if source.adapter else cfg.lora if is_served else None
    limits = CacheLimits(cache_tokens=cache_tokens_without_training(source.arch, cfg, world))
    with closing(build_sampler(source, cfg, world, longest_prompt, episodes, lora, limits)) as sampler:
        sampler.load_stored(load_model, probe, is_served)
        yield sampler
        world.barrier()  # rank 0 keeps any servers up to date until all ranks are done


def sample_stored(
    model: StoredModel,
    sets: Sequence[PromptSet],
    episodes: ByPart[EpisodeSetup],
    seed: int,
    cfg: OnlineConfig,
    world: World,
) -> list[HeldOutSamples]:
    """Loads the model, and samples this rank's share of each set. Every rank must call this."""
    gc.collect()  # frees the previous model, which refers to itself if it has adapters
    source, world = model.source, replace(world, dtype=_sampling_dtype(model, cfg, world))

    def load_model() -> LanguageModel:
        return load_for_sampling(source, cfg, world, choose_kernels(source.arch, cfg, world), model.is_start)

    prompts = [prompt for one in sets for prompt in one.prompts]
    longest, is_served = max(len(one.token_ids) for one in prompts), model.is_start and bool(cfg.lora)
    with stored_sampler(
        source, load_model, cfg, world, longest, lambda: prompts[0], episodes, is_served
    ) as sampler:
        return sample_sets(sampler, sets, seed, world)


def _sampling_dtype(model: StoredModel, cfg: OnlineConfig, world: World) -> torch.dtype:
    """Picks the sampling dtype. A CPU defaults to bf16 only if the model's run used it: others may round."""
    if cfg.dtype is not None or world.device.type != "cpu":
        return world.dtype
    if model.is_start or model.name == cfg.pretrained:
        return DTYPES[stored_fingerprint(RunFolder(cfg.output_dir).path).get(Key.DTYPE, "fp32")]
    return noted_dtype((model.source.adapter or model.source).folder) or torch.float32


def compare_stored(
    model: StoredModel,
    baseline: StoredModel,
    judge: Judge,
    suite_judges: Mapping[str, Judge],
    environments: ByPart[EnvironmentSpec],
    cfg: OnlineConfig,
    world: World,
) -> tuple[RunFolder, Metrics]:
    """Compares two models on prompts that neither was trained on, one model in memory at a time.

    It returns the new folder that holds the samples, and the metrics. Every rank must call this.
    """
    runs = [model.run, RunFolder(cfg.output_dir).path, baseline.run]
    seed = evaluation_seed(cfg, runs)
    episodes, baseline_episodes = (
        episode_setups(environments, source) for source in (model.source, baseline.source)
    )
    chosen = choose_prompts(
        model.source, baseline.source, cfg, {"": judge, **suite_judges}, runs, environments
    )
    sets, baseline_sets = (prompt_sets(cfg, prompts, {"": judge}, suite_judges) for prompts in chosen)
    folder = RunFolder(
        world.from_main(_new_evaluation_folder(model, baseline, cfg) if world.is_main else Path())
    )
    old = sample_stored(baseline, baseline_sets, baseline_episodes, seed, cfg, world)
    new = sample_stored(model, sets, episodes, seed, cfg, world)
    own = compare_sets(baseline_sets, new, old, TrainerState(1), world)
    return folder, record_comparisons(own, 1, folder, world)


def _new_evaluation_folder(model: StoredModel, baseline: StoredModel, cfg: OutputKeys) -> Path:
    names = ("_".join(Path(one.name).parts[-2:]) for one in (model, baseline))
    label = re.sub(r"[^\w.-]", "_", "_vs_".join(names))
    parent = RunFolder(cfg.output_dir).path / "evaluations"
    path = new_folder(parent, lambda number: label if number == 1 else f"{label}_{number}")
    replace_text(RunFolder(path).config, config_text(cfg))
    return path


def _open_as_sampled(name: str, key: str, trust_remote_code: bool, world: World) -> ModelSource:
    """Opens a model or, for a LoRA run's merge, its adapter. In bf16 the merge is a different model."""
    folder = Path(name).expanduser()
    is_final = folder.name == "final" and not RunFolder(folder.parent).unfinished.exists()
    adapter = folder.with_name("adapter") if is_final else folder / "adapter"
    if "config.json" in written_files(folder) and (adapter / ADAPTER_WEIGHTS).exists():
        try:
            return open_pretrained(str(adapter), key, world=world, trust_remote_code=trust_remote_code)
        except InputError as error:
            log.warning(f"Warning: the merged model is sampled in place of its adapter. {error}")
    return open_pretrained(name, key, world=world, trust_remote_code=trust_remote_code)


def _run_of(source: ModelSource) -> Path:
    """Returns the folder of the run that wrote this model, if any did."""
    parent = (source.adapter or source).folder.absolute().parent
    return parent.parent if parent.name == "best" else parent
