"""A layer's calls as first released, in plain torch. The decoder itself makes none of them."""

from typing import Any

import torch
from torch import Tensor, nn

from torchtune_judges.kernels.plain import rotate_halves, swiglu


class ReleasedLayer(nn.Module):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_released = len(args) + len(kwargs) == 5
        return (self._released_forward if is_released else super().__call__)(*args, **kwargs)

    def _released_forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, attend: Any, keep: Tensor | None
    ) -> Tensor:
        attended = attend(self.index, *self.before_attention(x, cos, sin))
        return self.after_attention(*((x, attended) if keep is None else (x[keep], attended[keep])))

    def before_attention(self: Any, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        arch = self.arch
        heads = self.qkv(self.attention_norm(x)).unflatten(1, (-1, arch.head_dim))
        q, k, v = heads.split([arch.num_heads, arch.num_kv_heads, arch.num_kv_heads], dim=1)
        if arch.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        return rotate_halves(q, cos, sin), torch.cat([rotate_halves(k, cos, sin), v], dim=1)

    def after_attention(self: Any, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.attention_out(attended.flatten(1))
        return x + self.down(swiglu(self.gate_up(self.mlp_norm(x))))
