"""The built-in sampler on a tiny model, with prompts for it."""

import dataclasses
import random

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.tiny import (
    CPU,
    EOS,
    load_decoder,
    prompt_batch,
    random_ids,
)
from torchtune_judges.config import SamplingConfig
from torchtune_judges.sampling.local.sampler import LocalSampler
from torchtune_judges.sampling.local.scheduler import GPU_SCHEDULING

STOPS = list(range(3, 18))
COARSE = dataclasses.replace(GPU_SCHEDULING, tokens_per_check=5, span_multiple=16, prefill_tokens=64)
RNG = random.Random(0)
# The pad id is EOS, and it stands inside and at the end of prompts too.
PROMPTS = [[EOS], [5, EOS, 9, EOS], *(random_ids(RNG, 2, 40) for _ in range(9))]


def make_sampler(source, scheduling=None, device=CPU, dtype=torch.float32, **keys):
    cfg = SamplingConfig(**{"max_new_tokens": 24, "stop_tokens": STOPS} | keys)
    sampler = LocalSampler(source.arch, source.tokenizer, cfg, device, dtype, scheduling=scheduling)
    sampler.load_weights(load_decoder(source, device))
    return sampler


def sample_ids(sampler, prompts=PROMPTS, seed=(0, 1), rows=None):
    return [[c.token_ids for c in r.completions] for r in sampler.sample(prompt_batch(prompts, rows), seed)]


class TracedSteps:
    """Stands in for CUDA graphs: it replays a step's recorded kernels, and runs none of its Python."""

    def __init__(self):
        self.traces = {}
        self.replays = 0
        self.failure = None

    def run(self, key, step, live_rows):
        if key in self.traces:
            with torch.inference_mode():
                self.traces[key]()
            self.replays += 1
        else:
            self.traces[key] = make_fx(lambda: step())()  # reading a tensor's value raises here
