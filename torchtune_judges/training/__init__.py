"""Turns judged prompts or stored rows into new weights: examples, optimizer step, weight sync and memory."""

from torchtune_judges.training.examples import Pair, PairBatch, Preferences, Weighted, WeightedBatch
from torchtune_judges.training.reward_examples import RewardBatch, RewardPair
from torchtune_judges.training.stored_examples import StoredBatch, StoredExample, accuracy

__all__ = [
    "Pair",
    "PairBatch",
    "Preferences",
    "RewardBatch",
    "RewardPair",
    "StoredBatch",
    "StoredExample",
    "Weighted",
    "WeightedBatch",
    "accuracy",
]
