"""A linear layer for a CPU and a handful of rows."""

import torch
from torch import Tensor, nn


def can_prepack(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available()


class PrepackedLinear(nn.Module):
    """Keeps its weight in oneDNN's blocked layout. `F.linear` would rearrange it for every token."""

    TYPICAL_ROWS = 16

    def __init__(self) -> None:
        super().__init__()
        self.weight: Tensor | None = None
        self.bias: Tensor | None = None

    def load(self, name: str, value: Tensor) -> None:
        if name == "weight":
            self.weight = torch.ops.mkldnn._reorder_linear_weight(value, self.TYPICAL_ROWS)
        else:
            self.bias = value.clone()

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
