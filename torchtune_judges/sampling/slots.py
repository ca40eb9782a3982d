"""The state of the completions in flight: a static KV cache and a few counters, one slot each."""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtune_judges.models import Architecture
from torchtune_judges.models.decoder import Attend
from torchtune_judges.models.packing import PackedTokens


class Slots:
    """Tensors change only in place, so a CUDA graph that reads them stays valid.

    A finished slot can be decoded further without harm: its counter stands still, so it only rewrites the
    cache entry and the output cell that follow its last token.
    """

    def __init__(
        self,
        arch: Architecture,
        size: int,
        length: int,
        max_new_tokens: int,
        stop_ids: Collection[int],
        like: Tensor,
    ) -> None:
        self.size, self.length, self.max_new_tokens = size, length, max_new_tokens
        with like.device:
            # Zeros, not empty: attention multiplies masked entries by 0, and 0 * NaN is NaN.
            shape = (arch.num_layers, size, 2 * arch.num_kv_heads, length, arch.head_dim)
            self.cache = torch.zeros(shape, dtype=like.dtype)
            self.prompt_length = torch.zeros(size, 1, dtype=torch.long)
            self.count = torch.ones(size, 1, dtype=torch.long)
            self.done = torch.ones(size, 1, dtype=torch.bool)
            self.tokens = torch.zeros(size, max_new_tokens + 1, dtype=torch.long)
            self.logprobs = torch.zeros(size, max_new_tokens + 1)
            self.noise = torch.zeros(size, max_new_tokens + 1, 2)
            self.is_stop = torch.isin(
                torch.arange(arch.vocab_size), torch.tensor(list(stop_ids), dtype=torch.long)
            )

    def open(self, rows: slice, prompt_lengths: Tensor, noise: Tensor) -> None:
        self.prompt_length[rows] = prompt_lengths[:, None]
        self.noise[rows, :-1] = noise
        self.count[rows] = 0
        self.done[rows] = False

    def prefill_attention(self, rows: slice, packed: PackedTokens) -> Attend:
        """Attention over packed prompts, which also copies each one's keys and values to all its slots."""

        def attend(layer: int, q: Tensor, kv: Tensor) -> Tensor:
            spread = packed.spread(kv)
            self.cache[layer, rows, :, : spread.shape[2]].unflatten(0, (len(spread), -1))[:] = spread[:, None]
            return packed.attend(layer, q, kv)

        return attend

    def decode_inputs(self, rows: slice, span: int) -> tuple[Tensor, Tensor, Attend]:
        """Each slot's last token, its position, and attention over the first `span` cache entries."""
        last = self.count[rows] - 1
        positions = self.prompt_length[rows] + last
        visible = torch.arange(span, device=last.device) <= positions
        bias = torch.where(visible, 0.0, -torch.inf).to(self.cache.dtype)[:, None, None]

        def attend(layer: int, q: Tensor, kv: Tensor) -> Tensor:
            cache, entry = self.cache[layer, rows], kv[:, :, None]
            cache.scatter_(2, positions[:, :, None, None].expand_as(entry), entry)
            k, v = cache[:, :, :span].chunk(2, dim=1)
            # The heads that share a KV head stand in for a run of queries, so the cache is read once.
            return F.scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), k, v, bias).flatten(1, 2)

        return self.tokens[rows].gather(1, last).squeeze(1), positions.squeeze(1), attend

    def next_noise(self, rows: slice) -> Tensor:
        return self.noise[rows].gather(1, self.count[rows, :, None].expand(-1, 1, 2)).squeeze(1)

    def append(self, rows: slice, tokens: Tensor, logprobs: Tensor) -> None:
        count, done = self.count[rows], self.done[rows]
        self.tokens[rows].scatter_(1, count, tokens)
        self.logprobs[rows].scatter_(1, count, logprobs)
        count += ~done
        done |= self.is_stop[tokens] | (count == self.max_new_tokens)

    def move(self, source: int, target: int, span: int) -> None:
        """Continues a completion in another slot."""
        self.cache[:, target, :, :span] = self.cache[:, source, :, :span]
        for state in (self.prompt_length, self.count, self.done, self.tokens, self.logprobs, self.noise):
            state[target] = state[source]
        self.done[source] = True
