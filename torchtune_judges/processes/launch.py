"""A recipe's entry point: reads the command line, starts the processes' group, and ends it."""

import io
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torchtune_judges.config.loading import load_config
from torchtune_judges.config.reading import read_config
from torchtune_judges.processes.failures import FailureWatch, exit_now
from torchtune_judges.processes.stops import Stopped
from torchtune_judges.processes.world import World
from torchtune_judges.terminal import logging_to_stderr


def launch(main: Callable[[Any, World], None], schema: type) -> None:
    """Calls `main` with the config, as an instance of the dataclass `schema`, and this process's world."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    watch = FailureWatch()
    try:
        with logging_to_stderr(is_main=watch.rank == 0):
            cfg: Any = load_config(read_config(sys.argv[1:]), schema)
            world = World.join(cfg.device, cfg.dtype, cfg.collective_timeout_seconds, cfg.hybrid_sharding)
            watch.hold_lifeline()
            main(cfg, world)
        world.barrier()
    except Stopped as stop:
        watch.stand_down()
        exit_now(128 + stop.signal)
    except (Exception, KeyboardInterrupt) as error:
        watch.fail(error)
    watch.stand_down()
    dist.destroy_process_group()
