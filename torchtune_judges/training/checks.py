"""Tries a config's components on a dummy parameter, so that a mistake shows before any weights load."""

import torch

from torchtune_judges.components import bind, build
from torchtune_judges.config import OnlineConfig
from torchtune_judges.config.loading import out_of_range
from torchtune_judges.errors import InputError, Mistakes
from torchtune_judges.processes import World
from torchtune_judges.training.optimizers import build_optimizer, check_step


def check_components(cfg: OnlineConfig, world: World) -> None:
    """Every process must call this."""
    if mistakes := list(out_of_range(vars(cfg))):
        raise Mistakes(mistakes)
    if cfg.metric_logger is not None:
        bind(cfg.metric_logger, "metric_logger")
    check_step(cfg.optimizer, world)
    key = "optimizer"
    try:
        optimizer = build_optimizer(cfg.optimizer, torch.nn.Linear(1, 1))
        if cfg.lr_scheduler is not None:
            key = "lr_scheduler"
            scheduler = build(cfg.lr_scheduler, key, optimizer, num_training_steps=1)
            if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
                raise InputError("lr_scheduler: the schedule may depend on the step only.")
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{key}: {error}") from None
