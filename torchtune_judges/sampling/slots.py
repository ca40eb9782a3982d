"""The state of the completions in flight: a cache and a few counters, one slot each."""

from collections.abc import Collection

import torch
from torch import Tensor

from torchtune_judges.kernels import PLAIN, Kernels
from torchtune_judges.kernels.plain import Drafts
from torchtune_judges.models.builders import build_cache
from torchtune_judges.models.family import ModelShape
from torchtune_judges.sampling.released_slots import ReleasedSlots


class Slots(ReleasedSlots):
    """Tensors change only in place, so a CUDA graph that reads them stays valid.

    A finished slot can be decoded further without harm: its counter stands still, so of its outputs it only
    rewrites the cell that follows its last token.
    """

    def __init__(
        self,
        arch: ModelShape,
        size: int,
        length: int,
        max_new_tokens: int,
        stop_ids: Collection[int],
        like: Tensor,
    ) -> None:
        self.size, self.length, self.max_new_tokens = size, length, max_new_tokens
        self.memory = build_cache(arch, size, length, like)
        with like.device:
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

    def next_noise(self, rows: slice) -> Tensor:
        return self.noise[rows].gather(1, self.count[rows, :, None].expand(-1, 1, 2)).squeeze(1)

    def append(self, rows: slice, tokens: Tensor, logprobs: Tensor, kernels: Kernels = PLAIN) -> None:
        kernels.append_tokens(Drafts(*(state[rows] for state in self.drafts)), tokens, logprobs, self.is_stop)

    def move(self, source: int, target: int, span: int) -> None:
        """Continues a completion in another slot."""
        self.memory.move(source, target, span)
        for state in (*self.drafts, self.noise):
            state[target] = state[source]
        self.done[source] = True
