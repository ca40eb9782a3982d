"""A linear layer for a CPU and a handful of rows."""

import torch
from torch import Tensor, nn

from torchtune_judges.models.linear import onednn_linear


class PrepackedLinear(nn.Module):
    """Keeps its weight in oneDNN's blocked layout. `F.linear` would rearrange it for every token."""

    TYPICAL_ROWS = 16

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.empty(0)
        self.bias: Tensor | None = None

    def load(self, name: str, value: Tensor) -> None:
        if name == "weight":
            self.weight = torch.ops.mkldnn._reorder_linear_weight(value, self.TYPICAL_ROWS)
        else:
            self.bias = value.clone()

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """As `FrozenLinear`."""
        if addend is not None:
            return onednn_linear(x, self.weight).add_(addend)
        return onednn_linear(x, self.weight, self.bias)
