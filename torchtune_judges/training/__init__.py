"""From judged prompts to new weights: examples, the optimizer step, weight sync and the memory plan."""

from torchtune_judges.training.examples import Pair, PairBatch, Preferences, Weighted, WeightedBatch

__all__ = ["Pair", "PairBatch", "Preferences", "Weighted", "WeightedBatch"]
