"""From judged pairs to new weights."""

from torchtune_judges.checkpoint.manager import CheckpointManager
from torchtune_judges.training.examples import (
    CompletionBatch,
    Pair,
    PairBatch,
    Preferences,
    Weighted,
    WeightedBatch,
)
from torchtune_judges.training.export import export_model
from torchtune_judges.training.kernel_choice import choose_kernels
from torchtune_judges.training.learner import Learner, Update
from torchtune_judges.training.loading import check_lora, load_policy, load_reference
from torchtune_judges.training.memory import plan_memory
from torchtune_judges.training.optimizers import check_components
from torchtune_judges.training.weight_sync import WeightSync, is_due

__all__ = [
    "CheckpointManager",
    "CompletionBatch",
    "Learner",
    "Pair",
    "PairBatch",
    "Preferences",
    "Update",
    "WeightSync",
    "Weighted",
    "WeightedBatch",
    "check_components",
    "check_lora",
    "choose_kernels",
    "export_model",
    "is_due",
    "load_policy",
    "load_reference",
    "plan_memory",
]
