"""Starts a recipe's processes as torchrun does, but from a server that has made the slow imports once."""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import wait
from unittest.mock import patch

import torch
from torch.distributed import TCPStore

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["torchtune_judges.run", "torchtune_judges.reporting.report", "transformers.models.llama.modeling_llama"]
)
STREAMS = ("stdout", "stderr")


def run_module(module, arguments, folder, env, processes, timeout):
    """With no number of `processes`, there is one, and it gets none of torchrun's variables."""
    store, envs = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False), [env]
    if processes:
        env = env | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
        env |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
        env |= {"TORCHELASTIC_USE_AGENT_STORE": "True"}
        envs = [env | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]
    for name in STREAMS:
        (folder / name).write_text("")
    workers = [CONTEXT.Process(target=_work, args=(module, arguments, folder, own)) for own in envs]
    deadline = time.monotonic() + timeout
    for worker in workers:
        worker.start()
    for worker in workers:
        if not wait([worker.sentinel], max(0, deadline - time.monotonic())):
            worker.kill()
        worker.join()
    status = next((worker.exitcode for worker in workers if worker.exitcode), 0)
    return subprocess.CompletedProcess(module, status, *((folder / name).read_text() for name in STREAMS))


def call_warm(function, *arguments):
    """The function's result, from a process of its own."""
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(function, *arguments).result()


def _work(module, arguments, folder, env):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, name in enumerate(STREAMS, start=1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND), descriptor)
    torch.set_num_threads(1)
    gc.freeze()  # or a collection would copy each page that it shares with the server
    sys.path.insert(0, str(folder))
    sys.argv[1:] = arguments
    with patch("torchtune_judges.reporting.report.write_report"):
        runpy.run_module(module, run_name="__main__", alter_sys=True)
