import gc
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from benchmarks.workloads import SHAPES, WORKLOADS
from tests.runs import ENV, Run
from tests.support.updates import random_pairs
from tests.warm_start import call_warm
from torchtune_judges.config import Config, SamplingConfig
from torchtune_judges.config.blocks import LoraConfig
from torchtune_judges.errors import InputError
from torchtune_judges.processes import World
from torchtune_judges.processes.cpu import tune_for_cpu
from torchtune_judges.training.memory import GIB, plan_memory

ADAMW = {"_component_": "torch.optim.AdamW"}


def plan(name, gib=79, processes=1, **keys):
    work = WORKLOADS[name]
    arch = SHAPES[work.shape].arch
    keys |= {"sampling": SamplingConfig(max_new_tokens=work.new_tokens), "batch_size": work.prompts}
    cfg = Config(output_dir="", dataset={}, judge={}, optimizer=ADAMW, **keys)
    world = World(0, processes, torch.device("cuda"), torch.bfloat16)
    return plan_memory(arch, cfg, world, work.prompt_tokens, capacity=gib * GIB)


def test_a_tight_run_gets_a_smaller_micro_batch_then_gives_up_its_cache():
    roomy, tight, tighter = (plan("1.5b-long", gib) for gib in (200, 62, 45))
    assert roomy.micro_batch_tokens > tight.micro_batch_tokens >= 512 + 2 * 1024
    assert (tight.keep_cache, tighter.keep_cache) == (True, False)


def test_a_run_that_cannot_fit_is_refused_with_what_would_help():
    with pytest.raises(
        InputError, match=r"needs about \d+.* more GPUs.*enable_activation_checkpointing=true"
    ):
        plan("3b", gib=40)
    assert plan("3b", gib=40, processes=8).peak_bytes < 40 * GIB
    assert plan("3b", gib=40, check_memory=False).peak_bytes > 40 * GIB


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        ("qwen2.5-0.5b", 1, False, False, "triton"),
        ("qwen2.5-0.5b", 32, False, True, "torch"),
        ("llama3.1-8b", 8, True, True, "triton"),
        ("qwen2.5-0.5b", 8, True, True, "triton", "lora"),
        ("qwen2.5-0.5b", 8, True, True, "triton", "servers"),
    ],
    ids=str,
)
def test_the_plan_is_at_most_15_percent_above_the_traced_peak_and_never_below(case):
    pytest.importorskip("triton")
    from benchmarks.traced_memory import Case, planned_and_traced

    case = Case(*case[:5], lora=LoraConfig() if "lora" in case else None, servers="servers" in case)
    planned, traced = call_warm(planned_and_traced, case)  # the trace needs a process group of its own
    assert traced <= planned <= 1.15 * traced


def test_micro_batches_keep_to_both_limits_and_lose_no_pair(new_run):
    recipe, seen = new_run(batch_size=3, micro_batch_tokens=50).recipe(), []
    pairs = random_pairs(0, 30)
    recipe.run.learner.update(pairs, lambda batch: seen.append(batch) or recipe.loss_step(batch))
    assert [pair for batch in seen for pair in batch] == pairs and 10 < len(seen) < 30
    assert all(len(batch) <= 3 and sum(pair.num_tokens for pair in batch) <= 50 for batch in seen)


def print_growth_over_160_steps(folder, model):
    gc.set_threshold(700)  # Python's default, which a user's run has
    first, last = 120, 280  # the alarms' window of the latest prompts is full by then
    run = Run(Path(folder), model, max_steps=last, epochs=30, judge={"_component_": "tests.fakes.ByColumn"})
    recipe = run.recipe()
    log_step, resident, objects = recipe.run.reporter.log_step, {}, {}

    def measure(step, *args):
        log_step(step, *args)
        if step in (first, last):
            tune_for_cpu()  # gives free pages back, which come and go by megabytes
            resident[step] = psutil.Process().memory_info().rss
        if step in (first - 1, last):  # outside those two readings, since the list itself takes megabytes
            gc.collect()
            objects[step] = len(gc.get_objects())

    recipe.run.reporter.log_step = measure
    recipe.train()
    print(resident[last] - resident[first], objects[last] - objects[first - 1])


@pytest.mark.slow
def test_resident_memory_is_flat_over_160_steps(tmp_path, model):
    # In a process of its own: here, it would touch more and more of the heap that earlier tests have freed.
    script = f"import sys, {__name__} as test; test.print_growth_over_160_steps(*sys.argv[1:])"
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "run", model], env=ENV)
    resident, objects = map(int, output.split()[-2:])
    print(resident, objects)
    assert resident < 4 * 2**20
    assert objects < 160


@pytest.mark.slow
def test_products_of_ever_new_shapes_do_not_pile_up_memory():
    script = """
import psutil, torch
from torchtune_judges.models.linear import onednn_linear
from torchtune_judges.processes import cpu
cpu._set_allocator = lambda **limits: None
cpu.tune_for_cpu()
x, weight = torch.randn(700, 64), torch.randn(256, 64)
for rows in range(700, 100, -1):
    onednn_linear(x[:rows], weight)
    if rows in (500, 101):
        print(psutil.Process().memory_info().rss)
"""
    env = {key: value for key, value in ENV.items() if "CACHE_CAPACITY" not in key}
    # glibc then returns each freed result to the system. Otherwise it keeps a few MiB, by chance.
    env["MALLOC_MMAP_THRESHOLD_"] = str(2**16)
    before, after = map(int, subprocess.check_output([sys.executable, "-c", script], env=env).split())
    assert after - before < 4 * 2**20


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["reward model", "llm", "eval.judge", "own module"])
def test_a_judges_model_is_planned_for(new_run, model, classifier, monkeypatch, kind):
    reward = {
        "_component_": "torchtune_judges.rewards.get_model_reward",
        "model": str(classifier),
        "label": 0,
    }
    rewards = {"_component_": "torchtune_judges.RewardPairwiseJudge", "rewards": {"r": reward}}
    keys, folder = {
        "reward model": ({"judge": rewards}, classifier),
        "llm": ({"judge": {"_component_": "torchtune_judges.LLMPairwiseJudge", "model": str(model)}}, model),
        "eval.judge": ({"eval": {"num_prompts": 0, "judge": rewards}}, classifier),
        "own module": ({"judge": {"_component_": "tests.fakes.HoldsModel", "path": str(model)}}, model),
    }[kind]
    weights = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    plain, run = (
        new_run("plain", micro_batch_tokens=99).recipe().run.plan.peak_bytes,
        new_run(micro_batch_tokens=99, **keys),
    )
    assert run.recipe().run.plan.peak_bytes >= plain + weights
    monkeypatch.setattr("torchtune_judges.training.memory.device_capacity", lambda device: plain / 0.92 + 1)
    with pytest.raises(InputError, match="for the judges' models"):
        run.set("sampling.max_batch_size=8").recipe()
