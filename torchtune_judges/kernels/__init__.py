"""The operations between a model's matrix products. Each is here in plain torch, and in `fused` for a GPU."""

from torchtune_judges.kernels.table import PLAIN, Kernels

__all__ = ["PLAIN", "Kernels"]
