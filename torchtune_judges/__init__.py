"""Online DPO for torchtune. Importing this package does not load torch."""

from pathlib import Path

from torchtune_judges.judges import (
    LengthPairwiseJudge,
    LLMPairwiseJudge,
    PairwiseJudge,
    PriorityPairwiseJudge,
    RewardPairwiseJudge,
    Verdict,
    VotePairwiseJudge,
    judge_all,
)

__all__ = [
    "LLMPairwiseJudge",
    "LengthPairwiseJudge",
    "PairwiseJudge",
    "PriorityPairwiseJudge",
    "RewardPairwiseJudge",
    "Verdict",
    "VotePairwiseJudge",
    "judge_all",
]

# A wheel holds recipes/ and configs/ inside the package. A clone has them beside it.
if not (Path(__file__).parent / "recipes").is_dir():
    __path__.append(str(Path(__file__).parent.parent))
