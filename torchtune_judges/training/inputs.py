"""Reads what a config names, except the weights: the judges, the model's description and the prompts."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from torchtune_judges.columns import RequiredColumns
from torchtune_judges.config import EvalConfig, OnlineConfig
from torchtune_judges.data.dataset import RunTokenizer
from torchtune_judges.data.reading_rules import rules_for_run
from torchtune_judges.data.splits import (
    PromptSplit,
    check_enough_prompts,
    read_prompts,
    split_seed,
    suite_split,
)
from torchtune_judges.environments import EnvironmentSpec
from torchtune_judges.environments.episode import EpisodeSetup
from torchtune_judges.errors import InputError
from torchtune_judges.judges import Judge, build_judge
from torchtune_judges.judges.combined import with_comparisons_per_prompt
from torchtune_judges.judges.reward import check_environment_rewards
from torchtune_judges.models import ModelSource, open_model
from torchtune_judges.processes import World
from torchtune_judges.sampling.base import StopConditions
from torchtune_judges.storage.ownership import stored_fingerprint
from torchtune_judges.storage.run_folder import RunFolder
from torchtune_judges.training.loading import check_lora

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    judge: Judge
    eval_judges: dict[str, Judge]  # by metric prefix
    suite_judges: dict[str, Judge]  # by the suite's name
    source: ModelSource
    split: PromptSplit
    episodes: EpisodeSetup | None

    @property
    def all_judges(self) -> list[Judge]:
        return [*self.eval_judges.values(), *self.suite_judges.values()]

    @property
    def askers(self) -> list[Any]:
        """All that may ask a hosted model."""
        return [*self.all_judges, self.episodes and self.episodes.spec.user]

    @classmethod
    def read(cls, cfg: OnlineConfig, world: World) -> "Inputs":
        """Builds the judges, opens the model and reads the prompts. Every rank must call this."""
        judge = build_judge(cfg.judge, rank=world.rank)
        eval_judges = {"": judge}
        if cfg.eval.judge is not None:
            eval_judges = {
                "": build_judge(cfg.eval.judge, "eval.judge", world.rank),
                "training_judge/": judge,
            }
        suite_judges = build_suite_judges(cfg.eval, world.rank)

        training_judge = replace(
            with_comparisons_per_prompt(judge, cfg.sampling.comparisons_per_prompt),
            prefer_finished=cfg.prefer_finished,
            pairs_per_prompt=cfg.sampling.pairs_per_prompt,
        )
        environment = EnvironmentSpec(cfg.environment) if cfg.environment else None
        own_rewards = environment.reward_names if environment else []
        check_environment_rewards([*eval_judges.values(), *suite_judges.values()], own_rewards)

        rules = rules_for_run(cfg)
        source = open_model(cfg, world, rules.unties_output_layer)
        check_lora(source, cfg.lora)
        for key, sampling in {"sampling": cfg.sampling, **cfg.eval_samplings}.items():
            try:
                StopConditions(sampling, source.tokenizer, source.arch.vocab_size)
            except InputError as error:
                raise InputError(key + str(error).removeprefix("sampling")) from None
        context = source.arch.max_length
        episodes = EpisodeSetup(environment, source.tokenizer, context) if environment else None
        needs = (
            judge.required_columns,
            RequiredColumns.of_all(one.required_columns for one in eval_judges.values()),
        )
        folder = RunFolder(cfg.output_dir)
        stored = stored_fingerprint(folder.path) if folder.is_continued_by(cfg) else {}
        resumed, seed = stored if folder.checkpoint_to_resume(cfg) else None, split_seed(cfg, stored)
        tokenizer = RunTokenizer(source.tokenizer, rules, environment)
        suites = {
            name: suite_split(cfg, name, tokenizer, context, one.required_columns, seed)
            for name, one in suite_judges.items()
        }
        split = read_prompts(cfg, tokenizer, context, *needs, resumed, seed, suites)
        check_enough_prompts(split, cfg)
        if cfg.sampling.skip_tied and cfg.epochs == 1:
            log.warning("Warning: sampling.skip_tied acts from the second epoch on, and epochs is 1.")
        return cls(training_judge, eval_judges, suite_judges, source, split, episodes)


def build_suite_judges(cfg: EvalConfig, rank: int) -> dict[str, Judge]:
    return {
        name: build_judge(suite.judge, f"eval.suites.{name}.judge", rank)
        for name, suite in cfg.suites.items()
    }
