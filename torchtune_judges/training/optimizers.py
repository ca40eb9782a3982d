"""Builds the configured optimizer, and knows what its state costs."""

from typing import Any

import torch

from torchtune_judges.components import Block, bind, build, locate
from torchtune_judges.errors import InputError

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
    """The optimizer's class, if it can train here."""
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
    """Per parameter. An unknown optimizer counts as 0, so that no run is refused on a guess."""
    return STATE_BYTES.get(check_optimizer(block).__name__, 0)


def build_optimizer(block: Block, policy: torch.nn.Module) -> torch.optim.Optimizer:
    # Of torch's fused kernels, only Adam's work on sharded parameters.
    fuse = check_optimizer(block) in (torch.optim.Adam, torch.optim.AdamW) and not block.get("foreach")
    return build(block, "optimizer", list(policy.parameters()), **({"fused": True} if fuse else {}))
