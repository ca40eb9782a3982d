import dataclasses
import re

import pytest
import torch

from tests.support.samplers import COARSE, PROMPTS, STOPS, TracedSteps, make_sampler, sample_ids
from tests.tiers import slow_except
from tests.tiny import (
    EOS,
    FAMILIES,
    VOCAB,
    load_decoder,
    load_hf,
    plain_logprobs,
    prompt_batch,
)
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.models import open_pretrained
from torchtune_judges.sampling.local.scheduler import CPU_SCHEDULING, Scheduler


def assert_greedy_matches_transformers(folder, **options):
    sampler, hf = make_sampler(open_pretrained(str(folder)), temperature=0.0, **options), load_hf(folder)
    for prompt, samples in zip(PROMPTS, sample_ids(sampler), strict=True):
        ids = torch.tensor([prompt])
        keys = {"max_new_tokens": 24, "eos_token_id": [EOS, *STOPS], "pad_token_id": EOS, "do_sample": False}
        expected = hf.generate(ids, attention_mask=torch.ones_like(ids), **keys)[0, len(prompt) :].tolist()
        assert samples == [expected, expected]


@pytest.mark.parametrize("family", slow_except(FAMILIES, "llama", "qwen3"))
@pytest.mark.parametrize("prepacked", [True, False])
def test_greedy_sampling_matches_transformers_on_a_ragged_batch(model_of, family, prepacked, request):
    if not prepacked:
        request.getfixturevalue("plain_linear")
    assert_greedy_matches_transformers(model_of(family))


@pytest.mark.cuda
@pytest.mark.parametrize("graphs", [False, True])
def test_greedy_sampling_matches_transformers_on_a_gpu(model, graphs):
    assert_greedy_matches_transformers(
        model, device=torch.device("cuda"), cuda_graphs=graphs, max_batch_size=8
    )


def test_first_token_frequencies_match_transformers_softmax(model, source):
    sampler = make_sampler(source, max_new_tokens=1, temperature=0.5, max_batch_size=4096)
    tokens = torch.tensor(sample_ids(sampler, [[7, 8, 9]] * 5000)).flatten()
    expected = (load_hf(model)(torch.tensor([[7, 8, 9]])).logits[0, -1] / 0.5).softmax(0)
    error = (torch.bincount(tokens, minlength=VOCAB) / len(tokens) - expected).abs()
    assert (error <= 4 * (expected / len(tokens)).sqrt() + 2 / len(tokens)).all()


def test_logprobs_are_those_before_filtering_at_the_temperature(model, source):
    hf = load_hf(model)
    for rollout in make_sampler(source, temperature=0.7, top_k=20).sample(prompt_batch(PROMPTS), (0, 1)):
        for c in rollout.completions:
            expected = plain_logprobs(hf, rollout.prompt.token_ids, c.token_ids, 0.7)
            torch.testing.assert_close(torch.tensor(c.logprobs), expected, atol=1e-4, rtol=0)


def test_each_completion_says_why_it_ended_and_its_text_is_clean(source):
    rollouts = make_sampler(source).sample(prompt_batch(PROMPTS * 8), (0, 1))
    completions = [c for rollout in rollouts for c in rollout.completions]
    assert {c.finish_reason for c in completions} == {"stop", "length"}
    assert any(token < EOS for c in completions for token in c.token_ids)
    for c in completions:
        assert not {EOS, *STOPS} & set(c.token_ids[:-1]) and "<|" not in c.text
        assert (c.finish_reason == "stop") == (c.token_ids[-1] in {EOS, *STOPS})
        assert c.finish_reason == "stop" or len(c.token_ids) == 24


@pytest.mark.slow
@pytest.mark.parametrize("scheduling", [CPU_SCHEDULING, COARSE])
@pytest.mark.parametrize("slots", [2, 5, 64])
def test_samples_do_not_depend_on_slots_order_or_scheduling(source, scheduling, slots):
    alone = [sample_ids(make_sampler(source), [p], rows=[row])[0] for row, p in enumerate(PROMPTS)]
    sampler = make_sampler(source, scheduling, max_batch_size=slots)
    assert sample_ids(sampler) == alone
    assert sample_ids(sampler, PROMPTS[::-1], rows=range(len(PROMPTS))[::-1]) == alone[::-1]


def test_samples_differ_by_seed_step_row_and_index(source):
    sampler = make_sampler(source, stop_tokens=[])
    runs = [sample_ids(sampler, [[7, 8]] * 2, seed) for seed in [(0, 1), (0, 2), (1, 1)]]
    assert len({tuple(ids) for run in runs for samples in run for ids in samples}) == 12


def test_a_cpu_runs_each_prompt_once_and_no_finished_row(source):
    sampler, counted = make_sampler(source), []
    sampler.engine.model.embedding.register_forward_hook(
        lambda module, args, output: counted.append(len(output))
    )
    prompts = [[40 + i] * (i + 1) for i in range(6)]
    samples = sample_ids(sampler, prompts)
    assert sum(counted) == sum(map(len, prompts)) + sum(len(ids) - 1 for pair in samples for ids in pair)


def test_the_decode_step_can_be_replayed_without_the_host(source, monkeypatch, plain_linear):
    keys = {"top_k": 100, "top_p": 0.95, "min_p": 0.01, "max_batch_size": 8}
    sampler, traced = (
        make_sampler(source, dataclasses.replace(COARSE, span_multiple=64), **keys),
        TracedSteps(),
    )
    monkeypatch.setattr(Scheduler, "_graphs", property(lambda _: traced, lambda *_: None), raising=False)
    actual = sample_ids(sampler)
    monkeypatch.undo()
    assert traced.replays > 20 and actual == sample_ids(make_sampler(source, **keys))


def test_stop_tokens_may_be_text(source):
    assert make_sampler(source, stop_tokens=["<|endoftext|>", "!"]).stops.ids == {0, EOS, 3}
    with pytest.raises(InputError, match="'two' is not one token"):
        make_sampler(source, stop_tokens=["two"])


def test_a_broken_policy_is_reported_not_sampled_from(source):
    sampler, policy = make_sampler(source), load_decoder(source)
    policy.norm.weight.data[0] = torch.nan
    sampler.load_weights(policy)
    with pytest.raises(RunError, match="not finite"):
        sample_ids(sampler)


@pytest.mark.parametrize("scheduling", [CPU_SCHEDULING, COARSE])
def test_a_stop_string_ends_a_completion_with_the_token_that_completes_it(source, scheduling):
    def completions(**keys):
        sampler = make_sampler(source, scheduling, stop_tokens=[], max_batch_size=8, **keys)
        return [
            one for rollout in sampler.sample(prompt_batch(PROMPTS), (0, 1)) for one in rollout.completions
        ]

    free = completions()
    stretches = (
        re.search("[ -~]{2}", one.text[skip:]) for one, skip in zip(free, [0, 3, 9, 14] * 2, strict=False)
    )
    strings = [found[0] for found in stretches if found]
    stopped = completions(stop_strings=strings)
    for whole, actual in zip(free, stopped, strict=True):
        texts = [source.tokenizer.decode(whole.token_ids[: n + 1]) for n in range(len(whole.token_ids))]
        ends = [n + 1 for n, text in enumerate(texts) if any(string in text for string in strings)]
        assert actual.token_ids == whole.token_ids[: min(ends, default=None)]
        assert len(actual.logprobs) == len(actual.token_ids)
        assert actual.finish_reason == ("stop" if ends else whole.finish_reason)
        assert actual.text.endswith(tuple(strings)) == bool(ends)
    assert 3 < sum(one.text.endswith(tuple(strings)) for one in stopped) < len(stopped)


@pytest.mark.parametrize(
    ("text", "message"), [("", "an empty one"), ("<|im_start|>", "Put it in stop_tokens")]
)
def test_a_stop_string_that_cannot_work_is_refused(source, text, message):
    with pytest.raises(InputError, match=message):
        make_sampler(source, stop_strings=[text])
