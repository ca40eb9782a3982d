"""The samples must be the same whatever the blocks' size, and however few there are."""

import dataclasses
import random

import pytest
import torch

from tests.support.episodes import EVERYTHING, Stage
from tests.support.parity import load
from tests.support.samplers import COARSE, PROMPTS, STOPS, make_sampler, sample_ids
from tests.tiers import slow_except
from tests.tiny import CPU, load_hf, plain_logprobs, prompt_batch
from torchtune_judges.config import SamplingConfig
from torchtune_judges.models import open_pretrained
from torchtune_judges.sampling.local.sampler import LocalSampler
from torchtune_judges.sampling.local.scheduler import CPU_SCHEDULING, Scheduler

UNPAGED = dataclasses.replace(CPU_SCHEDULING, block_tokens=512)  # one block holds a whole row
SMALL_BLOCKS = dataclasses.replace(CPU_SCHEDULING, block_tokens=4)
SCHEDULINGS = {"cpu": SMALL_BLOCKS, "gpu": dataclasses.replace(COARSE, block_tokens=4)}


@pytest.fixture
def preempted(monkeypatch):
    rows, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self, row: (rows.append(row), preempt(self, row)))
    return rows


def completions(sampler, prompts=PROMPTS):
    return [one for rollout in sampler.sample(prompt_batch(prompts), (0, 1)) for one in rollout.completions]


def assert_same_samples(actual, expected):
    assert [(c.token_ids, c.finish_reason) for c in actual] == [
        (c.token_ids, c.finish_reason) for c in expected
    ]
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=2e-4)


@pytest.mark.slow
def test_smollm2_samples_the_same_paged_and_unpaged_also_when_blocks_run_out(smollm2, preempted):
    source = open_pretrained(smollm2)
    prompts = [source.tokenizer.encode(text) for text in ["Once upon a time", 6 * "One, two, three. ", "Why"]]
    sampler = make_sampler(source, UNPAGED, stop_tokens=[], max_new_tokens=20)
    unpaged = completions(sampler, prompts)
    assert completions(sampler, prompts) == unpaged and not preempted
    for sampler.scheduling, sampler.cache_tokens in [(CPU_SCHEDULING, None), (CPU_SCHEDULING, 96)]:
        sampler.release_cache()
        assert_same_samples(completions(sampler, prompts), unpaged)
    assert preempted
    expected = plain_logprobs(load_hf(smollm2), prompts[1], unpaged[2].token_ids)
    assert unpaged[2].logprobs == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize("seed", slow_except(range(12), 0, 1, 2))
def test_any_blocks_slots_and_scheduling_give_the_same_samples_and_lose_no_block(source, seed):
    rng = random.Random(seed)
    keys = {"num_samples": rng.choice([2, 3, 5]), "stop_strings": rng.choice([[], ["a", "Z"]])}
    scheduling = dataclasses.replace(
        rng.choice([CPU_SCHEDULING, COARSE]), block_tokens=rng.choice([1, 3, 16])
    )
    limits = {"cache_tokens": rng.choice([1, 70, 100, 200]), "max_batch_size": rng.choice([5, 8, 64])}
    sampler = make_sampler(source, scheduling, **keys, **limits)
    assert_same_samples(completions(sampler), completions(make_sampler(source, UNPAGED, **keys)))
    assert sampler._scheduler.pool.num_free == sampler._scheduler.slots.layout.num_blocks


@pytest.mark.slow
@pytest.mark.parametrize("scheduling", SCHEDULINGS)
@pytest.mark.parametrize(
    "family", ["gemma2", "gpt_oss", "deepseek_v3", "gemma4_text", "qwen3_5_text", "lfm2"]
)
def test_a_preempted_row_goes_on_as_it_would_have_in_other_families(model_of, family, scheduling, preempted):
    source = open_pretrained(str(model_of(family)))

    def sample(scheduling, cache_tokens):
        cfg = SamplingConfig(max_new_tokens=24, stop_tokens=STOPS[:5], cache_tokens=cache_tokens)
        sampler = LocalSampler(source.arch, source.tokenizer, cfg, CPU, torch.float32, scheduling=scheduling)
        sampler.load_weights(load(source))
        return completions(sampler, PROMPTS[:5])

    assert_same_samples(sample(SCHEDULINGS[scheduling], 80), sample(UNPAGED, None))
    assert preempted


@pytest.mark.slow
@pytest.mark.parametrize("scheduling", SCHEDULINGS)
@pytest.mark.parametrize("family", ["agent", "qwen3_5_text"])
def test_episodes_are_the_same_when_blocks_run_out(agent, model_of, tmp_path, family, scheduling, preempted):
    def play(scheduling, **keys):
        folder, environment = agent, EVERYTHING | {"max_added_tokens": 300}
        if family != "agent":
            folder, environment = model_of(family), {"user": "tests.agents.follow_up", "max_added_tokens": 99}
            keys["stop_tokens"] = list(range(3, 33))
        return [
            one for _, one in Stage(folder, tmp_path, environment, 8, scheduling=scheduling, **keys).play()
        ]

    tight, roomy = play(SCHEDULINGS[scheduling], cache_tokens=1), play(UNPAGED)
    assert_same_samples(tight, roomy)
    assert [one.episode.messages for one in tight] == [one.episode.messages for one in roomy]
    assert preempted and max(one.episode.num_turns for one in tight) > 1


def test_a_prompts_samples_share_its_blocks(source, preempted):
    """Eight rows of 40 + 8 tokens run at once in room for 104."""
    keys = {"num_samples": 8, "max_new_tokens": 8, "stop_tokens": []}
    sampler, passes = make_sampler(source, SMALL_BLOCKS, cache_tokens=40 + 8 * 8, **keys), []
    sampler.engine.model.embedding.register_forward_hook(lambda _, args, __: passes.append(len(args[0])))
    prompts = [list(range(40, 80))]
    assert sample_ids(sampler, prompts) == sample_ids(make_sampler(source, UNPAGED, **keys), prompts)
    assert passes == [40] + 7 * [8] and not preempted


@pytest.mark.slow
@pytest.mark.parametrize("processes", [None, 2])
def test_a_run_with_a_small_cache_trains_on_the_same_pairs(new_run, processes):
    def train(name, *overrides):
        run = new_run(name, judge={"_component_": "tests.fakes.ByColumn"}, eval={"num_prompts": 4})
        run.set("sampling.max_new_tokens=40", "sampling.stop_tokens=[3,4,5]", "lora.rank=2", *overrides)
        return run.warm(processes=processes) if processes else run.train()

    assert train("small", "sampling.cache_tokens=160").pairs == train("roomy").pairs


@pytest.mark.cuda
@pytest.mark.parametrize("graphs", [False, True])
def test_rows_are_preempted_on_a_gpu(source, graphs, preempted):
    scheduling = dataclasses.replace(COARSE, block_tokens=16)
    sampler = make_sampler(source, scheduling, torch.device("cuda"), cuda_graphs=graphs, cache_tokens=128)
    assert_same_samples(completions(sampler), completions(make_sampler(source, UNPAGED)))
    assert preempted and sampler.uses_graphs == graphs
