"""Keeps subclasses of the first release's `OnlineDPORecipe` working."""

from typing import Any

from torchtune_judges.config import Config
from torchtune_judges.losses import build_loss
from torchtune_judges.processes import World
from torchtune_judges.run import Run


def with_parts_as_attributes(recipe: type) -> Any:
    """The recipe as its own run, so that `self.sampler` or an override of `load_weights` still works."""

    class OnlineDPORecipe(recipe, Run):
        def __init__(self, cfg: Config, world: World) -> None:
            self.run = self
            self.loss = build_loss(cfg.loss)
            Run.__init__(self, cfg, world, self.loss.needs_reference)

    return OnlineDPORecipe
