"""Runs a few short rows through a model in each way that a run does."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchtune_judges.models.cache import Cache, CacheLayout
from torchtune_judges.models.packing import PackedTokens
from torchtune_judges.models.stock.caches import stock_cache
from torchtune_judges.models.stock.decoder import StockDecoder

LENGTHS = torch.tensor([16, 12, 7])
SHARED = 9  # the first two rows start with the same tokens
PROMPTS, STEPS = torch.tensor([13, 4]), 3  # of the first and the last row, which are also decoded
BLOCKS = [[3, 1, 8, 5], [2, 7, 4, 6]]  # of those two rows in the cache, at 4 tokens each


@dataclass(frozen=True)
class Trial:
    """Each pass returns hidden states. Its `cells` give their rows and positions in `tokens`."""

    tokens: Tensor  # [rows, length], on the CPU

    @classmethod
    def draw(cls, vocab_size: int, seed: int) -> "Trial":
        # Special tokens, such as an image's, are at either end of a vocabulary.
        generator = torch.Generator().manual_seed(seed)
        tokens = torch.randint(vocab_size // 4, vocab_size // 2, (3, int(LENGTHS.max())), generator=generator)
        tokens[1, :SHARED] = tokens[0, :SHARED]
        return cls(tokens)

    @property
    def rows(self) -> list[Tensor]:
        return [row[:length] for row, length in zip(self.tokens, LENGTHS.tolist(), strict=True)]

    def packed(self, model: StockDecoder) -> Tensor:
        """For the tokens of all `rows` in turn."""
        packed = PackedTokens.from_rows(self.tokens, LENGTHS, model.device)
        is_token = torch.arange(self.tokens.shape[1]) < LENGTHS[:, None]
        return model.packed_states(packed, packed.cell_to_token[is_token.to(model.device)])

    def start(self, model: StockDecoder) -> tuple[Cache, Tensor]:
        """A cache with the first row's prompt in slot 0, and the last one's in slot 1."""
        cache = stock_cache(model.arch, CacheLayout(2, self.tokens.shape[1], 4), model.head.weight)
        cache.assign(BLOCKS)
        return cache, cache.prefill(model, slice(0, 2), self.tokens[::2], PROMPTS)

    def inputs(self, step: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Both slots' tokens and positions."""
        return self.tokens[::2][range(2), PROMPTS + step].to(device), (PROMPTS + step).to(device)

    def cached(self, model: StockDecoder) -> tuple[Tensor, list[int]]:
        """From a prefill and a few decode steps, and where each token stands among those of all `rows`."""
        cache, first = self.start(model)
        span, starts = self.tokens.shape[1], torch.tensor([0, int(LENGTHS[:2].sum())]) + PROMPTS
        states, places = [first], (starts - 1).tolist()
        for step in range(STEPS):
            alone = int(step == STEPS - 1)  # the last row then moves to the first one's slot
            if alone:
                cache.move(1, 0)
                cache.assign(BLOCKS[1:])
            tokens, positions = self.inputs(step, model.device)
            states.append(cache.decode(model, tokens[alone:], positions[alone:], span))
            places += (starts + step)[alone:].tolist()
        return torch.cat(states), places
