"""Sequence classifiers with one output, as the `reward_model` recipe trains them."""

from torchtune_judges.models.reward_models.inputs import Encoding, RewardInputs
from torchtune_judges.models.reward_models.source import open_reward_model

__all__ = ["Encoding", "RewardInputs", "open_reward_model"]
