"""Reads what a config names, except the weights: the judges, the model's description and the prompts."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from torchtune_judges.columns import RequiredColumns
from torchtune_judges.config import OnlineConfig
from torchtune_judges.data.dataset import RunTokenizer
from torchtune_judges.data.reading_rules import rules_for_run
from torchtune_judges.data.splits import PromptSplit, check_enough_prompts, read_prompts
from torchtune_judges.environments import EnvironmentSpec
from torchtune_judges.environments.episode import EpisodeSetup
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
    source: ModelSource
    split: PromptSplit
    episodes: EpisodeSetup | None

    @property
    def askers(self) -> list[Any]:
        """All that may ask a hosted model."""
        return [*self.eval_judges.values(), self.episodes and self.episodes.spec.user]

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

        training_judge = replace(
            with_comparisons_per_prompt(judge, cfg.sampling.comparisons_per_prompt),
            prefer_finished=cfg.prefer_finished,
            pairs_per_prompt=cfg.sampling.pairs_per_prompt,
        )
        environment = EnvironmentSpec(cfg.environment) if cfg.environment else None
        own_rewards = environment.reward_names if environment else []
        check_environment_rewards(list(eval_judges.values()), own_rewards)

        rules = rules_for_run(cfg)
        source = open_model(cfg, world, rules.unties_output_layer)
        check_lora(source, cfg.lora)
        StopConditions(cfg.eval_sampling, source.tokenizer, source.arch.vocab_size)
        context = source.arch.max_length
        episodes = EpisodeSetup(environment, source.tokenizer, context) if environment else None
        needs = (
            judge.required_columns,
            RequiredColumns.of_all(one.required_columns for one in eval_judges.values()),
        )
        folder = RunFolder(cfg.output_dir)
        resumed = stored_fingerprint(folder.path) if folder.checkpoint_to_resume(cfg) else None
        tokenizer = RunTokenizer(source.tokenizer, rules, environment)
        split = read_prompts(cfg, tokenizer, context, *needs, resumed)
        check_enough_prompts(split, cfg)
        if cfg.sampling.skip_tied and cfg.epochs == 1:
            log.warning("Warning: sampling.skip_tied acts from the second epoch on, and epochs is 1.")
        return cls(training_judge, eval_judges, source, split, episodes)
