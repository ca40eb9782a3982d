"""From judged pairs to new weights."""

from torchtune_judges.training.checks import check_components
from torchtune_judges.training.completions import CompletionBatch, Weighted, WeightedBatch
from torchtune_judges.training.export import export_model
from torchtune_judges.training.followers import Followers, is_due
from torchtune_judges.training.kernel_choice import choose_kernels
from torchtune_judges.training.learner import Learner, Update
from torchtune_judges.training.memory import plan_memory
from torchtune_judges.training.pairs import Pair, PairBatch, Preferences
from torchtune_judges.training.progress import Progress
from torchtune_judges.training.sharding import check_lora, load_policy, load_reference

__all__ = [
    "CompletionBatch",
    "Followers",
    "Learner",
    "Pair",
    "PairBatch",
    "Preferences",
    "Progress",
    "Update",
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
