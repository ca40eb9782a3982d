"""Records what a program allocates, and replays that by the rules of torch's CUDA caching allocator.

The sizes are those of c10/core/AllocatorConfig.h, with its default settings.
"""

import weakref
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, count
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

MIB = 2**20
GRAPH_POOL = "graphs"  # in place of a stream. It is never given back here, as if its graphs lived on.


class Event(NamedTuple):
    tensor: int | None  # None for `empty_cache()`
    size: int = 0  # negative when the tensor is freed
    stream: Hashable = None
    phase: str = ""


class Trace(TorchDispatchMode):
    """Notes the storage of each fake tensor that an operation returns, with the stream that it is made on."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.phase = "loading"
        self.pool: Hashable = None  # if not that of the current stream
        self._live: dict[int, Event] = {}  # by the storage's address
        self._numbers = count()

    @property
    def peak_bytes(self) -> int:
        return max(accumulate(event.size for event in self.events))

    @contextmanager
    def recording(self) -> Iterator[None]:
        resize, find_shapes = (
            torch.UntypedStorage.resize_,
            ShardingPropagator._propagate_tensor_meta_non_cached,
        )

        def resized(storage: Any, size: int) -> Any:  # which is how FSDP frees gathered weights
            if storage._cdata in self._live and size != storage.nbytes():
                self._free(storage._cdata)
                self._allocate(storage._cdata, size)
            return resize(storage, size)

        def unnoted(*args: Any) -> Any:  # DTensor finds shapes by an operation on whole fake tensors
            with patch.object(self, "note", lambda _: None):
                return find_shapes(*args)

        with (
            self,
            patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", unnoted),
            patch.object(torch.UntypedStorage, "resize_", resized),
            patch.object(torch.cuda, "empty_cache", lambda: self.events.append(Event(None))),
        ):
            yield

    def note(self, tensor: Any) -> None:
        if is_traceable_wrapper_subclass(tensor):
            for name in tensor.__tensor_flatten__()[0]:
                self.note(getattr(tensor, name))
        elif isinstance(tensor, FakeTensor) and not tensor.is_meta:
            storage = tensor.untyped_storage()
            if storage._cdata not in self._live:
                self._allocate(storage._cdata, storage.nbytes())
                weakref.finalize(storage, self._free, storage._cdata)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # its local operations come here next
        result = operator(*args, **(kwargs or {}))
        if "wait_tensor" in operator.name():
            return args[0]  # as the real one does
        for value in tree_leaves(result):
            self.note(value)
        return result

    def _allocate(self, address: int, size: int) -> None:
        stream = self.pool or torch.cpu.current_stream()
        self._live[address] = event = Event(next(self._numbers), size, stream, self.phase)
        self.events += [event] if size else []

    def _free(self, address: int) -> None:
        event = self._live.pop(address)
        self.events += [Event(event.tensor, -event.size)] if event.size else []


@dataclass(order=True)
class Block:
    """A part of a segment. A pool is a sorted list of free ones."""

    size: int
    address: int
    pool: list["Block"] = field(compare=False, repr=False)
    before: "Block | None" = field(default=None, compare=False, repr=False)
    after: "Block | None" = field(default=None, compare=False, repr=False)
    is_free: bool = field(default=False, compare=False)


class CachingAllocator:
    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self.reserved = self.peak_reserved = self._next_address = 0
        self._pools: dict[tuple[Hashable, bool], list[Block]] = defaultdict(list)

    def allocate(self, size: int, stream: Hashable = None) -> Block:
        size += -size % 512
        is_small = size <= MIB
        pool = self._pools[stream, is_small]
        best = bisect_left(pool, Block(size, -1, pool))
        block = pool.pop(best) if best < len(pool) else self._new_segment(size, pool)
        if block.size - size > (0 if is_small else MIB):
            rest = Block(block.size - size, block.address + size, pool, block, block.after, is_free=True)
            if block.after is not None:
                block.after.before = rest
            block.size, block.after = size, rest
            insort(pool, rest)
        block.is_free = False
        return block

    def free(self, block: Block) -> None:
        """It joins its free neighbours."""
        block.is_free = True
        if block.before is not None and block.before.is_free:
            block.pool.remove(block.before)
            block = self._joined(block.before, block)
        if block.after is not None and block.after.is_free:
            block.pool.remove(block.after)
            block = self._joined(block, block.after)
        insort(block.pool, block)

    def empty_cache(self) -> None:
        """Gives back the segments that are wholly free."""
        for (stream, _), pool in self._pools.items():
            if stream != GRAPH_POOL:
                self.reserved -= sum(block.size for block in pool if not (block.before or block.after))
                pool[:] = [block for block in pool if block.before or block.after]

    def _new_segment(self, size: int, pool: list[Block]) -> Block:
        size = 2 * MIB if size <= MIB else 20 * MIB if size < 10 * MIB else size + -size % (2 * MIB)
        if self.reserved + size > self.capacity:
            self.empty_cache()
        if self.reserved + size > self.capacity:
            raise MemoryError(f"no {size / 2**30:.2f} GiB beside the {self.reserved / 2**30:.1f} reserved")
        self.reserved += size
        self._next_address += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return Block(size, self._next_address - size, pool)

    @staticmethod
    def _joined(first: Block, second: Block) -> Block:
        first.size, first.after = first.size + second.size, second.after
        if second.after is not None:
            second.after.before = first
        return first


def replay(events: Sequence[Event], capacity: float) -> int:
    """The most bytes that are reserved at once, or a `MemoryError`."""
    allocator, blocks = CachingAllocator(capacity), {}
    for event in events:
        if event.tensor is None:
            allocator.empty_cache()
        elif event.size < 0:
            allocator.free(blocks.pop(event.tensor))
        else:
            try:
                blocks[event.tensor] = allocator.allocate(event.size, event.stream)
            except MemoryError as error:
                raise MemoryError(f"out of memory in {event.phase}: {error}") from None
    return allocator.peak_reserved
