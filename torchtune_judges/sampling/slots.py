"""The state of the completions in flight: a static KV cache and a few counters, one slot each."""

from collections.abc import Collection

import torch
from torch import Tensor

from torchtune_judges.kernels import PLAIN, Kernels
from torchtune_judges.kernels.plain import Drafts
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
            self.last_token = torch.zeros(size, 1, dtype=torch.long)
            self.position = torch.zeros(size, 1, dtype=torch.long)
            self.count = torch.ones(size, 1, dtype=torch.long)
            self.done = torch.ones(size, 1, dtype=torch.bool)
            self.tokens = torch.zeros(size, max_new_tokens + 1, dtype=torch.long)
            self.logprobs = torch.zeros(size, max_new_tokens + 1)
            self.noise = torch.zeros(size, max_new_tokens + 1, 2)
            self.is_stop = torch.isin(
                torch.arange(arch.vocab_size), torch.tensor(list(stop_ids), dtype=torch.long)
            )
        self.drafts = Drafts(
            self.tokens, self.logprobs, self.count, self.done, self.last_token, self.position
        )

    def open(self, rows: slice, prompt_lengths: Tensor, noise: Tensor) -> None:
        self.position[rows] = prompt_lengths[:, None] - 1
        self.noise[rows, :-1] = noise
        self.count[rows] = 0
        self.done[rows] = False

    def prefill_attention(self, rows: slice, packed: PackedTokens, kernels: Kernels = PLAIN) -> Attend:
        """Attention over packed prompts, which also copies each one's keys and values to all its slots."""

        def attend(layer: int, q: Tensor, kv: Tensor) -> Tensor:
            spread = packed.spread(kv)
            self.cache[layer, rows, :, : spread.shape[2]].unflatten(0, (len(spread), -1))[:] = spread[:, None]
            return packed.attend(layer, q, kv, kernels)

        return attend

    def decode_attention(self, rows: slice, span: int, kernels: Kernels) -> Attend:
        """Attention to the first `span` cache entries, among which the model has stored the new ones."""
        cache, positions = self.cache[:, rows, :, :span], self.position[rows, 0]
        return lambda layer, q, kv: kernels.decode_attention(q, cache[layer], positions)

    def decode_inputs(self, rows: slice, span: int) -> tuple[Tensor, Tensor, Attend]:
        """A released call, for a model that is given no cache: tokens, positions, and `attend`."""
        positions, read = self.position[rows, 0].clone(), self.decode_attention(rows, span, PLAIN)

        def attend(layer: int, q: Tensor, kv: Tensor) -> Tensor:
            self.cache[layer, rows][torch.arange(len(kv)), :, positions] = kv
            return read(layer, q, kv)

        return self.last_token[rows, 0].clone(), positions, attend

    def next_noise(self, rows: slice) -> Tensor:
        return self.noise[rows].gather(1, self.count[rows, :, None].expand(-1, 1, 2)).squeeze(1)

    def append(self, rows: slice, tokens: Tensor, logprobs: Tensor, kernels: Kernels = PLAIN) -> None:
        kernels.append_tokens(Drafts(*(state[rows] for state in self.drafts)), tokens, logprobs, self.is_stop)

    def move(self, source: int, target: int, span: int) -> None:
        """Continues a completion in another slot."""
        self.cache[:, target, :, :span] = self.cache[:, source, :, :span]
        for state in (*self.drafts, self.noise):
            state[target] = state[source]
        self.done[source] = True
