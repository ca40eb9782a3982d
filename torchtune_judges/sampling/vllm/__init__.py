"""Sampling on stock `vllm serve`, over HTTP.

Weights go through files, as a `Version`. On the main process, a `Keeper` for each server brings it to that
version and labels it so. Every process sends its own prompts, and takes only samples that carry the label.
"""

from torchtune_judges.sampling.vllm.sampler import ServerSampler

__all__ = ["ServerSampler"]
