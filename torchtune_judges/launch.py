"""A recipe's entry point: reads the command line, starts the processes' group, and reports errors."""

import logging
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from omegaconf import DictConfig
from torchtune import config

from torchtune_judges.config import parse_config
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.world import World


def launch(main: Callable[[Any, World], None], schema: type) -> None:
    """Calls `main` with the config, as an instance of the dataclass `schema`, and this process's world."""

    @config.parse
    def run(raw: DictConfig) -> None:
        cfg: Any = parse_config(raw, schema)
        world = World.join(cfg.device, cfg.dtype)
        _log_to_stderr(world)
        main(cfg, world)
        world.gather(None)
        dist.destroy_process_group()

    try:
        run()
    except (InputError, RunError) as error:
        sys.exit(f"Error: {error}")


def _log_to_stderr(world: World) -> None:
    logger = logging.getLogger("torchtune_judges")
    logger.setLevel(logging.INFO if world.is_main else logging.ERROR)
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False
