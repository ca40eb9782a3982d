"""Compares two models on held-out prompts: win rate, length and rewards.

It takes a training config, or a fork's. By default it compares that run's `final/` with the model that it
started from, on the prompts that it held out. `eval.model` and `eval.baseline` name other models,
adapters or checkpoints, and `eval.judge` a judge.

    tune run torchtune_judges/recipes/evaluate --config my.yaml eval.baseline=another/model
"""

import dataclasses
import gc
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

import torch

from torchtune_judges.checkpoint.format import Checkpoint
from torchtune_judges.config import Config, EvalConfig
from torchtune_judges.config.components import Block
from torchtune_judges.data import build_dataset
from torchtune_judges.data.reading_rules import has_old_rules_for, keep_old_rules
from torchtune_judges.data.splits import validation_block, validation_split
from torchtune_judges.environments import EnvironmentSpec
from torchtune_judges.environments.episode import EpisodeSetup
from torchtune_judges.errors import ConfigErrors, InputError
from torchtune_judges.evaluation.evaluator import Evaluator, sample_evaluation
from torchtune_judges.evaluation.held_out import evaluation_seed, held_out_split, unseen_prompts
from torchtune_judges.evaluation.stored_models import in_process, on_servers, open_as_sampled, run_of
from torchtune_judges.judges import Judge, build_judge
from torchtune_judges.models import ModelSource, open_model, open_pretrained
from torchtune_judges.models.source import DTYPES, dtype_name, noted_dtype
from torchtune_judges.processes import World, launch
from torchtune_judges.records import Completion, Prompt
from torchtune_judges.reporting.report import write_evaluation_report
from torchtune_judges.reporting.summary import describe_change
from torchtune_judges.storage.atomic import replace_text, written_files
from torchtune_judges.storage.config_history import config_text
from torchtune_judges.storage.fingerprint_keys import Key
from torchtune_judges.storage.ownership import stored_fingerprint
from torchtune_judges.storage.run_folder import RunFolder, new_folder, write_lines
from torchtune_judges.training.kernel_choice import choose_kernels
from torchtune_judges.training.loading import load_for_sampling


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComparisonConfig(EvalConfig):
    model: str | None = None
    baseline: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateConfig(Config):
    takes_any_recipes_config: ClassVar[bool] = True
    unused_blocks: ClassVar[tuple[str, ...]] = ("loss", "optimizer", "lr_scheduler", "metric_logger")

    eval: ComparisonConfig = dataclasses.field(default_factory=ComparisonConfig)
    optimizer: Block = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        """Training's checks do not apply: here, greedy sampling is fine."""
        if self.eval.num_prompts == 0:
            raise InputError("eval.num_prompts: must be at least 1 to evaluate.")
        if errors := self.eval_sampling_errors():
            raise ConfigErrors(errors)


@dataclasses.dataclass(frozen=True)
class Candidate:
    name: str
    source: ModelSource
    run: Path  # the folder of the run that wrote it, if any did
    is_start: bool = False


@contextmanager
def opened(name: str | None, key: str, cfg: EvaluateConfig, world: World) -> Iterator[Candidate]:
    """A model, an adapter or a checkpoint. With no name, it is the one that the config starts from."""
    if name is None:
        source = open_model(cfg, world)
        yield Candidate(cfg.pretrained or "start", source, run_of(source), True)
    elif not any((Path(name).expanduser() / file).exists() for file in ("checkpoint.json", ".metadata")):
        source = open_as_sampled(name, key, cfg.trust_remote_code, world)
        yield Candidate(name, source, run_of(source))
    else:
        path, parent = Path(name).expanduser().resolve(), RunFolder(cfg.output_dir).path
        parent.mkdir(parents=True, exist_ok=True)
        scratch = world.from_main(tempfile.mkdtemp(prefix=".export-", dir=parent) if world.is_main else "")
        try:
            Checkpoint.open(path).export(
                Path(scratch, "model"),
                "fp32" if world.device.type == "cpu" else dtype_name(world.dtype),
                cfg.trust_remote_code,
                world,
            )
            world.barrier()
            source = open_pretrained(
                f"{scratch}/model", key, world=world, trust_remote_code=cfg.trust_remote_code
            )
            yield Candidate(name, source, path.parent.parent)
        finally:
            if world.is_main:
                shutil.rmtree(scratch)


def sampling_dtype(candidate: Candidate, cfg: EvaluateConfig, world: World) -> torch.dtype:
    """A CPU takes bf16 only for a model that a run sampled so. Any other may be finer than bf16 can hold."""
    if cfg.dtype is not None or world.device.type != "cpu":
        return world.dtype
    if candidate.is_start or candidate.name == cfg.pretrained:
        return DTYPES[stored_fingerprint(RunFolder(cfg.output_dir).path).get(Key.DTYPE, "fp32")]
    return noted_dtype((candidate.source.adapter or candidate.source).folder) or torch.float32


def sample(
    candidate: Candidate,
    prompts: list[Prompt],
    cfg: EvaluateConfig,
    world: World,
    seed: int,
    episodes: EpisodeSetup | None,
) -> list[Sequence[Completion]]:
    """One model is in memory at a time."""
    gc.collect()  # a model with adapters refers to itself
    source = candidate.source
    world = dataclasses.replace(world, dtype=sampling_dtype(candidate, cfg, world))
    if cfg.sampling.server is None:
        model = load_for_sampling(
            source, cfg, world, choose_kernels(source.arch, cfg, world), as_base=candidate.is_start
        )
        sampler = in_process(model, source, cfg, world, episodes)
        return sample_evaluation(sampler, prompts, seed, cfg.eval_sampling)
    longest = max(world.gather_lists([len(prompt.token_ids) for prompt in prompts]))
    probe, as_started = world.gather_lists(prompts[:1])[0], candidate.is_start and bool(cfg.lora)
    with on_servers(source, cfg, world, longest, probe, as_started, episodes) as sampler:
        return sample_evaluation(sampler, prompts, seed, cfg.eval_sampling)


def choose_prompts(
    model: ModelSource,
    baseline: ModelSource,
    cfg: EvaluateConfig,
    judge: Judge,
    runs: list[Path],
    environment: EnvironmentSpec | None,
) -> tuple[list[Prompt], list[Prompt]]:
    """The same rows for each model, through its own tokenizer and chat template."""
    if any(has_old_rules_for(run, cfg.dataset) for run in runs):
        for source in (model, baseline):
            keep_old_rules(source.tokenizer)
    context, needs = min(model.arch.max_length, baseline.arch.max_length), judge.required_columns
    if cfg.eval.dataset is None:
        block = cfg.dataset
        dataset = build_dataset(block, baseline.tokenizer, needs, environment=environment)
        split = held_out_split(dataset, cfg, context, runs)
    else:
        block, seed = validation_block(cfg), evaluation_seed(cfg, runs)
        split = validation_split(cfg, baseline.tokenizer, context, needs, seed, environment)
    prompts = unseen_prompts(split, cfg, runs)
    dataset = build_dataset(block, model.tokenizer, needs, environment=environment)
    return [dataset[prompt.row] for prompt in prompts], prompts


def evaluation_folder(cfg: EvaluateConfig, label: str) -> Path:
    """One that no earlier evaluation has, with this one's settings."""
    parent = RunFolder(cfg.output_dir).path / "evaluations"
    path = new_folder(parent, lambda number: label if number == 1 else f"{label}_{number}")
    replace_text(RunFolder(path).config, config_text(cfg))
    return path


def main(cfg: EvaluateConfig, world: World) -> None:
    key, block = ("eval.judge", cfg.eval.judge) if cfg.eval.judge else ("judge", cfg.judge)
    judge = build_judge(block, key, world.rank)
    environment = EnvironmentSpec(cfg.environment) if cfg.environment else None
    own = RunFolder(cfg.output_dir)
    # The adapter is what was sampled. In bf16, the merged model would lose most of its update.
    name = cfg.eval.model or str(own.adapter if cfg.lora and written_files(own.adapter) else own.result)
    with (
        opened(name, "eval.model", cfg, world) as model,
        opened(cfg.eval.baseline, "eval.baseline", cfg, world) as baseline,
    ):
        runs = [model.run, own.path, baseline.run]
        seed = evaluation_seed(cfg, runs)
        own_episodes, episodes = (
            EpisodeSetup(environment, one.source.tokenizer, one.source.arch.max_length)
            if environment
            else None
            for one in (model, baseline)
        )
        chosen = choose_prompts(model.source, baseline.source, cfg, judge, runs, environment)
        own_prompts, prompts = (each[world.rank :: world.size] for each in chosen)

        words = ("_".join(Path(one.name).parts[-2:]) for one in (model, baseline))
        label = re.sub(r"[^\w.-]", "_", "_vs_".join(words))
        folder = RunFolder(world.from_main(evaluation_folder(cfg, label) if world.is_main else Path()))
        start = sample(baseline, prompts, cfg, world, seed, episodes)
        evaluator = Evaluator(prompts, start, {"": judge}, folder, world)
        metrics = evaluator.evaluate(1, lambda: sample(model, own_prompts, cfg, world, seed, own_episodes))
    if world.is_main:
        line = {
            "step": 1,
            "model": model.name,
            "baseline": baseline.name,
            "judge": block["_component_"],
            **metrics,
        }
        write_lines(folder.metrics, [line])
        print(f"before: {baseline.name}\nafter:  {model.name}\n\n{describe_change(folder, line)}\n")
        print(
            f"The samples and figures are in {folder.path}\nThe report is {write_evaluation_report(folder)}"
        )


if __name__ == "__main__":
    launch(main, EvaluateConfig)
