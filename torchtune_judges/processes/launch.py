"""Starts and destroys the process group, for `tune run` and for a caller that outlives the run."""

import gc
import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from torchtune_judges.config.loading import load_config, read_config
from torchtune_judges.config.schema import MachineKeys
from torchtune_judges.errors import InputError, RunError, logging_to_stderr
from torchtune_judges.processes.cpu import undo_cpu_tuning
from torchtune_judges.processes.shutdown import FailureMonitor, exit_now
from torchtune_judges.processes.world import Stopped, World


def launch(main: Callable[[Any, World], None], schema: type) -> None:
    """Calls `main` with the config, as an instance of `schema`, and this rank's `World`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    watch = FailureMonitor()
    try:
        with logging_to_stderr(is_main=watch.rank == 0):
            cfg: Any = load_config(read_config(sys.argv[1:]), schema)
            world = World.join(cfg.device, cfg.dtype, cfg.collective_timeout_seconds, cfg.hybrid_sharding)
            watch.start_heartbeat()
            main(cfg, world)
        world.barrier()
    except Stopped as stop:
        watch.close()
        exit_now(128 + stop.signal)
    except (Exception, KeyboardInterrupt) as error:
        watch.fail(error)
    watch.close()
    dist.destroy_process_group()


@contextmanager
def single_world(cfg: MachineKeys) -> Iterator[World]:
    """Yields a one-rank `World`, then restores the process group, the RNGs and the allocators."""
    if "RANK" in os.environ or (dist.is_initialized() and dist.get_world_size() > 1):
        raise InputError("train runs in one process, without torchrun. For several, use tune run.")
    with ExitStack() as undo:
        undo.callback(_free_memory)
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        undo.callback(setattr, sys, "excepthook", sys.excepthook)  # torch wraps it for each process group
        had_group = dist.is_initialized()
        world = World.join(cfg.device, cfg.dtype, cfg.collective_timeout_seconds)
        if not had_group:
            undo.callback(dist.destroy_process_group)
        undo.enter_context(torch.random.fork_rng([world.device] if world.device.type == "cuda" else []))
        undo.enter_context(torch.enable_grad())
        try:
            yield world
        except Stopped as stop:
            if stop.signal == signal.SIGINT:
                raise KeyboardInterrupt from None
            raise RunError(f"{signal.Signals(stop.signal).name} stopped the run, which is saved.") from None


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    undo_cpu_tuning()
