"""The state of the completions in flight: a cache and a few counters, one slot each."""

from collections.abc import Collection

import torch
from torch import Tensor

from torchtune_judges.kernels import Kernels
from torchtune_judges.kernels.plain import Drafts
from torchtune_judges.models.builders import build_cache
from torchtune_judges.models.cache import CacheLayout
from torchtune_judges.models.family import ModelShape


class Slots:
    """Tensors change only in place, so a CUDA graph that reads them stays valid.

    A finished slot can be decoded further without harm: its counter stands still, so of its outputs it only
    rewrites the cell that follows its last token.
    """

    def __init__(
        self,
        arch: ModelShape,
        layout: CacheLayout,
        max_new_tokens: int,
        stop_ids: Collection[int],
        like: Tensor,
    ) -> None:
        self.layout, self.max_new_tokens = layout, max_new_tokens
        self.size, self.length = size, _ = layout.slots, layout.length
        self.memory = build_cache(arch, layout, like)
        # Each type is spelled out, as a judge's thread changes the default while transformers loads a model.
        with like.device:
            self.last_token = torch.zeros(size, 1, dtype=torch.long)
            self.position = torch.zeros(size, 1, dtype=torch.long)
            self.count = torch.ones(size, 1, dtype=torch.long)
            self.done = torch.ones(size, 1, dtype=torch.bool)
            self.tokens = torch.zeros(size, max_new_tokens + 1, dtype=torch.long)
            self.logprobs = torch.zeros(size, max_new_tokens + 1, dtype=torch.float32)
            self.noise = torch.zeros(size, max_new_tokens + 1, 2, dtype=torch.float32)
            self.is_stop = torch.isin(
                torch.arange(arch.vocab_size), torch.tensor(list(stop_ids), dtype=torch.long)
            )
        self.drafts = Drafts(
            self.tokens, self.logprobs, self.count, self.done, self.last_token, self.position
        )

    def open(self, rows: slice, lengths: Tensor, counts: Tensor, noise: Tensor) -> None:
        """For rows that have `lengths` tokens so far, of which `counts` were sampled."""
        self.position[rows] = lengths[:, None] - 1
        self.noise[rows, :-1] = noise
        self.count[rows] = counts[:, None]
        self.done[rows] = False

    def write(self, slot: int, start: int, token_ids: list[int], logprobs: list[float]) -> None:
        """Puts back what a row had sampled before it was preempted."""
        own = slice(start, start + len(token_ids))
        self.tokens[slot, own] = torch.tensor(token_ids)
        self.logprobs[slot, own] = torch.tensor(logprobs, dtype=torch.float32)

    def close(self, slot: int) -> None:
        """The slot may still be decoded, and then attends to one entry."""
        self.done[slot], self.position[slot] = True, 0

    def next_noise(self, rows: slice) -> Tensor:
        return self.noise[rows].gather(1, self.count[rows, :, None].expand(-1, 1, 2)).squeeze(1)

    def append(self, rows: slice, tokens: Tensor, logprobs: Tensor, kernels: Kernels) -> None:
        kernels.append_tokens(Drafts(*(state[rows] for state in self.drafts)), tokens, logprobs, self.is_stop)

    def move(self, source: int, target: int) -> None:
        """Continues a completion in another slot."""
        self.memory.move(source, target)
        for state in (*self.drafts, self.noise):
            state[target] = state[source]
