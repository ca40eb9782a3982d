import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from torchtune_judges.config import SamplingConfig
from torchtune_judges.kernels.reference import choose_tokens, truncate

FILTERS = [{}, {"top_k": 5}, {"top_p": 0.8}, {"min_p": 0.1}, {"top_k": 9, "top_p": 0.9, "min_p": 0.2}]


def transformers_probs(logits, cfg):
    logits = TopKLogitsWarper(cfg.top_k or logits.shape[1])(None, logits / cfg.temperature)
    return MinPLogitsWarper(cfg.min_p)(None, TopPLogitsWarper(cfg.top_p)(None, logits)).softmax(1)


@pytest.mark.parametrize("keys", [*FILTERS, {"top_p": 1e-6}, {"top_k": 5000}])
def test_filters_keep_the_tokens_that_transformers_keeps(keys):
    torch.manual_seed(0)
    logits, cfg = 2 * torch.randn(50, 300), SamplingConfig(**keys)
    assert torch.equal(truncate(logits.softmax(1), cfg) > 0, transformers_probs(logits, cfg) > 0)


@pytest.mark.parametrize("keys", FILTERS)
def test_sampled_frequencies_match_the_softmax(keys):
    torch.manual_seed(0)
    logits, draws, cfg = torch.randn(1, 23), 40_000, SamplingConfig(temperature=0.7, **keys)
    tokens, logprobs = choose_tokens(logits.expand(draws, -1), torch.rand(draws, 2), cfg)
    expected = transformers_probs(logits, cfg)[0]
    error = (torch.bincount(tokens[:, 0], minlength=23) / draws - expected).abs()
    assert (error <= 4 * (expected * (1 - expected) / draws).sqrt()).all()
    torch.testing.assert_close(logprobs, (logits[0] / 0.7).log_softmax(0)[tokens])


@pytest.mark.parametrize("noise", [0.0, 1 - 2**-24])
def test_extreme_noise_never_picks_a_filtered_token(noise):
    logits = torch.zeros(1, 103).index_fill(1, torch.tensor([44, 57]), 5)
    tokens, _ = choose_tokens(logits, torch.full((1, 2), noise), SamplingConfig(top_k=2))
    assert tokens.item() == (57 if noise else 44)
