"""Compares each part of a run with something independent, and measures complete steps.

Every rank must run each check to its end.
"""

import dataclasses
import gc
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM

from torchtune_judges.cli.selfcheck.bench import Bench, Result, take_steps
from torchtune_judges.cli.selfcheck.workloads import SHAPES, measure_floor
from torchtune_judges.config import SamplingConfig
from torchtune_judges.models.native import to_hf
from torchtune_judges.models.weights import full_weights
from torchtune_judges.sampling.local.sampler import LocalSampler
from torchtune_judges.training import Pair
from torchtune_judges.training.kernel_choice import compare_with_reference, import_fused, wants_triton
from torchtune_judges.training.memory import GIB, USABLE, allowed_fraction, device_capacity

# A step so large that a sampler which missed the weight sync is far off.
LEARNING_RATE = 0.1
LARGE_STEP = {"_component_": "torch.optim.SGD", "lr": LEARNING_RATE}
MAX_UPDATE_ERROR = {torch.float32: 1e-3, torch.bfloat16: 0.05}
MAX_SAMPLER_GAP = {torch.float32: 1e-4, torch.bfloat16: 0.05}

# torch counts cuBLAS's workspaces, which are not our tensors. The plan's reserve is for such things.
WORKSPACES = {"cuda": GIB / 4, "cpu": 0}


def kernels(bench: Bench) -> Iterator[Result]:
    world = bench.world
    if not wants_triton(bench.config(bench.quick_work, "kernels"), world):
        yield Result("skipped", "plain torch is in use")
        return
    arch = dataclasses.replace(SHAPES[bench.timed_work.shape].arch, qk_norm=True)
    sampling = SamplingConfig(temperature=0.9, top_k=50, top_p=0.9, min_p=0.01)
    for comparison in compare_with_reference(import_fused(world), arch, sampling, world):
        yield Result(comparison.agrees, comparison.finding, f"kernel {comparison.name}")


def collectives(bench: Bench) -> Iterator[Result]:
    """Checks the three collectives that FSDP uses. Rank r contributes r + 1."""
    world = bench.world
    size = 2**26 // world.size if world.device.type == "cuda" else 2**16
    own = torch.full((size,), world.rank + 1.0, device=world.device)
    gathered, total = own.new_empty(world.size, size), world.size * (world.size + 1) / 2
    for _ in range(2):  # the first call sets up the connections
        start = time.perf_counter()
        dist.all_gather(list(gathered), own)
        last = gathered[-1, -1].item()
        seconds = time.perf_counter() - start
    is_right = last == world.size and bool((torch.arange(1, last + 1, device=own.device) == gathered.T).all())
    dist.reduce_scatter(own, list(gathered + world.rank))
    is_right &= bool((own == world.size * world.rank + total).all())
    dist.all_reduce(own.fill_(world.rank + 1))
    is_right &= bool((own == total).all())
    rate = f"; gathers {gathered.nbytes / seconds / 1e9:.1f} GB/s" if world.size > 1 else ""
    yield Result(is_right, f"all-gather, reduce-scatter and all-reduce on {world.size}{rate}")


def graph_capture(bench: Bench) -> Iterator[Result]:
    world = bench.world
    if world.device.type != "cuda":
        yield Result("skipped", "needs a GPU")
        return
    recipe = bench.recipe(bench.config(bench.quick_work, "graphs"))
    eager_cfg = recipe.cfg.sampling.model_copy(update={"cuda_graphs": False})
    eager = LocalSampler(
        recipe.run.source.arch, recipe.run.source.tokenizer, eager_cfg, world.device, world.dtype
    )
    eager.load_weights(recipe.run.policy)
    [batch] = next(iter(recipe.run.loader))[1]
    replayed, expected = (
        [c.token_ids for rollout in sampler.sample(batch, (0, 0)) for c in rollout.completions]
        for sampler in (recipe.run.sampler, eager)
    )
    same = sum(ours == plain for ours, plain in zip(replayed, expected, strict=True))
    finding = f"{same} of {len(expected)} completions are as without graphs"
    if not recipe.run.sampler.uses_graphs:
        finding = "a graph failed; see the warning"
    yield Result(recipe.run.sampler.uses_graphs and same == len(expected), finding)


def sharded_step(bench: Bench) -> Iterator[Result]:
    """Compares an update with that of transformers in fp32, on all ranks' pairs, one sequence at a time."""
    world = bench.world
    recipe = bench.recipe(bench.config(bench.quick_work, "step", optimizer=LARGE_STEP))
    pairs, before = _sample_pairs(recipe), _weights(recipe)
    recipe.run.learner.update(pairs, recipe.loss_step)
    after = _weights(recipe)

    model = AutoModelForCausalLM.from_pretrained(recipe.cfg.pretrained, dtype=torch.float32).to(world.device)
    all_pairs = world.gather_lists(pairs)
    for pair in all_pairs:
        margin = _logprob(model, pair, pair.chosen.token_ids) - _logprob(model, pair, pair.rejected.token_ids)
        # The reference is the same model, without a gradient.
        (-F.logsigmoid(0.1 * (margin - margin.detach())) / len(all_pairs)).backward()
    expected = LEARNING_RATE * _flat(
        {name: parameter.grad.cpu() for name, parameter in model.named_parameters()}
    )
    error = float((_flat(before) - _flat(after) - expected).norm() / expected.norm())
    yield Result(
        error <= MAX_UPDATE_ERROR[world.dtype], f"the update is off by {error:.1e} from transformers'"
    )


def weight_sync(bench: Bench) -> Iterator[Result]:
    recipe = bench.recipe(bench.config(bench.quick_work, "sync", optimizer=LARGE_STEP))

    def sample_and_step() -> float:
        return recipe.run.learner.update(_sample_pairs(recipe), recipe.loss_step).metrics["sampler_gap"]

    sample_and_step()
    stale = sample_and_step()
    recipe.run.sampler.load_weights(recipe.run.policy)
    fresh = sample_and_step()
    passed = fresh <= min(MAX_SAMPLER_GAP[bench.world.dtype], stale / 4)
    yield Result(passed, f"sampler_gap is {fresh:.1e} after a sync, and {stale:.1e} without")


def save_and_resume(bench: Bench) -> Iterator[Result]:
    cfg = bench.config(bench.quick_work, "resume", resume_from_checkpoint=True)
    saved = bench.recipe(cfg)
    take_steps(saved, 2)
    saved.run.checkpoints.save()
    resumed = bench.recipe(cfg)
    ours, expected = _state(resumed), _state(saved)
    same = sum(torch.equal(tensor, expected[name]) for name, tensor in ours.items())
    passed = same == len(expected) and _sample_pairs(resumed) == _sample_pairs(saved)
    yield Result(passed, f"{same} of {len(expected)} tensors came back bit for bit; next samples compared")


def _sample_pairs(recipe: Any) -> list[Pair]:
    step, [batch] = next(iter(recipe.run.loader))
    return [Pair(r.prompt.token_ids, *r.completions) for r in recipe.run.sampler.sample(batch, (0, step))]


def _weights(recipe: Any) -> dict[str, Tensor]:
    parts = (to_hf(*item, recipe.run.source.arch) for item in full_weights(recipe.run.policy, torch.float32))
    return {name: tensor for part in parts for name, tensor in part.items()}


def _state(recipe: Any) -> dict[str, Tensor]:
    """Returns the weights and the optimizer's state, unsharded."""
    moments = recipe.run.learner.optimizer.state_dict()["state"]
    state = {f"{index}.{key}": value for index, values in moments.items() for key, value in values.items()}
    return dict(full_weights(recipe.run.policy.state_dict() | dict(sorted(state.items())), torch.float32))


def _flat(tensors: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def _logprob(model: Any, pair: Pair, completion_ids: Sequence[int]) -> Tensor:
    ids, start = torch.tensor([*pair.prompt_ids, *completion_ids], device=model.device), len(pair.prompt_ids)
    return -F.cross_entropy(model(ids[None]).logits[0, start - 1 : -1], ids[start:], reduction="sum")


def memory_and_speed(bench: Bench) -> Iterator[Result]:
    world, work = bench.world, bench.timed_work
    cfg = bench.config(work, "timed")

    def warm_up() -> Any:
        recipe = bench.recipe(cfg)
        take_steps(recipe, 2)  # the optimizer's state exists only from the second step on
        return recipe

    recipe, peak = _with_peak_bytes(warm_up, world.device)
    planned = recipe.run.plan.peak_bytes
    finding = f"{peak / GIB:.2f} GiB of tensors at the peak, {planned / GIB:.2f} planned"
    yield Result(peak <= planned + WORKSPACES[world.device.type], finding, "memory")

    take_steps(recipe, 2)
    step: dict[str, float] = world.from_main(recipe.run.folder.last_metrics() if world.is_main else {})
    del recipe
    gc.collect()  # `measure_floor` needs the memory
    floor = measure_floor(work, world.device.type, world.dtype)
    tokens = 2 * step["num_pairs"] * step["completion_tokens"]
    finding = (
        f"{tokens / step['step_seconds']:,.0f} tokens/s, against {tokens / floor.seconds:,.0f} at the floor: "
        f"{step['step_seconds'] / floor.seconds:.1f} x its time ({work.shape}, {work.prompts} x 2 a process, "
        f"{work.prompt_tokens} + {work.new_tokens} tokens; {floor.rates})"
    )
    yield Result("figure", finding, "speed")


def reserved_memory(bench: Bench) -> Iterator[Result]:
    """Trains under the smallest memory limit that the plan accepts, cache released. torch raises past it."""
    device = bench.world.device
    if device.type != "cuda":
        yield Result("skipped", "needs a GPU")
        return
    gc.collect()
    recipe = bench.recipe(bench.config(bench.timed_work, "reserved"))
    recipe.run.sampler.keep_cache = False
    limit = recipe.run.plan.peak_bytes / USABLE + WORKSPACES["cuda"]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    allowed = allowed_fraction(device)
    torch.cuda.set_per_process_memory_fraction(allowed * min(1.0, limit / device_capacity(device)), device)
    try:
        take_steps(recipe, 3)
    finally:
        torch.cuda.set_per_process_memory_fraction(allowed, device)
    peak = torch.cuda.max_memory_reserved(device)
    yield Result(peak <= limit, f"three steps reserved {peak / GIB:.2f} GiB, of {limit / GIB:.2f} allowed")


def _with_peak_bytes(action: Callable[[], Any], device: torch.device) -> tuple[Any, int]:
    """Returns the action's result, and the peak bytes of the tensors that it allocated."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return action(), torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler writes into the table
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = action()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return result, max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))
