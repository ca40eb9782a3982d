"""A reward model on our own decoder, which computes the prompt of a pair once."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtune_judges.kernels import REFERENCE_KERNELS, Kernels
from torchtune_judges.models.native import Architecture, Decoder
from torchtune_judges.models.packing import PackedTokens
from torchtune_judges.models.reward_models.inputs import RewardInputs

SCORE = "score.weight"


@dataclass(frozen=True)
class ScorerArchitecture(Architecture):
    """It counts as having tied embeddings, since it has no output layer over the vocabulary."""

    pad_id: int = 0

    head_parameters = (SCORE,)

    def build_model(
        self, device: torch.device, dtype: torch.dtype, kernels: Kernels = REFERENCE_KERNELS
    ) -> "Scorer":
        return Scorer(self, device, kernels)


class Scorer(Decoder):
    arch: ScorerArchitecture

    def __init__(self, arch: ScorerArchitecture, device: torch.device, kernels: Kernels) -> None:
        super().__init__(arch, device, kernels)
        self.score = nn.Linear(arch.dim, 1, bias=False, device="meta")

    def forward(self, inputs: RewardInputs) -> Tensor:  # type: ignore[override]
        """Scores each row at its last token that is not the padding token, as transformers will."""
        ids = inputs.padded(self.arch.pad_id)["input_ids"]
        lengths = ((ids != self.arch.pad_id) * torch.arange(ids.shape[1])).amax(dim=1) + 1
        packed = PackedTokens.from_rows(ids, lengths, self.device)
        hidden = self.packed_states(packed, packed.last_tokens(lengths))
        return F.linear(hidden.float(), self.score.weight.float()).flatten().clone()
