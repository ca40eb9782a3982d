"""Signals, crashes and several nodes, through the real launcher."""

import multiprocessing
import socket
import subprocess
import sys
import time

import pytest

from tests.runs import ENV, assert_same_run, assert_same_weights
from tests.soak import soak
from tests.support.blocks import BY_COLUMN

pytestmark = pytest.mark.slow


def scripted(action, on_rank=1):
    return {"_component_": "tests.fakes.Scripted", "action": action, "on_rank": on_rank}


def seconds_since_the_judge_acted(run):
    return time.time() - float((run.folder / "acted").read_text())


def on_two_nodes(run, processes):
    """Each launcher's exit status and error output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = ["--nnodes", "2", "--rdzv_backend", "c10d", "--rdzv_id", "test", "--local_addr", "127.0.0.1"]
    command = run.command(processes=processes, launcher=[*flags, "--rdzv_endpoint", f"127.0.0.1:{port}"])
    logs = [run.folder / f"node{index}.log" for index in range(2)]
    nodes = []
    for log in logs:
        with log.open("w") as file:
            nodes.append(subprocess.Popen(command, cwd=run.folder, env=ENV, stderr=file))
    try:
        return [node.wait(240) for node in nodes], "".join(log.read_text() for log in logs)
    finally:
        for node in nodes:
            node.terminate()


def test_a_judge_that_raises_ends_all_processes_with_the_cause_once(new_run):
    run = new_run(judge=scripted("fail")).tune(processes=2, check=False)
    assert seconds_since_the_judge_acted(run) < 30
    before, root_cause = run.result.stderr.split("Root Cause")
    assert before.count("the judge broke") == root_cause.count("the judge broke") == 1
    assert "Connection" not in before


def test_a_killed_process_ends_the_other_node_too(new_run):
    run = new_run(judge=scripted("die"))
    statuses, output = on_two_nodes(run, processes=1)
    assert all(statuses) and seconds_since_the_judge_acted(run) < 30
    assert "rank 1 exited unexpectedly" in output


def test_hybrid_sharding_on_two_nodes_matches_one_process(new_run):
    keys = {
        "judge": BY_COLUMN,
        "optimizer": {"_component_": "torch.optim.SGD", "lr": 0.5},
        "clip_grad_norm": 0.3,
    }
    run = new_run("nodes", batch_size=1, hybrid_sharding=True, **keys)
    statuses, output = on_two_nodes(run, processes=2)
    assert statuses == [0, 0], output
    assert_same_weights(run.weights, new_run("one", **keys).train().weights, atol=2e-6)


def test_sigterm_to_the_launcher_saves_and_a_slow_judge_is_only_waited_for(new_run):
    run = new_run(judge=scripted("terminate_launcher"), resume_from_checkpoint=True).tune(
        processes=2, check=False
    )
    assert seconds_since_the_judge_acted(run) < 30
    step = len(run.metrics)
    assert f"Stopped after step {step}" in run.result.stderr and step == 1
    run.warm("judge.action=dawdle", processes=2)
    assert "Resuming from" in run.result.stderr and run.metrics[2]["seconds/wait"] > 1.5
    assert_same_run(run, new_run("whole", judge=BY_COLUMN).warm(processes=2))


def test_without_an_answer_from_all_the_last_checkpoint_stands(new_run):
    run = new_run(judge=scripted("ignore_termination"), stop_timeout_seconds=2).tune(processes=2, check=False)
    assert seconds_since_the_judge_acted(run) < 20
    assert "the last checkpoint stands" in run.result.stderr and not (run.output / "checkpoints").exists()


@pytest.mark.parametrize("processes", [None, 2])
def test_a_mistake_is_one_message_without_our_traceback(new_run, processes):
    stderr = new_run().tune("sampling.temprature=1", processes=processes, check=False).result.stderr
    assert (
        stderr.split("Root Cause")[0].count('sampling.temprature: unknown key. Did you mean "temperature"?')
        == 1
    )
    assert 'File "' not in stderr if processes is None else "torchtune_judges/" not in stderr


def test_a_short_soak(tmp_path):
    assert soak(tmp_path, kills=1, seed=0) == 1


def test_hybrid_shardings_groups_keep_to_the_time_out():
    script = """
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from torchtune_judges.processes import World
dist, seen = torch.distributed, []
dist.init_process_group("fake", store=FakeStore(), rank=4, world_size=6)
make = dist.distributed_c10d._new_process_group_helper
dist.distributed_c10d._new_process_group_helper = lambda *a, **k: seen.append(k["timeout"]) or make(*a, **k)
mesh = World(4, 6, torch.device("cpu"), torch.float32, replicas=2, timeout_seconds=77).mesh
print({t.seconds for t in seen}, [dist.get_process_group_ranks(g) for g in mesh.get_all_groups()])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "{77} [[1, 4], [3, 4, 5]]\n"


def test_a_run_ends_though_its_judge_has_forked_a_process_that_lives_on(new_run, monkeypatch):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60], daemon=True)
    monkeypatch.setattr("tests.fakes.Scripted.dawdle", lambda self: child.start())
    run = new_run(judge=scripted("dawdle", on_rank=0))
    monkeypatch.chdir(run.folder)
    run.train()
    assert child.is_alive()
    child.kill()
