"""Samples on unmodified `vllm serve`, over HTTP.

Weights travel as files (`WeightFiles`). On rank 0, a `ServerUpdater` for each server loads them there and
sets the server's weight version. Every rank sends its own prompts, and accepts only samples of that version.
"""

from torchtune_judges.sampling.vllm.sampler import VLLMSampler

__all__ = ["VLLMSampler"]
