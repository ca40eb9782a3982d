"""One client's price, limits and cache, and how the clients of a run come to share a budget."""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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

_collections: list[list["Meter"]] = []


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
        self.own_price = price
        self.max_cost = max_cost
        self.requests_per_minute = requests_per_minute
        self.has_default_cache = cache is True
        self.own_cache = _cache_path(cache)
        self.random_fields: str | None = None  # the request's fields, if its answers are drawn at random
        self._has_warned = False
        self.stand_alone(address="")
        for meters in _collections:
            meters.append(self)

    def stand_alone(self, address: str) -> None:
        """Gives it a budget of its own, as it has outside `sharing`. `address` names the server and model."""
        self.address, self.price, self.cache = address, self.own_price, ResponseCache(self.own_cache)
        self.budget = _budget_of([self], ranks=1)
        self.replica = 0  # keeps apart the random answers of equal clients, as in a vote

    def forget_unusable(self) -> None:
        self.cache.forget_unusable(self.address)

    def usage(self, tokens: TokenCounts | None) -> Usage:
        if tokens is None:
            return Usage(requests=1)
        price, output = self.price or {"input": 0, "output": 0}, tokens.output or 0
        cost = (tokens.input - tokens.cached_input) * price["input"] + output * price["output"]
        cost += tokens.cached_input * price.get("cached_input", price["input"])
        return Usage(1, tokens.input, output, round(cost * UNITS_PER_COST / PRICED_TOKENS))

    def check_counted(self, tokens: TokenCounts | None, role: str) -> None:
        if (tokens and tokens.output is not None) or not any((self.price or {}).values()):
            return
        problem = f"The {role}'s server reports no usage, so its cost cannot be counted"
        if self.budget.max_cost is not None:
            raise RunError(f"{problem}, and max_cost cannot hold. Remove it, or use another server.")
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"Warning: {problem}.")


@contextmanager
def collecting_meters() -> Iterator[list[Meter]]:
    """Lists the meters that are made within this block, wherever a user's code then keeps them."""
    _collections.append([])
    try:
        yield _collections[-1]
    finally:
        _collections.pop()


@contextmanager
def sharing(groups: Sequence[Sequence[Meter]], default_cache: Path, ranks: int = 1) -> Iterator[Budget]:
    """Gives the meters one budget, and a cache if they name none. A group is one judge's, or the user's.

    At its end, this waits for the answers in flight.
    """
    meters = [meter for group in groups for meter in group]
    budget, caches = _budget_of(meters, ranks), dict[Path | None, ResponseCache]()
    prices = {meter.address: meter.own_price for meter in meters if meter.own_price}
    if budget.max_cost is not None and (free := {meter.address for meter in meters} - prices.keys()):
        log.warning(f"Warning: max_cost takes {', '.join(sorted(free))} to be free, as it has no price.")
    try:
        for group in groups:
            replicas: Counter[tuple[str, str | None]] = Counter()
            for meter in group:
                path = default_cache if meter.has_default_cache else meter.own_cache
                meter.budget, meter.cache = budget, caches.setdefault(path, ResponseCache(path))
                meter.price = meter.own_price or prices.get(meter.address)
                meter.replica = replicas[meter.address, meter.random_fields]
                replicas[meter.address, meter.random_fields] += meter.random_fields is not None
        for cache in caches.values():
            cache.check()
        yield budget
    finally:
        budget.close()
        for meter in meters:
            meter.stand_alone(meter.address)


def _budget_of(meters: Sequence[Meter], ranks: int) -> Budget:
    """The lowest cap holds, and for each address the lowest rate."""
    rates: dict[str, float] = {}
    for meter in meters:
        if meter.requests_per_minute:
            rates[meter.address] = min(meter.requests_per_minute, rates.get(meter.address, math.inf))
    return Budget(
        min((one.max_cost for one in meters if one.max_cost is not None), default=None), rates, ranks
    )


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
