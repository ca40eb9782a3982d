"""A linear layer for a CPU and a handful of rows."""

import torch
from torch import Tensor, nn

from torchtune_judges.models.linear import onednn_linear, prepack


class PrepackedLinear(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.empty(0)
        self.bias: Tensor | None = None

    def load(self, name: str, value: Tensor) -> None:
        if name == "weight":
            self.weight = prepack(value)
        else:
            self.bias = value.clone()

    def forward(self, x: Tensor) -> Tensor:
        return onednn_linear(x, self.weight, self.bias)
