"""Whether a run that the plan accepts survives torch's caching allocator."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from benchmarks.allocator import MIB, CachingAllocator, replay
from benchmarks.shipped_memory import CARDS, CONTEXT_GIB, GPU_CONFIGS, Job, imagine, outcome
from tests.warm_start import call_warm
from torchtune_judges.errors import InputError
from torchtune_judges.training.memory import GIB, device_capacity


def test_a_segment_is_given_back_only_when_all_of_it_is_free():
    allocator = CachingAllocator(capacity=150 * MIB)
    allocator.free(allocator.allocate(100 * MIB))
    small = allocator.allocate(12 * MIB)
    assert allocator.reserved == 100 * MIB
    with pytest.raises(MemoryError):
        allocator.allocate(100 * MIB)
    allocator.free(small)
    allocator.allocate(100 * MIB, stream="another")
    assert allocator.peak_reserved == 100 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("name", GPU_CONFIGS)
def test_every_gpu_config_passes_its_plan_on_the_card_that_it_names(name):
    job = Job.of(name)
    assert imagine(name, job.gigabytes).plan().peak_bytes < CARDS[job.gigabytes] * GIB


def outcome_of(name, gigabytes):
    return outcome(imagine(name, gigabytes))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "gigabytes", "expected"),
    [
        ("llama3_2_1b_length", 24, "survives"),
        ("llama3_1_8b_length_lora lora.quantize_base=true", 24, "survives"),
        ("llama3_1_8b_length", 24, "refused"),
    ],
)
def test_a_shipped_config_is_refused_or_survives_three_steps(name, gigabytes, expected):
    assert call_warm(outcome_of, name, gigabytes).startswith(expected)


def reasoning_events():
    return imagine("qwen3_1_7b_reasoning", 40).trace(uneven_steps=[True, False, True]).events


def with_each_cache_in_one_segment(events, num_layers=28):
    sizes = Counter(event.size for event in events if event.size > GIB / 2 and "sampling" in event.phase)
    layers = [event.tensor for event in events if event.size == sizes.most_common(1)[0][0]]
    first = set(layers[::num_layers])
    rest = set(layers) - first
    kept = [event for event in events if event.tensor not in rest]
    return [one._replace(size=num_layers * one.size) if one.tensor in first else one for one in kept]


@pytest.mark.slow
def test_a_released_cache_goes_back_to_the_driver_so_that_step_2_fits():
    events, capacity = call_warm(reasoning_events), (CARDS[40] - CONTEXT_GIB) * GIB
    assert replay(events, capacity) <= capacity
    worst = with_each_cache_in_one_segment(events)
    assert replay(worst, capacity) <= capacity
    with pytest.raises(MemoryError, match="step 2"):
        replay([event for event in worst if event.tensor is not None], capacity)  # without `empty_cache`


@pytest.mark.slow
@pytest.mark.cuda
def test_three_steps_on_a_gpu_give_the_cache_back_each_time(new_run):
    keys = {"max_new_tokens": 600, "stop_tokens": list(range(3, 33))}
    recipe = new_run(device="cuda", sampling=keys, batch_size=40, epochs=3).recipe()
    recipe.run.sampler.keep_cache, release, given_back = False, recipe.run.sampler.release_cache, []

    def measured_release():
        cache = sum(layer.nbytes for layer in recipe.run.sampler._scheduler.slots.cache.layers)
        before = torch.cuda.memory_reserved()
        release()
        given_back.append((before - torch.cuda.memory_reserved()) / cache)

    recipe.run.sampler.release_cache = measured_release
    recipe.train()
    assert len(given_back) == 3 and min(given_back) > 0.5


@pytest.mark.parametrize(("fraction", "gib"), [(1.0, 80), (0.25, 20), (2e8, 80)])
def test_a_gpus_capacity_is_what_torch_may_use(monkeypatch, fraction, gib):
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: fraction)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * GIB))
    assert device_capacity(torch.device("cuda")) == gib * GIB


@pytest.mark.cuda
def test_the_plan_keeps_to_the_share_of_the_gpu_that_torch_may_use(new_run):
    torch.cuda.set_per_process_memory_fraction(2**27 / torch.cuda.get_device_properties().total_memory)
    try:
        with pytest.raises(InputError, match=r"of 0\.1 usable"):
            new_run(device="cuda", kernels="torch").recipe()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
