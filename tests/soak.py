"""Kills a two-process run with SIGKILL at random moments, resumes it, and compares with an undisturbed run.

python -m tests.soak --kills 20 --seed 0 [key=value ...]
"""

import argparse
import random
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.runs import ENV, Run, assert_same_run
from tests.tiny import write_model


def logged_steps(run):
    path = run.output / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def saving(run):
    return set(run.output.glob("checkpoints/.*.partial"))


def wait_until(condition, launcher):
    deadline = time.monotonic() + 120
    while not condition():
        assert launcher.poll() is None, "the run ended before it could be killed"
        assert time.monotonic() < deadline, "the run is stuck"
        time.sleep(0.002)


def freeze_in_a_save(run, rng, launcher):
    """A save lasts only milliseconds here, so the workers are held still at a random point of one."""
    workers = launcher.children()
    while True:
        wait_until(lambda: saving(run), launcher)
        time.sleep(rng.uniform(0, 0.02))
        for worker in workers:
            worker.suspend()
        if saving(run):
            return
        for worker in workers:
            worker.resume()


def kill_once(run, rng, during_save, after_step=0):
    """Kills one worker, or everything, soon after the run gets further than it has been before."""
    reached = max(after_step, logged_steps(run))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    launcher = psutil.Popen(run.command(processes=2), cwd=run.folder, env=ENV, **quiet)
    wait_until(lambda: logged_steps(run) > reached, launcher)
    workers = launcher.children()
    if during_save:
        freeze_in_a_save(run, rng, launcher)
    else:
        time.sleep(rng.uniform(0, 0.4))
    torn = bool(saving(run))
    for process in rng.choice([workers[:1], workers[1:], [*workers, launcher]]):
        process.kill()
    for process in workers:
        with suppress(psutil.NoSuchProcess):
            process.resume()
    launcher.wait(30)
    return torn


def soak(folder, kills, seed, overrides=()):
    """Returns how many kills came during a save."""
    rng, model = random.Random(seed), write_model(folder / "model")
    keys = {
        "max_steps": 6 * kills + 20,
        "epochs": 100,
        "save_every_n_steps": 2,
        "resume_from_checkpoint": True,
        "eval": {"num_prompts": 3, "every_n_steps": 3},
    }
    disturbed, undisturbed = (Run(folder / name, model, **keys).set(*overrides) for name in ("a", "b"))
    torn = sum(kill_once(disturbed, rng, during_save=index % 2 == 0) for index in range(kills))
    assert_same_run(disturbed.warm(processes=2), undisturbed.warm(processes=2))
    return torn


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        torn = soak(Path(name), args.kills, args.seed, args.overrides)
    print(f"After {args.kills} kills, {torn} of them during a save, it equals an undisturbed run.")
