"""Reward functions in TRL's calling convention. They import without torch.

Each is called with keywords, once per batch, and returns a float per completion, or None where it cannot
score one.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torchtune_judges.config.components import Options, PositiveCount, check_arguments
from torchtune_judges.rewards.accuracy import (
    accuracy_reward,
    get_cosine_scaled_reward,
    keyword_reward,
    last_number_reward,
    reasoning_accuracy_reward,
)
from torchtune_judges.rewards.arguments import thread_safe
from torchtune_judges.rewards.code.reward import CodeReward
from torchtune_judges.rewards.criteria import config_criteria
from torchtune_judges.rewards.ifeval import ifeval_reward
from torchtune_judges.rewards.json_schema.reward import json_schema_reward
from torchtune_judges.rewards.rubric import RubricReward
from torchtune_judges.rewards.shaping import (
    get_repetition_penalty_reward,
    get_soft_overlong_punishment,
    think_format_reward,
)
from torchtune_judges.sandbox.process import Megabytes, Sandbox, Timeout

__all__ = [
    "accuracy_reward",
    "get_code_reward",
    "get_cosine_scaled_reward",
    "get_model_reward",
    "get_repetition_penalty_reward",
    "get_rubric_reward",
    "get_soft_overlong_punishment",
    "ifeval_reward",
    "json_schema_reward",
    "keyword_reward",
    "last_number_reward",
    "reasoning_accuracy_reward",
    "think_format_reward",
    "thread_safe",
]


@check_arguments
def get_code_reward(
    timeout: Timeout = 5.0,
    memory_mb: Megabytes = 1024,
    packages: Sequence[str] = (),
    workers: PositiveCount | None = None,
) -> Callable[..., list[float | None]]:
    """Returns a reward of 1.0 for Python that passes all of its row's tests in a sandbox, and else 0.0.

    It gives None if the sandbox itself fails. docs/checkers.md has the layouts of tests, and the limits.
    """
    return CodeReward(Sandbox(timeout, memory_mb, packages, workers))


@check_arguments
def get_model_reward(
    model: Any,
    label: int | str | None = None,
    include_prompt: bool = True,
    max_tokens: PositiveCount | None = None,
    batch_size: PositiveCount = 16,
    device: Any = None,
    include_reasoning: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Callable[..., list[float | None]]:
    """Returns a reward that scores with a Hugging Face classifier: its one output, or `label`'s log-odds.

    An input over `max_tokens` loses the start of its prompt. A completion that is too long alone gives None.
    """
    from torchtune_judges.models.judge_models import JudgeModel  # these load torch
    from torchtune_judges.rewards.model import ModelReward

    classifier = JudgeModel(model, revision, trust_remote_code, device, "classify")
    return ModelReward(classifier, label, include_prompt, include_reasoning, max_tokens, batch_size)


@check_arguments
def get_rubric_reward(
    model: Any,
    criteria: Options | None = None,
    column: str | None = None,
    base_url: str | None = None,
    reasoning: bool = False,
    include_reasoning: bool = False,
    max_consecutive_failures: PositiveCount = 20,
    **options: Any,
) -> Callable[..., list[float | None]]:
    """Returns a reward that asks `model` about each criterion: at `base_url`, or else in this process.

    The criteria are those in `criteria` and those in a row's `column`. The reward is the weight met over the
    sum of the positive weights, or None if a criterion could not be graded. `options` go to the back end;
    docs/configuration.md lists them.
    """
    own = config_criteria(criteria or {})
    return RubricReward(
        model, own, column, base_url, reasoning, include_reasoning, max_consecutive_failures, options
    )
