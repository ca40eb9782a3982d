"""A recipe's entry point: reads the command line, starts the processes' group, and ends it."""

import logging
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torchtune_judges.config import parse_config
from torchtune_judges.config.reading import read_config
from torchtune_judges.errors import printable
from torchtune_judges.processes.failures import FailureWatch, exit_now
from torchtune_judges.processes.stopping import Stopped
from torchtune_judges.processes.world import World


def launch(main: Callable[[Any, World], None], schema: type) -> None:
    """Calls `main` with the config, as an instance of the dataclass `schema`, and this process's world."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    watch = FailureWatch()
    try:
        cfg: Any = parse_config(read_config(sys.argv[1:]), schema)
        world = World.join(cfg.device, cfg.dtype, cfg.collective_timeout_seconds, cfg.hybrid_sharding)
        watch.hold_lifeline()
        _log_to_stderr(world)
        main(cfg, world)
        world.barrier()
    except Stopped as stop:
        watch.stand_down()
        exit_now(128 + stop.signal)
    except (Exception, KeyboardInterrupt) as error:
        watch.fail(error)
    watch.stand_down()
    dist.destroy_process_group()


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def _log_to_stderr(world: World) -> None:
    logger = logging.getLogger("torchtune_judges")
    handler = logging.StreamHandler()
    handler.setFormatter(_Printable())
    logger.addHandler(handler)
    logger.propagate = False
    logger.setLevel(logging.INFO if world.is_main else logging.WARNING)
    if not world.is_main:  # all processes read the same prompts
        logging.getLogger("torchtune_judges.data").setLevel(logging.ERROR)
