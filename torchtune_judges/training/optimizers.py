"""Builds the configured optimizer, and tests it and its schedule before any weights load."""

from typing import Any

import torch
from torch.distributed.fsdp import fully_shard

from torchtune_judges.config.components import Block, bind, build, locate
from torchtune_judges.config.loading import out_of_range
from torchtune_judges.config.schema import RunConfig
from torchtune_judges.errors import ConfigErrors, InputError
from torchtune_judges.processes import World

STATE_BYTES = {
    "Adam": 8,
    "AdamW": 8,
    "Adam8bit": 2,
    "AdamW8bit": 2,
    "AdamWFp8": 2,
    "Adam4bit": 1,
    "AdamW4bit": 1,
}


def check_optimizer(block: Block) -> Any:
    """Returns the optimizer's class, or raises if it is not supported."""
    if locate(block.get("_component_"), "optimizer._component_").__name__ == "CPUOffloadOptimizer":
        raise InputError(
            "optimizer: CPUOffloadOptimizer is not supported. It takes each gradient during the backward "
            "pass, before clipping and the check for NaN. To save memory, use torchao.optim.AdamW8bit."
        )
    if block.get("bf16_stochastic_round"):
        raise InputError(
            "optimizer.bf16_stochastic_round: the weights are fp32, so there is nothing to round."
        )
    return bind(block, "optimizer", [])[0]


def state_bytes(block: Block) -> int:
    """Returns optimizer bytes per parameter. An unknown optimizer gives 0, so no guess refuses a run."""
    return STATE_BYTES.get(check_optimizer(block).__name__, 0)


def build_optimizer(block: Block, policy: torch.nn.Module) -> torch.optim.Optimizer:
    # Of torch's fused kernels, only Adam's work on sharded parameters.
    fuse = check_optimizer(block) in (torch.optim.Adam, torch.optim.AdamW) and not block.get("foreach")
    return build(block, "optimizer", list(policy.parameters()), **({"fused": True} if fuse else {}))


def check_step(block: Block, world: World) -> None:
    """Checks that an unknown optimizer can take a step on parameters like the policy's."""
    is_sharded = world.size > 1 or world.dtype != torch.float32
    where = " on sharded parameters (as in bf16, or on several processes)" if is_sharded else ""
    way_out = "Use torch.optim.AdamW or, to save memory, torchao.optim.AdamW8bit."
    if is_sharded and world.size == 1:
        way_out += " Or set dtype=fp32."
    # These are not tried: their kernels would write through a sharded tensor's null pointer.
    if is_sharded and str(block.get("_component_")).startswith("bitsandbytes."):
        raise InputError(f"optimizer: those of bitsandbytes do not work{where}. {way_out}")
    if check_optimizer(block).__name__ in STATE_BYTES:
        return
    layer = torch.nn.Linear(64, 64, device=world.device)
    if is_sharded:
        fully_shard(layer, mesh=world.mesh)
    for parameter in layer.parameters():
        parameter.grad = torch.ones_like(parameter)
    try:
        build_optimizer(block, layer).step()
    except (TypeError, RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"optimizer: it cannot take a step{where}: {cause}. {way_out}") from None


def check_components(cfg: RunConfig, world: World) -> None:
    """Checks the optimizer, the LR schedule and the metric logger. Every rank must call this."""
    if errors := list(out_of_range(vars(cfg))):
        raise ConfigErrors(errors)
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
