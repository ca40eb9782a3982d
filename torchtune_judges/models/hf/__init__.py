"""The Hugging Face back end: any causal language model, run by its own layers under our packing and cache.

Nothing here names a model family. `probe_model` finds out what a model does by running it.
"""

from torchtune_judges.models.hf.architecture import HFArchitecture
from torchtune_judges.models.hf.probe import probe_model

__all__ = ["HFArchitecture", "probe_model"]
