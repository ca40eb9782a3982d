"""Each recipe's config: its top-level keys, and the checks across keys. docs/configuration.md explains them.

The keys come in groups, each for one part of a run. A part is typed to take only its own group.
"""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from torchtune_judges.config.blocks import (
    DEFAULT_LOSS,
    EVAL_SAMPLING_KEYS,
    ONLINE_KEYS,
    AlarmConfig,
    EnvironmentConfig,
    EvalConfig,
    LoraConfig,
    ReferenceConfig,
    ReplayConfig,
    SamplingConfig,
    read_block,
    read_part_limits,
)
from torchtune_judges.config.components import Block
from torchtune_judges.config.loading import parse_block
from torchtune_judges.config.parts import ByPart, part_settings
from torchtune_judges.config.settings import Settings
from torchtune_judges.errors import ConfigErrors, suggest


class StepKeys(Settings):
    """The keys that define a step. Several parts of a run need them."""

    batch_size: int = Field(default=4, ge=1)
    gradient_accumulation_steps: int = Field(default=1, ge=1)
    seed: int = Field(default=0, ge=0)
    sampling: SamplingConfig = Field(default_factory=SamplingConfig)
    reference: ReferenceConfig = Field(default_factory=ReferenceConfig)
    environment: EnvironmentConfig | None = None

    @property
    def samples_in_process(self) -> bool:
        """Whether each rank holds a sampler, with its own copy of the weights."""
        return self.sampling.server is None


class ModelKeys(Settings):
    pretrained: str | None = None
    pretrained_revision: str | None = None
    trust_remote_code: bool = False
    model: Block | None = None
    tokenizer: Block | None = None
    checkpointer: Block | None = None
    export_dtype: Literal["fp32", "bf16"] | None = None


class DataKeys(StepKeys):
    dataset: Block
    eval: EvalConfig = Field(default_factory=EvalConfig)
    epochs: int = Field(default=1, ge=1)
    max_steps: int | None = Field(default=None, ge=1)
    max_steps_per_epoch: int | None = Field(default=None, ge=1)
    shuffle: bool = True

    @model_validator(mode="after")
    def _read_part_settings(self) -> Self:
        evaluated = {"eval.dataset": self.eval.dataset}
        evaluated |= {
            f"eval.suites.{name}.dataset": suite.dataset for name, suite in self.eval.suites.items()
        }
        if misplaced := [
            f"{place}.parts.{part}.{key}: a part is evaluated with the settings that it has in dataset. "
            "For other limits, set eval.sampling or a suite's sampling."
            for place, block in evaluated.items()
            for part, own in part_settings(block).items()
            for key in own
            if (key, own[key]) not in part_settings(self.dataset).get(part, {}).items()
        ]:
            raise ConfigErrors(misplaced)
        self.sampling._part_limits = {
            part: read_part_limits(own["sampling"], f"dataset.parts.{part}.sampling")
            for part, own in part_settings(self.dataset).items()
            if own.get("sampling") is not None
        }
        _ = self.environments  # reading them checks them
        return self

    @property
    def environments(self) -> ByPart[EnvironmentConfig]:
        """`environment`, and the blocks or nulls that parts of a mixture have in its place."""
        blocks = {
            part: own["environment"]
            for part, own in part_settings(self.dataset).items()
            if "environment" in own
        }
        return ByPart(
            self.environment,
            {
                part: None
                if block is None
                else read_block(block, EnvironmentConfig, f"dataset.parts.{part}.environment")
                for part, block in blocks.items()
            },
        )

    @property
    def columns_matter(self) -> bool:
        return any(one.reads_columns for one in self.environments)

    @property
    def has_factories(self) -> bool:
        return any(one.factory for one in self.environments)

    @property
    def most_added_tokens(self) -> int:
        return max((one.max_added_tokens for one in self.environments), default=0)

    @property
    def eval_sampling(self) -> SamplingConfig:
        """`sampling` with the overrides in `eval.sampling`, and one sample per prompt by default."""
        return self._overridden(self.eval.sampling or {}, "eval.sampling")

    def suite_sampling(self, name: str) -> SamplingConfig:
        """Returns `eval_sampling` with a suite's own overrides."""
        own = self.eval.suites[name].sampling or {}
        return self._overridden((self.eval.sampling or {}) | own, f"eval.suites.{name}.sampling")

    @property
    def eval_samplings(self) -> dict[str, SamplingConfig]:
        """All the settings with which an evaluation samples, by their key."""
        return {"eval.sampling": self.eval_sampling} | {
            f"eval.suites.{name}.sampling": self.suite_sampling(name) for name in self.eval.suites
        }

    def _overridden(self, own: Block, place: str) -> SamplingConfig:
        if unknown := [key for key in own if key not in EVAL_SAMPLING_KEYS]:
            raise ConfigErrors(
                f"{place}.{key}: unknown key. {suggest(str(key), EVAL_SAMPLING_KEYS)}" for key in unknown
            )
        checked = vars(parse_block(own, SamplingConfig, place)) if own else {}
        return self.sampling.overridden({"num_samples": 1} | {key: checked[key] for key in own})


class JudgeKeys(Settings):
    prefer_finished: bool = False
    length_control: bool = False
    judge_while_sampling: bool | None = None


class UpdateKeys(StepKeys):
    optimizer: Block
    lr_scheduler: Block | None = None
    lr_scheduler_counts: Literal["updates", "steps"] = "updates"
    clip_grad_norm: float | None = Field(default=None, gt=0)


class MachineKeys(StepKeys):
    device: Literal["cpu", "cuda"] | None = None
    dtype: Literal["fp32", "bf16"] | None = None
    lora: LoraConfig | None = None
    kernels: Literal["torch", "triton"] | None = None
    enable_activation_checkpointing: bool = False
    micro_batch_tokens: int | None = Field(default=None, ge=1)
    check_memory: bool = True
    compile: bool = False
    hybrid_sharding: bool = False
    collective_timeout_seconds: float = Field(default=3600.0, gt=0)


class TrainingKeys(MachineKeys, UpdateKeys):
    """The keys that decide how much memory the weights, the optimizer and a training pass take."""


class OutputKeys(Settings):
    output_dir: str
    overwrite: bool = False
    resume_from_checkpoint: bool = False
    save_every_n_steps: int | None = Field(default=None, ge=1)
    save_every_n_minutes: float | None = Field(default=30.0, gt=0)
    save_at_end: bool = True
    keep_last_n_checkpoints: int | None = Field(default=2, ge=1)
    stop_timeout_seconds: float = Field(default=15.0, gt=0)
    metric_logger: Block | None = None
    log_every_n_steps: int = Field(default=1, ge=1)
    alarms: AlarmConfig = Field(default_factory=AlarmConfig)


class RunConfig(TrainingKeys, DataKeys, ModelKeys, OutputKeys):
    """The keys that every recipe has."""

    judge: Block | None = None

    def evaluation_errors(self) -> list[str]:
        errors = []
        if self.eval.best_metric is not None and self.eval.num_prompts == 0 and not self.eval.suites:
            key = "patience" if self.eval.patience else "keep_best"
            errors.append(f"eval.{key}: needs evaluations, and eval.num_prompts is 0.")
        if self.eval.patience and self.eval.every_n_steps is None:
            errors.append("eval.patience: counts evaluations during the run, so set eval.every_n_steps.")
        return errors + self.eval_sampling_errors()

    def eval_sampling_errors(self) -> list[str]:
        try:
            samplings = self.eval_samplings
        except ConfigErrors as found:
            return found.messages
        return [
            f"{key}.num_samples: greedy samples are all equal, so take 1."
            for key, sampling in samplings.items()
            if sampling.num_samples > 1 and (sampling.temperature == 0 or sampling.top_k == 1)
        ]


class OnlineConfig(JudgeKeys, RunConfig):
    """The keys that any online trainer needs. A fork with its own loss adds its keys in a subclass."""

    replay: ReplayConfig | None = None

    @model_validator(mode="after")
    def _check_online_keys(self) -> Self:
        sampling = self.sampling
        errors = []
        if self.judge is None:
            needing = {"prefer_finished": self.prefer_finished, "length_control": self.length_control}
            needing |= {"sampling.skip_tied": sampling.skip_tied}
            errors += [f"{key}: needs a judge." for key, is_set in needing.items() if is_set]
        elif sampling.num_samples < 2:
            errors.append("sampling.num_samples: a judge needs at least 2 to compare, got 1.")
        if sampling.temperature == 0:
            errors.append("sampling.temperature: at 0 all samples are equal, so none can win. Try 1.0.")
        if sampling.top_k == 1:
            errors.append("sampling.top_k: at 1 all samples are equal, so none can win. Try 50, or null.")
        if sampling.pairs_per_prompt > 1 and not 2 < sampling.num_samples <= 256:
            errors.append("sampling.pairs_per_prompt: needs a sampling.num_samples from 3 to 256.")
        if sampling.min_pairs and self.max_steps is None:
            errors.append("max_steps: must be set with sampling.min_pairs, since steps then differ in size.")
        if sampling.min_pairs and sampling.steps_ahead:
            errors.append(
                "sampling.steps_ahead: cannot go with sampling.min_pairs, under which a step's prompts "
                "depend on the verdicts of the step before."
            )
        if sampling.server and self.lora and self.lora.quantize_base:
            errors.append("lora.quantize_base: cannot go with sampling.server, whose base is not in NF4.")
        if errors := errors + self.evaluation_errors():
            raise ConfigErrors(errors)
        return self


class Config(OnlineConfig):
    """Online DPO's keys. A fork that keeps `loss` adds its own in a subclass of this."""

    judge: Block
    loss: Block = Field(default_factory=DEFAULT_LOSS.copy)


class StoredConfig(RunConfig):
    """The keys of a recipe that trains on stored rows. Its `judge` and `sampling` serve only to evaluate."""

    @model_validator(mode="before")
    @classmethod
    def _be_patient_by_the_loss(cls, values: Any) -> Any:
        own = values.get("eval") if isinstance(values, dict) else None
        if isinstance(own, dict) and own.get("patience") and not own.get("keep_best"):
            return values | {"eval": own | {"keep_best": "eval/loss"}}
        return values

    @property
    def samples_in_process(self) -> bool:
        return bool(self.eval.suites or ((self.judge or self.eval.judge) and self.eval.num_prompts != 0))

    @model_validator(mode="after")
    def _check_stored_keys(self) -> Self:
        defaults = SamplingConfig()
        online = [f"sampling.{k}" for k in ONLINE_KEYS if getattr(self.sampling, k) != getattr(defaults, k)]
        online += ["environment"] * bool(self.environments)
        errors = [f"{key}: is for online training, and this recipe trains on stored rows." for key in online]
        if errors := errors + self.evaluation_errors():
            raise ConfigErrors(errors)
        return self


class OfflineConfig(StoredConfig):
    loss: Block = Field(default_factory=DEFAULT_LOSS.copy)  # for pairs


class RewardModelConfig(StoredConfig):
    center_rewards_coefficient: float = Field(default=0.0, ge=0)

    @model_validator(mode="after")
    def _check_nothing_samples(self) -> Self:
        keys = {"judge": self.judge, "eval.judge": self.eval.judge, "eval.suites": self.eval.suites}
        if given := [key for key, value in keys.items() if value]:
            raise ConfigErrors(
                f"{key}: a reward model writes no answers to judge. Remove it." for key in given
            )
        return self


def is_due(step: int, every: int | None) -> bool:
    """Reads an `every_n_steps` key, where null means never."""
    return every is not None and step % every == 0
