"""Compares two models on held-out prompts: win rate, length and rewards.

It takes a training config, or a fork's. By default it compares that run's `final/` with the model that it
started from, on the prompts that it held out. `eval.model` and `eval.baseline` name other models,
adapters or checkpoints, and `eval.judge` a judge.

    tune run torchtune_judges/recipes/evaluate --config my.yaml eval.baseline=another/model
"""

from contextlib import closing
from typing import ClassVar, Self

from pydantic import Field, model_validator

from torchtune_judges.alarms import Watch
from torchtune_judges.config import EvalConfig, OnlineConfig
from torchtune_judges.config.components import Block
from torchtune_judges.environments import EnvironmentSpec
from torchtune_judges.errors import ConfigErrors, InputError
from torchtune_judges.evaluation.stored_models import compare_stored, open_stored
from torchtune_judges.hosted.usage import describe_usage
from torchtune_judges.judges import build_judge
from torchtune_judges.judges.learned import recall_teaching
from torchtune_judges.processes import World, launch
from torchtune_judges.reporting.report import write_evaluation_report
from torchtune_judges.reporting.summary import describe_result
from torchtune_judges.storage.atomic import written_files
from torchtune_judges.storage.run_folder import RunFolder, write_lines
from torchtune_judges.training.inputs import build_suite_judges
from torchtune_judges.training.spending import Spending


class ComparisonConfig(EvalConfig):
    model: str | None = None
    baseline: str | None = None


class EvaluateConfig(OnlineConfig):
    takes_any_recipes_config: ClassVar[bool] = True
    unused_blocks: ClassVar[tuple[str, ...]] = ("loss", "optimizer", "lr_scheduler", "metric_logger")

    eval: ComparisonConfig = Field(default_factory=ComparisonConfig)
    optimizer: Block = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_online_keys(self) -> Self:
        """Replaces training's checks: here, greedy sampling is fine."""
        if not (self.judge or self.eval.judge):
            raise InputError("judge: this key is required, to compare the two models' answers.")
        if self.eval.num_prompts == 0 and not self.eval.suites:
            raise InputError("eval.num_prompts: must be at least 1 to evaluate.")
        if errors := self.eval_sampling_errors():
            raise ConfigErrors(errors)
        return self


def main(cfg: EvaluateConfig, world: World) -> None:
    key, block = ("eval.judge", cfg.eval.judge) if cfg.eval.judge else ("judge", cfg.judge or {})
    judge = build_judge(block, key, world.rank)
    suite_judges = build_suite_judges(cfg.eval, world.rank)
    environments = cfg.environments.map(EnvironmentSpec)
    run = RunFolder(cfg.output_dir)
    recall_teaching([judge, *suite_judges.values()], run.teacher_labels)
    spending = Spending([judge, *suite_judges.values(), *(one.user for one in environments)], run, world)
    # The adapter is what was sampled. In bf16, the merged model would lose most of its update.
    name = cfg.eval.model or str(run.adapter if cfg.lora and written_files(run.adapter) else run.result)
    with (
        closing(spending),
        open_stored(name, "eval.model", cfg, world) as model,
        open_stored(cfg.eval.baseline, "eval.baseline", cfg, world) as baseline,
    ):
        folder, metrics = compare_stored(model, baseline, judge, suite_judges, environments, cfg, world)
    paid = spending.take_metrics(step=1)
    if world.is_main:
        names = {"model": model.name, "baseline": baseline.name, "judge": block["_component_"]}
        line = {"step": 1, **names, **metrics, **paid}
        watch = Watch.of_evaluation(folder, line)
        write_lines(folder.metrics, [line | {"alarms": watch.names_at(1)}])
        print(f"before: {baseline.name}\nafter:  {model.name}\n\n{describe_result(line, watch)}\n")
        if paid:
            print(f"Hosted models answered {describe_usage(paid)}.")
        print(f"The samples and metrics are in {folder.path}")
        print(f"The report is {write_evaluation_report(folder)}")


if __name__ == "__main__":
    launch(main, EvaluateConfig)
