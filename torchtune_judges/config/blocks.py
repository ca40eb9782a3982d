"""The nested blocks of a config, such as `sampling` and `eval`, with each key's default and range."""

import re
from typing import Any, Literal, Self, TypeVar

from pydantic import Field, PrivateAttr, StrictInt, model_validator

from torchtune_judges.config.components import Block
from torchtune_judges.config.loading import parse_block
from torchtune_judges.config.parts import PART_LIMITS, ByPart
from torchtune_judges.config.settings import Settings
from torchtune_judges.errors import ConfigErrors

S = TypeVar("S", bound=Settings)


def server_root(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")


class ServerConfig(Settings):
    urls: list[str]
    weights_dir: str | None = None
    api_key: str | None = None
    timeout_seconds: float = Field(default=600.0, gt=0)
    max_outage_seconds: float = Field(default=600.0, gt=0)

    @model_validator(mode="after")
    def _check_urls(self) -> Self:
        if not self.urls or not all(re.fullmatch(r"https?://[^\s/@]+(/\S*)?", url) for url in self.urls):
            raise ConfigErrors(
                [f"sampling.server.urls: expected addresses such as http://node1:8000, got {self.urls}."]
            )
        if len(set(map(server_root, self.urls))) < len(self.urls):
            raise ConfigErrors(["sampling.server.urls: a server is named twice."])
        return self


class SamplingConfig(Settings):
    num_samples: int = Field(default=2, ge=1, le=4096)
    max_new_tokens: int = Field(default=256, ge=1)
    temperature: float = Field(default=1.0, ge=0)
    top_k: int | None = Field(default=None, ge=1)
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    stop_tokens: list[StrictInt | str] = Field(default_factory=list)
    stop_strings: list[str] = Field(default_factory=list)
    sync_every_n_steps: int | None = Field(default=1, ge=1)
    pairs_per_prompt: int = Field(default=1, ge=1, le=256)
    comparisons_per_prompt: int | None = Field(default=None, ge=1)
    skip_tied: bool = False
    min_pairs: int = Field(default=0, ge=0)
    max_rounds: int = Field(default=4, ge=1)
    max_batch_size: int | None = Field(default=None, ge=1)
    cache_tokens: int | None = Field(default=None, ge=1)
    cuda_graphs: bool = True
    steps_ahead: int = Field(default=0, ge=0, le=64)
    server: ServerConfig | None = None
    # From `dataset.parts.*.sampling`. They travel with these settings, to wherever a sampler is given them.
    _part_limits: dict[str, Block] = PrivateAttr(default_factory=dict)

    def of_part(self, part: str | None) -> Self:
        """Returns the settings for the prompts of one part of a mixture, or with None for any other."""
        return self.model_copy(update=self._part_limits[part]) if part in self._part_limits else self

    @property
    def by_part(self) -> ByPart[Self]:
        return ByPart(self, {part: self.of_part(part) for part in self._part_limits})

    @property
    def most_new_tokens(self) -> int:
        return max(one.max_new_tokens for one in self.by_part)

    def overridden(self, keys: Block) -> Self:
        """Returns a copy in which these keys hold for every part."""
        copy = self.model_copy(update=keys)
        copy._part_limits = {
            part: {key: value for key, value in own.items() if key not in keys}
            for part, own in self._part_limits.items()
        }
        return copy


EVAL_SAMPLING_KEYS = [
    *["num_samples", "max_new_tokens", "temperature", "top_k", "top_p", "min_p"],
    *["stop_tokens", "stop_strings"],
]


ONLINE_KEYS = [
    *["sync_every_n_steps", "pairs_per_prompt", "comparisons_per_prompt", "skip_tied", "min_pairs"],
    *["steps_ahead", "server"],
]
DEFAULT_LOSS: Block = {"_component_": "torchtune.rlhf.loss.DPOLoss"}


class ReferenceConfig(Settings):
    sync_every_n_steps: int | None = Field(default=None, ge=1)
    mix: float = Field(default=1.0, gt=0, le=1)


class SuiteConfig(Settings):
    dataset: Block
    judge: Block
    num_prompts: int | None = Field(default=None, ge=1)
    sampling: Block | None = None


# Each has a meaning of its own after `eval/` in a metric's name.
RESERVED_NAMES = ("start", "change", "rewards", "training_judge")


class EvalConfig(Settings):
    num_prompts: int | None = Field(default=None, ge=0)  # stays None only with `dataset`, for all rows
    every_n_steps: int | None = Field(default=None, ge=1)
    judge: Block | None = None
    dataset: Block | None = None
    sampling: Block | None = None
    keep_best: str | None = None
    minimize: bool = False
    patience: int | None = Field(default=None, ge=1)
    split_seed: int | None = Field(default=None, ge=0)
    suites: dict[str, SuiteConfig] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _fill_in_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if values.get("num_prompts") is None and values.get("dataset") is None:
            values = values | {"num_prompts": 32}
        if isinstance(suites := values.get("suites") or {}, dict):  # a null removes one, or all
            values = values | {"suites": {str(name): one for name, one in suites.items() if one is not None}}
        return values

    @model_validator(mode="after")
    def _check_suite_names(self) -> Self:
        if wrong := [n for n in self.suites if n in RESERVED_NAMES or not re.fullmatch(r"[\w-]{1,100}", n)]:
            raise ConfigErrors(
                f"eval.suites.{name}: a name is up to 100 letters, digits, _ and -, and is none of "
                f"{', '.join(RESERVED_NAMES)}."
                for name in wrong
            )
        return self

    @property
    def best_metric(self) -> str | None:
        """The metric by which `best/` is chosen, if one is kept."""
        return self.keep_best or ("eval/win_rate" if self.patience else None)


AlarmName = Literal[
    "judges_disagree",
    "length",
    "collapse_empty",
    "collapse_repeating",
    "collapse_cut_off",
    "collapse_same_answer",
    "phrase",
    "trade_off",
    "suite_worse",
    "judge_at_chance",
]


class AlarmConfig(Settings):
    wanted_length: Literal["shorter", "longer"] | None = None
    wanted_phrases: list[str] = Field(default_factory=list)
    mute: list[AlarmName] = Field(default_factory=list)


class LoraConfig(Settings):
    rank: int = Field(default=16, ge=1, le=1024)
    alpha: float = Field(default=32.0, gt=0)
    quantize_base: bool = False
    merge: bool = True


class EnvironmentConfig(Settings):
    tools: list[str | Block] = Field(default_factory=list)
    factory: str | Block | None = None
    user: str | Block | None = None
    max_turns: int = Field(default=4, ge=1)
    max_added_tokens: int = Field(default=2048, ge=1)
    max_result_characters: int = Field(default=4000, ge=1)
    timeout_seconds: float = Field(default=60.0, gt=0, le=86400)
    max_open: int | None = Field(default=None, ge=1)
    patience_seconds: float = Field(default=0.5, ge=0, le=86400)

    @model_validator(mode="after")
    def _check_has_turns(self) -> Self:
        if not (self.tools or self.factory or self.user):
            raise ConfigErrors(["environment: needs tools, a factory or a user. For one turn, leave it out."])
        return self

    @property
    def reads_columns(self) -> bool:
        """Whether the model's input also depends on a row's other columns."""
        return bool(self.factory or self.user)


class ReplayConfig(Settings):
    dataset: Block
    share: float = Field(default=0.25, gt=0, le=0.9)
    loss: Block | None = None


def read_block(block: Any, schema: type[S], place: str) -> S:
    if not isinstance(block, dict):
        raise ConfigErrors([f"{place}: expected a block of keys, got {block!r}."])
    try:
        return parse_block(block, schema, place)
    except ConfigErrors as found:  # a check across keys names its block itself
        raise ConfigErrors(
            text.replace("environment.environment:", "environment:") for text in found.messages
        ) from None


def read_part_limits(block: Any, place: str) -> Block:
    checked = read_block(block, SamplingConfig, place)
    if others := [key for key in block if key not in PART_LIMITS]:
        raise ConfigErrors(
            f"{place}.{key}: is the same for all parts, so set sampling.{key}. A part may set "
            f"{', '.join(PART_LIMITS)}."
            for key in others
        )
    return {key: getattr(checked, key) for key in block}
