"""Tries a config's components on a dummy parameter, so that a mistake shows before any weights load."""

import logging

import torch

from torchtune_judges.components import bind, build
from torchtune_judges.config import OnlineConfig
from torchtune_judges.config.loading import out_of_range
from torchtune_judges.errors import InputError, Mistakes
from torchtune_judges.processes import World
from torchtune_judges.training.optimizers import build_optimizer, check_step

log = logging.getLogger(__name__)


def check_components(cfg: OnlineConfig, world: World | None = None) -> None:
    """With a `world`, every process must call this. Only a copy of the first released recipe gives none."""
    if mistakes := list(out_of_range(vars(cfg))):
        raise Mistakes(mistakes)
    if world is None:
        _check_released_recipe_can_follow(cfg)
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


def _check_released_recipe_can_follow(cfg: OnlineConfig) -> None:
    """Such a copy wires its own sampler and evaluation, and would pass these keys by."""
    way_out = "Take a new copy with `torchtune-judges cp online_dpo_distributed`."
    values: dict[str, object] = {"eval.dataset": cfg.eval.dataset, "eval.keep_best": cfg.eval.keep_best}
    values |= {"sampling.server": cfg.sampling.server, "sampling.steps_ahead": cfg.sampling.steps_ahead}
    values |= {"environment": cfg.environment, "sampling.skip_tied": cfg.sampling.skip_tied}
    values |= {"sampling.pairs_per_prompt": cfg.sampling.pairs_per_prompt > 1}
    for key, value in values.items():
        if value:
            raise InputError(f"{key}: this copy of the recipe is older than that key. {way_out}")
    if cfg.eval.sampling:
        log.warning(f"Warning: this copy of the recipe evaluates without eval.sampling. {way_out}")
