"""From judged pairs to new weights."""

from torchtune_judges.training.learner import Learner, Update
from torchtune_judges.training.pairs import Pair, PairBatch, Preferences
from torchtune_judges.training.sharding import export_model, load_policy, load_reference

__all__ = [
    "Learner",
    "Pair",
    "PairBatch",
    "Preferences",
    "Update",
    "export_model",
    "load_policy",
    "load_reference",
]
