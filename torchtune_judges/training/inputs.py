"""Reads what a config names, except the weights: the judges, the model's description and the data."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torchtune_judges.columns import RequiredColumns
from torchtune_judges.config import EvalConfig, OnlineConfig
from torchtune_judges.config.parts import ByPart, part_settings
from torchtune_judges.config.schema import RunConfig, StoredConfig
from torchtune_judges.data.dataset import RunTokenizer
from torchtune_judges.data.reading_rules import rules_for_run
from torchtune_judges.data.splits import (
    PromptSplit,
    check_enough_prompts,
    read_prompts,
    split_seed,
    suite_split,
)
from torchtune_judges.data.stored_splits import (
    E,
    Encoder,
    ExampleSizes,
    StoredSplit,
    open_stored,
    split_stored,
)
from torchtune_judges.environments import EnvironmentSpec
from torchtune_judges.environments.episode import EpisodeSetup, episode_setups
from torchtune_judges.errors import InputError
from torchtune_judges.judges import Judge, as_judge, build_judge
from torchtune_judges.judges.base import NoJudge
from torchtune_judges.judges.combined import with_comparisons_per_prompt
from torchtune_judges.judges.learned import warn_of_seen_prompts
from torchtune_judges.judges.reward import check_environment_rewards
from torchtune_judges.models import ModelSource, open_model
from torchtune_judges.processes import World
from torchtune_judges.sampling.base import StopConditions
from torchtune_judges.storage.fingerprint_keys import Key
from torchtune_judges.storage.ownership import stored_fingerprint
from torchtune_judges.storage.run_folder import RunFolder
from torchtune_judges.training.loading import check_lora
from torchtune_judges.training.replay import Replay
from torchtune_judges.training.teaching import find_student

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    judge: Judge
    eval_judges: dict[str, Judge]  # by metric prefix
    suite_judges: dict[str, Judge]  # by the suite's name
    source: ModelSource
    split: PromptSplit
    episodes: ByPart[EpisodeSetup] = field(default_factory=ByPart)
    sizes: ExampleSizes | None = None  # of the stored examples, if there are any
    replay: Replay | None = None

    @property
    def all_judges(self) -> list[Judge]:
        return [*self.eval_judges.values(), *self.suite_judges.values()]

    @property
    def askers(self) -> list[Any]:
        """All that may ask a hosted model."""
        return [*self.all_judges, *(one.spec.user for one in self.episodes)]

    @classmethod
    def read(cls, cfg: OnlineConfig, world: World) -> "Inputs":
        """Builds the judges, opens the model and reads the prompts. Every rank must call this."""
        judge, eval_judges, suite_judges = _build_judges(cfg, world.rank)
        training_judge = replace(
            with_comparisons_per_prompt(judge, cfg.sampling.comparisons_per_prompt),
            prefer_finished=cfg.prefer_finished,
            pairs_per_prompt=cfg.sampling.pairs_per_prompt,
        )
        environments = cfg.environments.map(EnvironmentSpec)
        own_rewards = environments.map(lambda one: one.reward_names)
        judged = [(one, part) for one in eval_judges.values() for part in part_settings(cfg.dataset) or [""]]
        check_environment_rewards([*judged, *((one, "") for one in suite_judges.values())], own_rewards)

        rules = rules_for_run(cfg)
        source = open_model(cfg, world, rules.unties_output_layer)
        _check_model(source, cfg)
        context = source.arch.max_length
        episodes = episode_setups(environments, source)
        needs = (judge.required_columns, _columns_of(eval_judges))
        resumed, seed = _stored_run(cfg)
        tokenizer = RunTokenizer(source.tokenizer, rules, environments)
        suites = _read_suites(cfg, suite_judges, tokenizer, context, seed)
        split = read_prompts(cfg, tokenizer, context, *needs, resumed, seed, suites)
        check_enough_prompts(split, cfg)
        if cfg.sampling.skip_tied and cfg.epochs == 1:
            log.warning("Warning: sampling.skip_tied acts from the second epoch on, and epochs is 1.")
        if world.is_main and eval_judges:
            warn_of_seen_prompts([eval_judges[""]], split.held_out, "held-out")
        replay = Replay(cfg, source, split) if cfg.replay else None
        sizes = replay.sizes if replay else None
        return cls(training_judge, eval_judges, suite_judges, source, split, episodes, sizes, replay)


def read_stored_inputs(
    cfg: StoredConfig, world: World, source: ModelSource, encoder: Encoder[E]
) -> tuple[Inputs, StoredSplit[E]]:
    """Builds the judges that evaluate, if any, and reads the stored rows. Every rank must call this."""
    judge, eval_judges, suite_judges = _build_judges(cfg, world.rank)
    find_student(as_judge(NoJudge()), [*eval_judges.values(), *suite_judges.values()], cfg)
    _check_model(source, cfg)
    (resumed, seed), context = _stored_run(cfg), source.arch.max_length
    tokenizer, needs = RunTokenizer(source.tokenizer), _columns_of(eval_judges)
    suites = _read_suites(cfg, suite_judges, tokenizer, context, seed)
    split = split_stored(
        cfg,
        lambda block, key: open_stored(block, key, tokenizer, needs, encoder, context),
        cfg.eval_sampling.max_new_tokens if eval_judges else 0,
        seed,
        suites,
        (resumed or {}).get(Key.LEFT_OUT_ROWS),
    )
    check_enough_prompts(split.prompts, cfg)
    return Inputs(judge, eval_judges, suite_judges, source, split.prompts, sizes=split.sizes), split


def _build_judges(cfg: RunConfig, rank: int) -> tuple[Judge, dict[str, Judge], dict[str, Judge]]:
    """Returns the config's judge, those that evaluate by their metric prefix, and those of the suites."""
    judge = as_judge(NoJudge()) if cfg.judge is None else build_judge(cfg.judge, rank=rank)
    eval_judges = {} if cfg.judge is None else {"": judge}
    if cfg.eval.judge is not None:
        beside = {"training_judge/": judge} if cfg.judge and isinstance(cfg, OnlineConfig) else {}
        eval_judges = {"": build_judge(cfg.eval.judge, "eval.judge", rank), **beside}
    return judge, eval_judges, build_suite_judges(cfg.eval, rank)


def _columns_of(judges: Mapping[str, Judge]) -> RequiredColumns:
    return RequiredColumns.of_all(one.required_columns for one in judges.values())


def _check_model(source: ModelSource, cfg: RunConfig) -> None:
    check_lora(source, cfg.lora)
    for key, sampling in {"sampling": cfg.sampling, **cfg.eval_samplings}.items():
        try:
            StopConditions(sampling, source.tokenizer, source.arch.vocab_size)
        except InputError as error:
            raise InputError(key + str(error).removeprefix("sampling")) from None
    # This checks each part's own stops, and names the part in an error.
    cfg.sampling.by_part.map(lambda own: StopConditions(own, source.tokenizer, source.arch.vocab_size))


def _stored_run(cfg: RunConfig) -> tuple[dict[str, Any] | None, int]:
    """Returns the fingerprint of the checkpoint to resume, if any, and the seed that holds prompts out."""
    folder = RunFolder(cfg.output_dir)
    stored = stored_fingerprint(folder.path) if folder.is_continued_by(cfg) else {}
    return stored if folder.checkpoint_to_resume(cfg) else None, split_seed(cfg, stored)


def _read_suites(
    cfg: RunConfig, judges: Mapping[str, Judge], tokenizer: RunTokenizer, context: int, seed: int
) -> dict[str, PromptSplit]:
    return {
        name: suite_split(cfg, name, tokenizer, context, one.required_columns, seed)
        for name, one in judges.items()
    }


def build_suite_judges(cfg: EvalConfig, rank: int) -> dict[str, Judge]:
    return {
        name: build_judge(suite.judge, f"eval.suites.{name}.judge", rank)
        for name, suite in cfg.suites.items()
    }
