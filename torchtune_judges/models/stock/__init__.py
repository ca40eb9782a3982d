"""Any causal language model of transformers, computed by its own layers under our packing and our cache.

Nothing here names a family. `survey` finds out what a model does, by running it.
"""

from torchtune_judges.models.stock.architecture import StockArchitecture
from torchtune_judges.models.stock.caches import stock_cache
from torchtune_judges.models.stock.decoder import StockDecoder
from torchtune_judges.models.stock.survey import survey

__all__ = ["StockArchitecture", "StockDecoder", "stock_cache", "survey"]
