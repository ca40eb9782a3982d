"""Packs a padded batch into one flat run of tokens with each shared prefix once, and builds batches to score.

In a causal model a token's state depends only on the tokens up to it. So a prompt under two completions, or a
system prompt under a whole batch, is computed only once. Every layer but attention runs on the flat tokens.
Reference attention spreads them back into the cells of padded rows, and flash attention reads them as `Runs`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchtune_judges.kernels import REFERENCE_KERNELS, Kernels
from torchtune_judges.kernels.attention import row_attention
from torchtune_judges.kernels.reference import Runs
from torchtune_judges.records import Completion, Episode

IGNORE_INDEX = -100


@dataclass(frozen=True)
class PackedTokens:
    tokens: Tensor  # [packed]
    positions: Tensor  # [packed]
    cell_to_token: Tensor  # [rows, length]: the packed token in each cell; any token in a padding cell
    token_to_cell: Tensor  # [packed]: one cell, in the flattened batch, that holds each token

    @classmethod
    def from_rows(cls, tokens: Tensor, lengths: Tensor, device: torch.device) -> "PackedTokens":
        """Packs right-padded `tokens` [rows, length] with `lengths` [rows], both on the CPU."""
        columns = torch.arange(tokens.shape[1])
        # Pad id equals EOS in many chat models, so mask by length.
        masked = tokens.masked_fill(columns >= lengths[:, None], -1)
        # In sorted order, a row shares its longest prefix with the row above it.
        order = torch.tensor(sorted(range(len(tokens)), key=masked.tolist().__getitem__))
        rows = masked[order]
        is_new = rows >= 0
        is_new[1:] &= (rows[1:] != rows[:-1]).cumsum(dim=1) > 0
        numbers = is_new.flatten().cumsum(dim=0).view_as(rows) - 1
        # Indices grow down the rows, so a running maximum copies each one to the cells that share it.
        cell_to_token = (numbers * is_new).cummax(dim=0).values[order.argsort()]
        row, position = is_new.nonzero(as_tuple=True)
        fields = (rows[is_new], position, cell_to_token, order[row] * len(columns) + position)
        return cls(*(field.to(device) for field in fields))

    def to_cells(self, x: Tensor) -> Tensor:
        """Unpacks [packed, ...] into padded rows, [rows, length, ...]."""
        # Unlike x[index], index_select has a backward pass that repeats bit for bit on a CPU.
        return x.index_select(0, self.cell_to_token.flatten()).unflatten(0, self.cell_to_token.shape)

    def from_cells(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.token_to_cell)

    def spread(self, x: Tensor) -> Tensor:
        """Unpacks [packed, heads, head_dim] into [rows, heads, length, head_dim]."""
        return self.to_cells(x).transpose(1, 2)

    @cached_property
    def runs(self) -> Runs:
        """The layout for flash attention. It is computed on the CPU, which costs one device sync."""
        device, width = self.tokens.device, self.cell_to_token.shape[1]
        cell_to_token, token_to_cell = self.cell_to_token.cpu(), self.token_to_cell.cpu()
        rows, run_lengths = (token_to_cell // width).unique_consecutive(return_counts=True)
        row_lengths = token_to_cell[run_lengths.cumsum(dim=0) - 1] % width + 1
        starts = (F.pad(lengths.cumsum(dim=0), (1, 0)).int() for lengths in (run_lengths, row_lengths))
        key_tokens = cell_to_token[rows][torch.arange(width) < row_lengths[:, None]]
        return Runs(*(field.to(device) for field in (*starts, key_tokens)))

    def last_tokens(self, lengths: Tensor) -> Tensor:
        """Returns the packed index of each row's last token."""
        return self.cell_to_token.gather(1, lengths.to(self.tokens.device)[:, None] - 1).squeeze(1)

    def attend(
        self,
        q: Tensor,
        kv: Tensor,
        kernels: Kernels = REFERENCE_KERNELS,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Computes one layer's causal attention within each row."""
        if window is not None and window >= self.cell_to_token.shape[1]:
            window = None  # every row fits in the window
        if softcap is None and sinks is None:
            return kernels.packed_attention(q, kv, self, window)
        k, v = self.spread(kv).chunk(2, dim=1)
        out = row_attention(self.spread(q), k, v, window, softcap, sinks)
        return self.from_cells(out.transpose(1, 2))


@dataclass(frozen=True)
class ScoringBatch:
    """Sequences to score, and which of their tokens count."""

    packed: PackedTokens
    sources: Tensor  # [scored]: the packed token that predicts each target
    targets: Tensor  # [scored]
    mask: Tensor  # [rows, longest completion]: where the scored tokens stand in the result
    copies: Tensor | None = None  # if rows repeat: the index in `targets` for each of those places

    @classmethod
    def from_labels(cls, input_ids: Tensor, labels: Tensor, device: torch.device) -> "ScoringBatch":
        """Builds a batch from right-padded [rows, length] tensors. Labels are -100 on prompts and padding."""
        distinct, row_of = torch.cat([input_ids, labels], dim=1).unique(dim=0, return_inverse=True)
        if len(distinct) < len(labels):  # a completion that is in several pairs is scored once
            input_ids, labels = distinct.chunk(2, dim=1)
            once, row_of = cls.from_labels(input_ids, labels, device), row_of.to(device)
            numbers, mask = once.mask.flatten().cumsum(dim=0).view_as(once.mask) - 1, once.mask[row_of]
            return cls(once.packed, once.sources, once.targets, mask, numbers[row_of][mask])
        scored = labels[:, 1:] != IGNORE_INDEX
        # A row's last token predicts nothing, so it is left out.
        lengths = (scored * torch.arange(1, labels.shape[1])).amax(dim=1)
        packed = PackedTokens.from_rows(input_ids[:, :-1], lengths, device)
        counts = scored.sum(dim=1)
        mask = torch.arange(int(counts.max())) < counts[:, None]
        sources = packed.cell_to_token[scored.to(device)]
        return cls(packed, sources, labels[:, 1:][scored].to(device), mask.to(device))


def ids_and_labels(prompt_ids: Sequence[int], completion: Completion) -> tuple[list[int], list[int]]:
    """Returns a sequence's input ids and labels. Only the tokens that the policy sampled have a label."""
    episode, sampled = completion.episode or Episode(), completion.token_ids
    ids: list[int] = []
    labels: list[int] = []
    given = [(0, episode.prompt_ids or prompt_ids), *episode.inserts, (len(sampled), [])]
    for (start, other), (end, _) in pairwise(given):
        ids += [*other, *sampled[start:end]]
        labels += [IGNORE_INDEX] * len(other) + [*sampled[start:end]]
    return ids, labels


def pad(rows: Sequence[Sequence[float]], value: int = 0, dtype: torch.dtype = torch.long) -> Tensor:
    tensors = [torch.tensor(np.array(row), dtype=dtype) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=value)


@dataclass(frozen=True)
class CompletionBatch:
    """A micro-batch with one completion per row."""

    scoring: ScoringBatch
    sampler_logprobs: Tensor  # [rows, longest completion], 0 past a row's end

    @staticmethod
    def of(rows: Sequence[tuple[Sequence[int], Completion]], device: torch.device) -> "CompletionBatch":
        input_ids, labels = zip(*(ids_and_labels(*row) for row in rows), strict=True)
        scoring = ScoringBatch.from_labels(pad(input_ids), pad(labels, IGNORE_INDEX), device)
        logprobs = pad([completion.logprobs for _, completion in rows], dtype=torch.float32)
        return CompletionBatch(scoring, logprobs.to(device))

    @property
    def lengths(self) -> Tensor:
        """Completion tokens per row."""
        return self.scoring.mask.sum(dim=1)

    def mean_per_row(self, values: Tensor) -> Tensor:
        """Averages `values` [rows, longest completion] over each row's completion tokens."""
        return (values * self.scoring.mask).sum(dim=1) / self.lengths

    def sampler_gap(self, logprobs: Tensor) -> Tensor:
        """Returns each row's mean absolute difference between `logprobs` and the sampler's log-probs."""
        return self.mean_per_row((logprobs - self.sampler_logprobs).abs())
