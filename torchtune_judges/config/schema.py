"""Every config key, with its default and range. docs/configuration.md says what each one does.

The top-level keys come in groups, each for one part of a run. A part is typed to take only its own group.
"""

from dataclasses import dataclass, field
from typing import Literal

from torchtune_judges.components import Block
from torchtune_judges.config.parsing import setting
from torchtune_judges.errors import Mistakes


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    num_samples: int = setting(2, at_least=1, at_most=4096)
    max_new_tokens: int = setting(256, at_least=1)
    temperature: float = setting(1.0, at_least=0)
    top_k: int | None = setting(None, at_least=1)
    top_p: float = setting(1.0, above=0, at_most=1)
    min_p: float = setting(0.0, at_least=0, at_most=1)
    stop_tokens: list[int | str] = field(default_factory=list)
    sync_every_n_steps: int | None = setting(1, at_least=1)
    min_pairs: int = setting(0, at_least=0)
    max_rounds: int = setting(4, at_least=1)
    max_batch_size: int | None = setting(None, at_least=1)
    cuda_graphs: bool = True


@dataclass(frozen=True, kw_only=True)
class ReferenceConfig:
    sync_every_n_steps: int | None = setting(None, at_least=1)
    mix: float = setting(1.0, above=0, at_most=1)


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    num_prompts: int = setting(32, at_least=0)
    every_n_steps: int | None = setting(None, at_least=1)
    judge: Block | None = None


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    rank: int = setting(16, at_least=1, at_most=1024)
    alpha: float = setting(32.0, above=0)
    quantize_base: bool = False
    merge: bool = True


@dataclass(frozen=True, kw_only=True)
class StepKeys:
    """What a step is made of. Several parts need these."""

    batch_size: int = setting(4, at_least=1)
    gradient_accumulation_steps: int = setting(1, at_least=1)
    seed: int = setting(0, at_least=0)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    reference: ReferenceConfig = field(default_factory=ReferenceConfig)


@dataclass(frozen=True, kw_only=True)
class ModelKeys:
    pretrained: str | None = None
    pretrained_revision: str | None = None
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


@dataclass(frozen=True, kw_only=True)
class JudgeKeys:
    judge: Block
    prefer_finished: bool = False
    judge_while_sampling: bool | None = None


@dataclass(frozen=True, kw_only=True)
class UpdateKeys(StepKeys):
    optimizer: Block
    lr_scheduler: Block | None = None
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
        mistakes = []
        if sampling.num_samples < 2:
            mistakes.append("sampling.num_samples: a judge needs at least 2 to compare, got 1.")
        if sampling.temperature == 0:
            mistakes.append("sampling.temperature: at 0 all samples are equal, so none can win. Try 1.0.")
        if sampling.top_k == 1:
            mistakes.append("sampling.top_k: at 1 all samples are equal, so none can win. Try 50, or null.")
        if sampling.min_pairs and self.max_steps is None:
            mistakes.append(
                "max_steps: must be set with sampling.min_pairs, since steps then differ in size."
            )
        if mistakes:
            raise Mistakes(mistakes)


@dataclass(frozen=True, kw_only=True)
class Config(OnlineConfig):
    """Online DPO's keys. A fork that keeps `loss` adds its own in a subclass of this."""

    loss: Block = field(default_factory=lambda: {"_component_": "torchtune.rlhf.loss.DPOLoss"})
