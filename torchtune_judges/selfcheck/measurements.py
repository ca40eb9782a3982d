"""Runs whole steps, and sets their memory beside the plan and their time beside the floor."""

import gc
import os
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from torchtune_judges.selfcheck.bench import Bench, take_steps
from torchtune_judges.selfcheck.floor import measure_floor
from torchtune_judges.selfcheck.table import Result
from torchtune_judges.training.memory import GIB, USABLE, device_capacity

# cuBLAS's workspaces are no tensors of ours, but torch counts them. The plan's reserve is for such things.
WORKSPACES = {"cuda": GIB / 4, "cpu": 0}


def memory_and_speed(bench: Bench) -> Iterator[Result]:
    world, work = bench.world, bench.timed_work
    cfg = bench.config(work, "timed")

    def warm_up() -> Any:
        recipe = bench.recipe(cfg)
        take_steps(recipe, 2)  # the optimizer has its state only in the second
        return recipe

    recipe, peak = _with_peak_bytes(warm_up, world.device)
    planned = recipe.run.plan.peak_bytes
    finding = f"{peak / GIB:.2f} GiB of tensors at the peak, {planned / GIB:.2f} planned"
    yield Result(peak <= planned + WORKSPACES[world.device.type], finding, "memory")

    take_steps(recipe, 2)
    step: dict[str, float] = world.from_main(recipe.run.folder.last_metrics() if world.is_main else {})
    del recipe
    gc.collect()  # the floor needs its memory
    floor = measure_floor(work, world.device.type, world.dtype)
    tokens = 2 * step["num_pairs"] * step["completion_tokens"]
    finding = (
        f"{tokens / step['step_seconds']:,.0f} tokens/s, against {tokens / floor.seconds:,.0f} at the floor: "
        f"{step['step_seconds'] / floor.seconds:.1f} x its time ({work.shape}, {work.prompts} x 2 a process, "
        f"{work.prompt_tokens} + {work.new_tokens} tokens; {floor.rates})"
    )
    yield Result("figure", finding, "speed")


def reserved_memory(bench: Bench) -> Iterator[Result]:
    """As on the smallest GPU that the plan accepts, with the cache released. Past that, torch raises."""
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
    torch.cuda.set_per_process_memory_fraction(min(1.0, limit / device_capacity(device)), device)
    try:
        take_steps(recipe, 3)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
    peak = torch.cuda.max_memory_reserved(device)
    yield Result(peak <= limit, f"three steps reserved {peak / GIB:.2f} GiB, of {limit / GIB:.2f} allowed")


def _with_peak_bytes(action: Callable[[], Any], device: torch.device) -> tuple[Any, int]:
    """The action's result, and the most bytes of new tensors that existed at once."""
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
