"""Reward functions in TRL's calling convention. They import without torch.

Each is called with keywords, once per batch, and returns a float per completion, or None where it cannot
score one.
"""

from torchtune_judges.rewards.accuracy import (
    accuracy_reward,
    get_cosine_scaled_reward,
    reasoning_accuracy_reward,
)
from torchtune_judges.rewards.arguments import thread_safe
from torchtune_judges.rewards.shaping import (
    get_repetition_penalty_reward,
    get_soft_overlong_punishment,
    think_format_reward,
)

__all__ = [
    "accuracy_reward",
    "get_cosine_scaled_reward",
    "get_repetition_penalty_reward",
    "get_soft_overlong_punishment",
    "reasoning_accuracy_reward",
    "think_format_reward",
    "thread_safe",
]
