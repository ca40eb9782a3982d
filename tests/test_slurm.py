"""Runs the batch scripts with stand-ins for Slurm's commands, which note their arguments."""

import os
import signal
import subprocess
import time

import pytest

from tests.runs import ROOT

pytestmark = pytest.mark.slow

COMMANDS = {
    "scontrol": '[ "$1" != show ] || printf "node1\\nnode2\\n"',
    "srun": 'case "$*" in *tune*) echo $$ >step; [ -n "$STATUS" ] && exit $STATUS;; esac; exec sleep 20',
    "scancel": "kill $(cat step)",
    "getent": "echo 192.0.2.2 STREAM node2",
    "curl": "",
}


@pytest.mark.parametrize("script", ["slurm.sh", "slurm_servers.sh"])
@pytest.mark.parametrize("status", ["", "0", "1"], ids=["time limit", "finished", "failed"])
def test_a_job_is_requeued_at_its_time_limit_and_only_then(tmp_path, script, status):
    for name, body in COMMANDS.items():
        (tmp_path / name).write_text(f'#!/bin/sh\necho "{name} $*" >> calls\n{body}\n')
        (tmp_path / name).chmod(0o755)
    slurm = {
        "JOB_ID": "7",
        "JOB_NODELIST": "node[1-2]",
        "NNODES": "2",
        "GPUS_ON_NODE": "1",
        "CPUS_PER_TASK": "64",
    }
    env = {f"SLURM_{name}": value for name, value in slurm.items()}
    env |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "STATUS": status}
    job = subprocess.Popen(
        ["bash", ROOT / "examples" / script, "my.yaml", "model", "1"], cwd=tmp_path, env=env
    )
    if not status:
        while job.poll() is None and not (tmp_path / "step").exists():
            time.sleep(0.05)
        time.sleep(0.3)
        job.send_signal(signal.SIGUSR1)
    assert job.wait(10) == int(status or 0)
    calls = (tmp_path / "calls").read_text().splitlines()
    assert ("scontrol requeue 7" in calls) == (not status)
    assert all("--cpus-per-task=64" in call for call in calls if call.startswith("srun"))
    assert any("save_every_n_minutes=15" in call for call in calls)
