"""`torchtune_judges.train`, for a caller that lives on."""

import gc
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from jupyter_client.manager import start_new_kernel
from omegaconf import OmegaConf
from torchtune_judges.recipes.online_dpo_distributed import Recipe

from examples import grpo
from tests.runs import ENV, assert_same_run
from torchtune_judges import InputError, RunError, Verdict, train


class Alphabetical:
    def judge(self, prompt, candidates):
        return candidates.index(min(candidates))


@pytest.mark.slow
def test_it_trains_as_tune_run_does(new_run):
    run = new_run("called")
    result = train(OmegaConf.to_container(run.config), "max_steps=2", judge=Alphabetical())
    assert (result.metrics, result.final) == (run.metrics, run.output / "final")
    assert_same_run(
        run, new_run("launched", judge={"_component_": "tests.test_train.Alphabetical"}, max_steps=2).tune()
    )


@pytest.mark.slow
def test_it_takes_a_forks_class_a_file_and_any_thread(new_run):
    run = new_run(clip=0.1)
    run.command()
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(train, run.folder / "config.yaml", recipe=grpo.Recipe).result()
    assert len(result.metrics) == 3 and "margin" not in result.metrics[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("act", "error"),
    [
        (lambda: 1 / 0, RunError),
        (lambda: signal.raise_signal(signal.SIGTERM), RunError),
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
    ],
)
def test_an_error_or_a_signal_saves_and_frees_the_folder(new_run, act, error):
    class Acts:
        def compare(self, rollouts):
            if rollouts[0].prompt.trainer_state.global_step == 1:
                act()
            return [Verdict("pair", 0)] * len(rollouts)

    run = new_run()
    with pytest.raises(error) as kept:
        train(run.config, judge=Acts())
    assert kept.value and "Resuming from" in run.warm("resume_from_checkpoint=true").result.stderr


def test_an_error_that_is_kept_does_not_keep_the_models(new_run):
    class Fails(Recipe):
        def loss_step(self, pairs):
            policies.append(weakref.ref(self.run.policy))
            raise ValueError("no")

    policies = []
    with pytest.raises(RunError, match="ValueError: no") as kept:
        train(new_run().config, recipe=Fails)
    gc.collect()
    assert kept.value and policies[0]() is None


def test_a_judges_class_in_place_of_an_object_is_refused(new_run):
    with pytest.raises(InputError, match=r"pass an object, Alphabetical\(\)"):
        train(new_run().config, judge=Alphabetical)


def test_three_mistakes_are_refused_together_before_torch_loads(new_run):
    run = new_run(bach_size=2).set("sampling.top_p=2", "dataset.promt_column=x")
    script = f"""
import sys, torchtune_judges
try:
    torchtune_judges.train({OmegaConf.to_container(run.config)})
except torchtune_judges.InputError as error:
    print(error, "slow:", [name for name in ("torch", "datasets", "transformers") if name in sys.modules])
"""
    printed = subprocess.check_output([sys.executable, "-c", script], env=ENV, text=True)
    assert "3 mistakes" in printed and "slow: []" in printed
    assert all(f"- {key}: " in printed for key in ("bach_size", "sampling.top_p", "dataset.promt_column"))


def test_under_torchrun_it_points_to_tune_run(new_run, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(InputError, match="use tune run"):
        train(new_run().config)


NOTEBOOK = """
import os, random, signal, sys, psutil, torchtune_judges
from torchtune_judges.rewards import accuracy_reward

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return handlers, dict(os.environ), psutil.Process().children(), random.getstate()

async def brief(completion_ids, **kwargs):
    return [-len(ids) for ids in completion_ids]

class Broken:
    def judge(self, prompt, candidates):
        raise KeyError("broken")

before = state()
try:
    torchtune_judges.train(config, judge=Broken())
except torchtune_judges.RunError as error:
    assert "broken" in str(error)
else:
    assert False
judge = torchtune_judges.RewardPairwiseJudge({"brief": brief, "right": accuracy_reward})
first, second = (torchtune_judges.train(config, "overwrite=true", judge=judge) for _ in range(2))
assert [line["loss"] for line in first.metrics] == [line["loss"] for line in second.metrics] != [None] * 3
assert (second.final / "model.safetensors").exists()
assert state() == before
assert not sys.modules["torch"].distributed.is_initialized()
"""


@pytest.mark.slow
def test_in_a_jupyter_kernel_it_runs_twice_after_an_error_and_leaves_nothing_behind(new_run, tmp_path):
    run = new_run(rows=[{"prompt": f"Q{i}", "solution": i} for i in range(20)])
    clean = {key: value for key, value in ENV.items() if "CACHE_CAPACITY" not in key}
    manager, client = start_new_kernel(env=clean)
    try:
        said = []
        cell = f"config = {OmegaConf.to_container(run.config)}\n{NOTEBOOK}"
        reply = client.execute_interactive(cell, timeout=240, output_hook=said.append)["content"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["status"] == "ok", "\n".join(reply.get("traceback", []))
    text = "".join(message["content"].get("text", "") for message in said)
    assert text.count("rows: 20 to train on") == 3 and "cpp extensions" not in text
