"""Identifies weights by their content. Checkpoints and adapters store these digests."""

import hashlib
from typing import Any

import torch

from torchtune_judges.models.family import LazyWeights
from torchtune_judges.processes import World


def digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def tensor_digests(weights: LazyWeights, world: World | None) -> dict[str, str]:
    """With a `world`, the processes share the reading, and each must call this."""
    names = sorted(weights) if world is None else sorted(weights)[world.rank :: world.size]
    own = [(name, digest(weights[name]().flatten().view(torch.uint8).numpy())) for name in names]
    return dict(own if world is None else world.gather_lists(own))


def combined_digest(digests: dict[str, str]) -> str:
    return digest(repr(sorted(digests.items())).encode())
