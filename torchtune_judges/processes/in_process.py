"""A world of one process for a caller that lives on after the run."""

import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import torch.distributed as dist

from torchtune_judges.config.schema import MachineKeys
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.processes.cpu import undo_cpu_tuning
from torchtune_judges.processes.stops import Stopped
from torchtune_judges.processes.world import World


@contextmanager
def single_world(cfg: MachineKeys) -> Iterator[World]:
    """Afterwards the process group, the random generators and the allocators are as they were."""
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
