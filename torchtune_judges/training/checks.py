"""Tries a config's components on a dummy parameter, so that a mistake shows before any weights load."""

import torch

from torchtune_judges.components import bind, build
from torchtune_judges.config import Config
from torchtune_judges.errors import InputError
from torchtune_judges.processes import World
from torchtune_judges.training.optimizers import build_optimizer, check_step

LOSS_RANGES = {
    "beta": ("above 0", lambda value: value > 0),
    "gamma": ("at least 0", lambda value: value >= 0),
    "label_smoothing": ("from 0 to below 0.5", lambda value: 0 <= value < 0.5),
}


def check_components(cfg: Config, world: World | None = None) -> None:
    """With a `world`, every process must call this."""
    # torchtune's losses take any value, and a negative beta would train towards the rejected completion.
    for name, (allowed, holds) in LOSS_RANGES.items():
        if name in cfg.loss and not (isinstance(cfg.loss[name], int | float) and holds(cfg.loss[name])):
            raise InputError(f"loss.{name}: must be a number {allowed}, got {cfg.loss[name]!r}.")
    lr = cfg.optimizer.get("lr", 0)
    if not (isinstance(lr, int | float) and lr >= 0):
        raise InputError(f"optimizer.lr: must be a number of at least 0, got {lr!r}.")
    if cfg.metric_logger is not None:
        bind(cfg.metric_logger, "metric_logger")
    if world is not None:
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
