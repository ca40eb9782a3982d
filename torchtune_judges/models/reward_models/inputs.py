"""A reward model's micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchtune_judges.models.packing import pad

Encoding = dict[str, list[int]]  # a tokenizer's `input_ids`, and any `token_type_ids`


@dataclass(frozen=True)
class RewardInputs:
    """The sequences to score. A reward model returns an fp32 score for each."""

    rows: Sequence[Encoding]

    def padded(self, pad_id: int) -> dict[str, Tensor]:
        """Returns transformers' inputs, right-padded and on the CPU."""
        batch = {
            key: pad([row[key] for row in self.rows], pad_id if key == "input_ids" else 0)
            for key in self.rows[0]
        }
        lengths = torch.tensor([len(row["input_ids"]) for row in self.rows])
        return batch | {"attention_mask": (torch.arange(int(lengths.max())) < lengths[:, None]).long()}
