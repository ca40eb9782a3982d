"""Checks that our models compute what transformers' do."""

import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.support.samplers import PROMPTS, STOPS
from tests.tiny import CPU, plain_logprobs, prompt_batch, random_ids
from torchtune_judges.config import SamplingConfig
from torchtune_judges.models.packing import CompletionBatch, PackedTokens
from torchtune_judges.models.weights import load_weights
from torchtune_judges.records import Completion
from torchtune_judges.sampling.local.sampler import LocalSampler

TEMPERATURE = 0.8


def load(source, device=CPU):
    model = source.arch.build_model(device, torch.float32).to_empty(device=device)
    load_weights(model, source.weights())
    return model


def assert_trains_as_transformers(model, plain):
    """Returns nothing, and leaves both with the gradient of the same sum of log-probs."""
    rng = random.Random(0)
    system = random_ids(rng, 9, 9)
    prompts = [system + random_ids(rng, 5, 12), random_ids(rng, 1, 1), system + random_ids(rng, 20, 20)]
    rows = [(prompt, random_ids(rng, 1, 14)) for prompt in 2 * prompts]
    batch = CompletionBatch.of([(p, Completion("", ids, "stop", [0.0] * len(ids))) for p, ids in rows], CPU)
    actual = model(batch.scoring, TEMPERATURE)[batch.scoring.mask]
    expected = torch.cat([plain_logprobs(plain, *row, TEMPERATURE) for row in rows])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    for logprobs in (actual, expected):
        (logprobs * torch.linspace(-1, 1, len(logprobs))).mean().backward()


def assert_samples_as_transformers(source, model, plain, scheduling=None, **keys):
    """There are too few slots for all prompts, so some start late, and some completions move."""
    cfg = SamplingConfig(
        max_new_tokens=12, stop_tokens=STOPS, temperature=TEMPERATURE, max_batch_size=8, **keys
    )
    sampler = LocalSampler(
        source.arch, source.tokenizer, cfg, model.device, torch.float32, scheduling=scheduling
    )
    sampler.load_weights(model)
    for rollout in sampler.sample(prompt_batch(PROMPTS[:7]), (0, 1)):
        for one in rollout.completions:
            expected = plain_logprobs(plain, rollout.prompt.token_ids, one.token_ids, TEMPERATURE)
            assert one.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    return sampler


def pack(rows):
    tokens = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=2)
    return PackedTokens.from_rows(tokens, torch.tensor([len(row) for row in rows]), CPU)


@torch.no_grad()
def assert_same_logits(decoder, hf):
    rng = random.Random(0)
    shared = random_ids(rng, 50, 50)
    rows = [
        shared + random_ids(rng, 5, 30),
        random_ids(rng, 1, 1),
        shared[:20],
        shared + random_ids(rng, 5, 30),
    ]
    packed = pack(rows)
    hidden = decoder.hidden_states(packed.tokens, packed.positions, lambda _, q, kv: packed.attend(q, kv))
    logits = hidden @ decoder.output_weight.T
    for row, cells in zip(rows, packed.cell_to_token, strict=True):
        torch.testing.assert_close(
            logits[cells[: len(row)]], hf(torch.tensor([row])).logits[0], atol=1e-4, rtol=0
        )
