"""Every config key, with its default and range. docs/configuration.md says what each one does.

The top-level keys come in groups, each for one part of a run. A part is typed to take only its own group.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Literal

from torchtune_judges.config.components import Block
from torchtune_judges.config.loading import parse_block, setting
from torchtune_judges.errors import ConfigErrors, suggest


def server_root(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    urls: list[str]
    weights_dir: str | None = None
    api_key: str | None = None
    timeout_seconds: float = setting(600.0, above=0)
    max_outage_seconds: float = setting(600.0, above=0)

    def __post_init__(self) -> None:
        if not self.urls or not all(re.fullmatch(r"https?://[^\s/@]+(/\S*)?", url) for url in self.urls):
            raise ConfigErrors(
                [f"sampling.server.urls: expected addresses such as http://node1:8000, got {self.urls}."]
            )
        if len(set(map(server_root, self.urls))) < len(self.urls):
            raise ConfigErrors(["sampling.server.urls: a server is named twice."])


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    num_samples: int = setting(2, at_least=1, at_most=4096)
    max_new_tokens: int = setting(256, at_least=1)
    temperature: float = setting(1.0, at_least=0)
    top_k: int | None = setting(None, at_least=1)
    top_p: float = setting(1.0, above=0, at_most=1)
    min_p: float = setting(0.0, at_least=0, at_most=1)
    stop_tokens: list[int | str] = field(default_factory=list)
    stop_strings: list[str] = field(default_factory=list)
    sync_every_n_steps: int | None = setting(1, at_least=1)
    pairs_per_prompt: int = setting(1, at_least=1, at_most=256)
    skip_tied: bool = False
    min_pairs: int = setting(0, at_least=0)
    max_rounds: int = setting(4, at_least=1)
    max_batch_size: int | None = setting(None, at_least=1)
    cache_tokens: int | None = setting(None, at_least=1)
    cuda_graphs: bool = True
    steps_ahead: int = setting(0, at_least=0, at_most=64)
    server: ServerConfig | None = None


EVAL_SAMPLING_KEYS = [
    *["num_samples", "max_new_tokens", "temperature", "top_k", "top_p", "min_p"],
    *["stop_tokens", "stop_strings"],
]


@dataclass(frozen=True, kw_only=True)
class ReferenceConfig:
    sync_every_n_steps: int | None = setting(None, at_least=1)
    mix: float = setting(1.0, above=0, at_most=1)


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    num_prompts: int | None = setting(None, at_least=0)  # None is left only for all of `dataset`
    every_n_steps: int | None = setting(None, at_least=1)
    judge: Block | None = None
    dataset: Block | None = None
    sampling: Block | None = None
    keep_best: str | None = None
    minimize: bool = False

    def __post_init__(self) -> None:
        if self.num_prompts is None and self.dataset is None:
            object.__setattr__(self, "num_prompts", 32)


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    rank: int = setting(16, at_least=1, at_most=1024)
    alpha: float = setting(32.0, above=0)
    quantize_base: bool = False
    merge: bool = True


@dataclass(frozen=True, kw_only=True)
class EnvironmentConfig:
    tools: list[str | Block] = field(default_factory=list)
    factory: str | Block | None = None
    user: str | Block | None = None
    max_turns: int = setting(4, at_least=1)
    max_added_tokens: int = setting(2048, at_least=1)
    max_result_characters: int = setting(4000, at_least=1)
    timeout_seconds: float = setting(60.0, above=0, at_most=86400)
    max_open: int | None = setting(None, at_least=1)
    patience_seconds: float = setting(0.5, at_least=0, at_most=86400)

    def __post_init__(self) -> None:
        if not (self.tools or self.factory or self.user):
            raise ConfigErrors(["environment: needs tools, a factory or a user. For one turn, leave it out."])


@dataclass(frozen=True, kw_only=True)
class StepKeys:
    """What a step is made of. Several parts need these."""

    batch_size: int = setting(4, at_least=1)
    gradient_accumulation_steps: int = setting(1, at_least=1)
    seed: int = setting(0, at_least=0)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    reference: ReferenceConfig = field(default_factory=ReferenceConfig)
    environment: EnvironmentConfig | None = None


@dataclass(frozen=True, kw_only=True)
class ModelKeys:
    pretrained: str | None = None
    pretrained_revision: str | None = None
    trust_remote_code: bool = False
    model: Block | None = None
    tokenizer: Block | None = None
    checkpointer: Block | None = None
    export_dtype: Literal["fp32", "bf16"] | None = None


@dataclass(frozen=True, kw_only=True)
class DataKeys(StepKeys):
    dataset: Block
    eval: EvalConfig = field(default_factory=EvalConfig)
    epochs: int = setting(1, at_least=1)
    max_steps: int | None = setting(None, at_least=1)
    max_steps_per_epoch: int | None = setting(None, at_least=1)
    shuffle: bool = True

    @property
    def columns_matter(self) -> bool:
        """Whether what the model is asked depends on a row's other columns too."""
        return bool(self.environment and (self.environment.factory or self.environment.user))

    @property
    def eval_sampling(self) -> SamplingConfig:
        """`eval.sampling` laid over `sampling`, with one sample a prompt by default."""
        own = self.eval.sampling or {}
        if unknown := [key for key in own if key not in EVAL_SAMPLING_KEYS]:
            raise ConfigErrors(
                f"eval.sampling.{key}: unknown key. {suggest(str(key), EVAL_SAMPLING_KEYS)}"
                for key in unknown
            )
        checked = vars(parse_block(own, SamplingConfig, "eval.sampling")) if own else {}
        return replace(replace(self.sampling, num_samples=1), **{key: checked[key] for key in own})


@dataclass(frozen=True, kw_only=True)
class JudgeKeys:
    judge: Block
    prefer_finished: bool = False
    judge_while_sampling: bool | None = None


@dataclass(frozen=True, kw_only=True)
class UpdateKeys(StepKeys):
    optimizer: Block
    lr_scheduler: Block | None = None
    lr_scheduler_counts: Literal["updates", "steps"] = "updates"
    clip_grad_norm: float | None = setting(None, above=0)


@dataclass(frozen=True, kw_only=True)
class MachineKeys(StepKeys):
    device: Literal["cpu", "cuda"] | None = None
    dtype: Literal["fp32", "bf16"] | None = None
    lora: LoraConfig | None = None
    kernels: Literal["torch", "triton"] | None = None
    enable_activation_checkpointing: bool = False
    micro_batch_tokens: int | None = setting(None, at_least=1)
    check_memory: bool = True
    compile: bool = False
    hybrid_sharding: bool = False
    collective_timeout_seconds: float = setting(3600.0, above=0)


@dataclass(frozen=True, kw_only=True)
class OutputKeys:
    output_dir: str
    overwrite: bool = False
    resume_from_checkpoint: bool = False
    save_every_n_steps: int | None = setting(None, at_least=1)
    save_every_n_minutes: float | None = setting(30.0, above=0)
    save_at_end: bool = True
    keep_last_n_checkpoints: int | None = setting(2, at_least=1)
    stop_timeout_seconds: float = setting(15.0, above=0)
    metric_logger: Block | None = None
    log_every_n_steps: int = setting(1, at_least=1)


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(MachineKeys, UpdateKeys, JudgeKeys, DataKeys, ModelKeys, OutputKeys):
    """What any online trainer needs. A fork with a loss of its own adds its keys in a subclass."""

    def __post_init__(self) -> None:
        sampling = self.sampling
        errors = []
        if sampling.num_samples < 2:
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
        if self.eval.keep_best is not None and self.eval.num_prompts == 0:
            errors.append("eval.keep_best: needs evaluations, and eval.num_prompts is 0.")
        if errors := errors + self.eval_sampling_errors():
            raise ConfigErrors(errors)

    def eval_sampling_errors(self) -> list[str]:
        try:
            sampling = self.eval_sampling
        except ConfigErrors as found:
            return found.messages
        if sampling.num_samples > 1 and (sampling.temperature == 0 or sampling.top_k == 1):
            return ["eval.sampling.num_samples: greedy samples are all equal, so take 1."]
        return []


@dataclass(frozen=True, kw_only=True)
class Config(OnlineConfig):
    """Online DPO's keys. A fork that keeps `loss` adds its own in a subclass of this."""

    loss: Block = field(default_factory=lambda: {"_component_": "torchtune.rlhf.loss.DPOLoss"})
