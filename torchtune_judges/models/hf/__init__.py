"""The Hugging Face back end: any causal language model, run by its own layers under our packing and cache.

Nothing here names a model family. `probe_model` finds out what a model does by running it.
"""

from torchtune_judges.models.hf.architecture import StockArchitecture
from torchtune_judges.models.hf.caches import stock_cache
from torchtune_judges.models.hf.decoder import StockDecoder
from torchtune_judges.models.hf.probe import survey

__all__ = ["StockArchitecture", "StockDecoder", "stock_cache", "survey"]
