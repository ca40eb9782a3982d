"""Samples completions from an unsharded copy of the policy."""

from torchtune_judges.sampling.sampler import Sampler

__all__ = ["Sampler"]
