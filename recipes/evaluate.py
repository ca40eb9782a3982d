"""Compares two models on held-out prompts: win rate, length and rewards.

It takes a training config, or a fork's. By default it compares that run's `final/` with the model that it
started from, on the prompts that it held out. `eval.model` and `eval.baseline` name other models, and
`eval.judge` a judge.

    tune run torchtune_judges/recipes/evaluate --config my.yaml eval.baseline=another/model
"""

import dataclasses
import itertools
import re
from pathlib import Path
from typing import ClassVar

from omegaconf import OmegaConf

from torchtune_judges.components import Block
from torchtune_judges.config import Config, EvalConfig
from torchtune_judges.config.migration import has_old_rules_for, keep_old_rules
from torchtune_judges.config.secrets import public_omegaconf
from torchtune_judges.data import build_dataset
from torchtune_judges.errors import InputError
from torchtune_judges.judges import build_judge, required_columns
from torchtune_judges.models import ModelSource, open_model, open_pretrained
from torchtune_judges.processes import World, launch
from torchtune_judges.records import Completion, Prompt
from torchtune_judges.reporting.evaluation import Evaluator, sample_held_out
from torchtune_judges.reporting.summary import describe_change
from torchtune_judges.run_folder import RunFolder, write_lines
from torchtune_judges.sampling import Sampler
from torchtune_judges.training.held_out import unseen_prompts
from torchtune_judges.training.sharding import load_for_sampling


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
        if not self.eval.num_prompts:
            raise InputError("eval.num_prompts: must be at least 1 to evaluate.")


def sample(
    source: ModelSource, prompts: list[Prompt], cfg: EvaluateConfig, world: World, stream: int
) -> list[Completion]:
    """One model is in memory at a time."""
    model = load_for_sampling(source, cfg, world)
    sampler = Sampler(
        source.arch, source.tokenizer, cfg.sampling, world.device, world.dtype, compile=cfg.compile
    )
    sampler.load_weights(model)
    del model
    return sample_held_out(sampler, prompts, cfg.seed, stream)


def new_folder(cfg: EvaluateConfig, label: str) -> Path:
    """One that no earlier evaluation has, with this one's settings."""
    parent = RunFolder(cfg.output_dir).path / "evaluations"
    paths = (parent / (label if number == 1 else f"{label}_{number}") for number in itertools.count(1))
    path = next(path for path in paths if not path.exists())
    path.mkdir(parents=True)
    OmegaConf.save(public_omegaconf(cfg, resolvable=True), RunFolder(path).config)
    return path


def main(cfg: EvaluateConfig, world: World) -> None:
    key, block = ("eval.judge", cfg.eval.judge) if cfg.eval.judge else ("judge", cfg.judge)
    judge = build_judge(block, key, world.rank)
    names = [
        cfg.eval.model or str(RunFolder(cfg.output_dir).result),
        cfg.eval.baseline or cfg.pretrained or "start",
    ]
    model = open_pretrained(names[0], "eval.model", world=world)
    if cfg.eval.baseline:
        baseline = open_pretrained(cfg.eval.baseline, "eval.baseline", world=world)
    else:
        baseline = open_model(cfg, world)

    runs = [
        (model.adapter or model).folder.parent,
        RunFolder(cfg.output_dir).path,
        (baseline.adapter or baseline).folder.parent,
    ]
    if any(has_old_rules_for(run, cfg.dataset) for run in runs):
        for source in (model, baseline):
            keep_old_rules(source.tokenizer)

    # Each model reads the same rows through its own tokenizer and chat template.
    datasets = [
        build_dataset(cfg.dataset, source.tokenizer, required_columns(judge)) for source in (model, baseline)
    ]
    context = min(model.arch.context, baseline.arch.context)
    prompts = unseen_prompts(datasets[1], cfg, context, runs)[world.rank :: world.size]
    own_prompts = [datasets[0][prompt.row] for prompt in prompts]

    label = "_vs_".join(re.sub(r"[^\w.-]", "_", "_".join(Path(name).parts[-2:])) for name in names)
    folder = RunFolder(world.from_main(new_folder(cfg, label) if world.is_main else Path()))
    evaluator = Evaluator(prompts, sample(baseline, prompts, cfg, world, 0), {"": judge}, folder, world)
    metrics = evaluator.evaluate(1, lambda: sample(model, own_prompts, cfg, world, 1))
    if world.is_main:
        line = {"step": 1, "model": names[0], "baseline": names[1], "judge": block["_component_"], **metrics}
        write_lines(folder.metrics, [line])
        print(f"before: {names[1]}\nafter:  {names[0]}\n\n{describe_change(folder, line)}\n")
        print(f"The samples and figures are in {folder.path}")


if __name__ == "__main__":
    launch(main, EvaluateConfig)
