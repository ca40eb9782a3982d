"""Turns judged prompts into new weights: examples, optimizer step, weight sync, prefetch, memory plan."""

from torchtune_judges.training.examples import Pair, PairBatch, Preferences, Weighted, WeightedBatch

__all__ = ["Pair", "PairBatch", "Preferences", "Weighted", "WeightedBatch"]
