"""One client's price, limits and cache, and how the clients of a run come to share a budget."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchtune_judges.config.components import NonNegative, check_value
from torchtune_judges.errors import InputError, RunError, suggest
from torchtune_judges.hosted.budget import Budget
from torchtune_judges.hosted.cache import FILE_NAME, ResponseCache
from torchtune_judges.hosted.replies import TokenCounts
from torchtune_judges.hosted.usage import UNITS_PER_COST, Usage

log = logging.getLogger(__name__)

PRICE_KEYS = ("input", "output", "cached_input")
PRICED_TOKENS = 10**6


class Meter:
    """Takes the keys `price`, `max_cost`, `requests_per_minute` and `cache`, which is true by default."""

    def __init__(
        self,
        price: Mapping[str, float] | None = None,
        max_cost: float | None = None,
        requests_per_minute: float | None = None,
        cache: Any = True,
    ) -> None:
        if price is not None:
            _check_price(price)
        if max_cost is not None and not any((price or {}).values()):
            raise InputError(
                "max_cost: needs a price, such as {input: 0.4, output: 1.6} for a million tokens."
            )
        self.price = price
        self.max_cost = max_cost
        self.requests_per_minute = requests_per_minute
        self.has_default_cache = cache is True
        self.cache = ResponseCache(_cache_path(cache))
        self.budget = Budget(max_cost)
        self.sampled_by: str | None = None  # names the model and its settings, if its answers are random
        self.replica = 0  # keeps apart the random answers of equal clients, as in a vote
        self._has_warned = False

    def usage(self, tokens: TokenCounts | None) -> Usage:
        if tokens is None:
            return Usage(requests=1)
        price = self.price or {"input": 0, "output": 0}
        cost = (tokens.input - tokens.cached_input) * price["input"] + tokens.output * price["output"]
        cost += tokens.cached_input * price.get("cached_input", price["input"])
        return Usage(1, tokens.input, tokens.output, round(cost * UNITS_PER_COST / PRICED_TOKENS))

    def check_counted(self, tokens: TokenCounts | None, role: str) -> None:
        if tokens is not None or not any((self.price or {}).values()):
            return
        problem = f"The {role}'s server reports no usage, so its cost cannot be counted"
        if self.budget.max_cost is not None:
            raise RunError(f"{problem}, and max_cost cannot hold. Remove it, or use another server.")
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"Warning: {problem}.")


def lowest_cap(meters: Iterable[Meter]) -> float | None:
    return min((meter.max_cost for meter in meters if meter.max_cost is not None), default=None)


def share_budget(groups: Iterable[Sequence[Meter]], budget: Budget, default_cache: Path) -> None:
    """Gives the meters one budget, and a cache if they name none. A group is one judge's, or the user's."""
    caches: dict[Path | None, ResponseCache] = {}
    for meters in groups:
        replicas: Counter[str | None] = Counter()
        for meter in meters:
            path = default_cache if meter.has_default_cache else meter.cache.path
            meter.budget, meter.cache = budget, caches.setdefault(path, ResponseCache(path))
            meter.replica = replicas[meter.sampled_by] if meter.sampled_by else 0
            replicas[meter.sampled_by] += 1
    for cache in caches.values():
        cache.check()


def _check_price(price: Mapping[str, float]) -> None:
    for key, value in price.items():
        if key not in PRICE_KEYS:
            raise InputError(f"price.{key}: unknown key. {suggest(str(key), PRICE_KEYS)}")
        check_value(f"price.{key}", value, NonNegative)
    if missing := [key for key in PRICE_KEYS[:2] if key not in price]:
        raise InputError(f"price: lacks {missing[0]}, the price of a million {missing[0]} tokens.")


def _cache_path(cache: Any) -> Path | None:
    if cache is None or isinstance(cache, bool):
        return None
    if not isinstance(cache, str | os.PathLike) or not str(cache).strip():
        raise InputError(f"cache must be a path, or null for none, got {cache!r}.")
    path = Path(cache).expanduser().absolute()
    return path / FILE_NAME if path.is_dir() or str(cache).endswith("/") else path
