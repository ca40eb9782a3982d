"""Online DPO for torchtune. Importing this package does not load torch."""

import logging
import sys
from pathlib import Path

if sys.platform == "win32":
    raise ImportError("torchtune-judges needs a Unix system. On Windows, install it within WSL 2.")

from torchtune_judges.api import TrainingResult, train
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.judges import (
    HumanPairwiseJudge,
    LearnedPairwiseJudge,
    LengthPairwiseJudge,
    LLMPairwiseJudge,
    PairwiseJudge,
    PriorityPairwiseJudge,
    RewardPairwiseJudge,
    RoutedPairwiseJudge,
    Verdict,
    VotePairwiseJudge,
    judge_all,
)
from torchtune_judges.records import Completion, Prompt, Rollout

__all__ = [
    "Completion",
    "HumanPairwiseJudge",
    "InputError",
    "LLMPairwiseJudge",
    "LearnedPairwiseJudge",
    "LengthPairwiseJudge",
    "PairwiseJudge",
    "PriorityPairwiseJudge",
    "Prompt",
    "RewardPairwiseJudge",
    "Rollout",
    "RoutedPairwiseJudge",
    "RunError",
    "TrainingResult",
    "Verdict",
    "VotePairwiseJudge",
    "judge_all",
    "train",
]

# A wheel holds recipes/ and configs/ inside the package. A clone has them beside it.
if not (Path(__file__).parent / "recipes").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

# torchtune imports torchao, which would warn of compiled extensions that nothing here uses.
logging.getLogger("torchao").addFilter(lambda record: "cpp extensions" not in record.getMessage())
