"""From judged pairs to new weights."""

from torchtune_judges.training.learner import Learner, Update
from torchtune_judges.training.memory import device_capacity, plan_memory
from torchtune_judges.training.pairs import Pair, PairBatch, Preferences
from torchtune_judges.training.sharding import export_model, load_policy, load_reference

__all__ = [
    "Learner",
    "Pair",
    "PairBatch",
    "Preferences",
    "Update",
    "device_capacity",
    "export_model",
    "load_policy",
    "load_reference",
    "plan_memory",
]
