"""`benchmarks.busy` times what this saves."""

import subprocess
import sys

import pytest

from tests.runs import ENV

pytestmark = pytest.mark.slow

SCRIPT = """
import resource, time, torch
from torchtune_judges.processes import cpu

def sleeps():
    '''How often the second thread falls asleep, in 500 gaps between parallel operations.'''
    values, before = torch.ones(2**17), resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(500):
        values.add_(1)
        end = time.thread_time() + 1e-4
        while time.thread_time() < end:
            pass
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before

cpu.tune_for_cpu()
print(sleeps())
"""


def count_sleeps(**variables):
    env = ENV | {"OMP_NUM_THREADS": "2"} | variables
    return int(subprocess.check_output([sys.executable, "-c", SCRIPT], env=env))


def test_waiting_threads_sleep_though_torch_was_imported_first_unless_the_user_says_otherwise():
    assert count_sleeps() > 250 > count_sleeps(OMP_WAIT_POLICY="ACTIVE")
