"""Watches a stand-in model at work: what it keeps in memory, which layers it calls, and whether it waits."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from torchtune_judges.models.cache import KVCache
from torchtune_judges.models.packing import PackedTokens
from torchtune_judges.models.stock.architecture import Footprint, StockArchitecture
from torchtune_judges.models.stock.caches import tensors_in
from torchtune_judges.models.stock.decoder import StockDecoder
from torchtune_judges.models.stock.stand_in import StandIn
from torchtune_judges.models.stock.trial import Trial

# Tokens to measure on. A recurrent layer pads its rows to whole chunks, which must not pass for their cost.
ROW, RECURRENT_ROW = 32, 256


def measure(arch: StockArchitecture, stand_in: StandIn) -> StockArchitecture:
    model, trial = stand_in.ours(arch), Trial.draw(arch.vocab_size, 0)
    with _calls(model) as in_training:
        layers, total = _saved_bytes(model, min(RECURRENT_ROW if arch.has_mixers else ROW, arch.max_length))
    with torch.no_grad():
        cache, _ = trial.start(model)
        inputs, span = trial.inputs(0, model.device), trial.tokens.shape[1]
        with _calls(model) as in_decoding, _HostWatch() as watch:
            cache.decode(model, *inputs, span)

    if isinstance(cache, KVCache):
        entry: float = _bytes([layer[0, :, 0] for layer in cache.layers])
    else:
        kept = [holder[key] for holder, key in tensors_in(cache.own)]  # type: ignore[attr-defined]
        entry = _bytes(kept) / (2 * (int(inputs[1].max()) + 1))
    footprint = Footprint(max(layers), total, entry, _bytes(cache.states) / 2)
    is_static = not (watch.has_waited or _experts_wait(model))
    # An adapter would be passed by wherever the model reads a layer's weight and does not call it.
    projections = {
        path: shape for path, shape in arch.projections.items() if path in in_training & in_decoding
    }
    return replace(arch, projections=projections, footprint=footprint, has_static_decode=is_static)


def _experts_wait(model: StockDecoder) -> bool:
    """torch's grouped product waits for the host, unseen, except in bf16 on an H100 or a B200."""
    has_experts = any(name.endswith("experts") for name, _ in model.named_modules())
    if not has_experts or model.device.type != "cuda":
        return False
    return model.head.weight.dtype != torch.bfloat16 or torch.cuda.get_device_capability(model.device)[
        0
    ] not in (9, 10)


def _bytes(tensors: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _saved_bytes(model: StockDecoder, length: int) -> tuple[list[float], float]:
    """What autograd keeps of a token: in each layer, and in all."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    saved: dict[int, torch.UntypedStorage] = {}  # which also keeps each address from being used again
    totals = [0]

    def note(tensor: Tensor) -> None:
        if (address := tensor.untyped_storage().data_ptr()) not in weights:
            saved[address] = tensor.untyped_storage()

    def count(*_: Any) -> None:
        totals.append(sum(storage.nbytes() for storage in saved.values()))

    tokens = torch.full((1, length), model.arch.vocab_size // 4)
    packed = PackedTokens.from_rows(tokens, torch.tensor([length]), model.device)
    with (
        ExitStack() as stack,
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(note, lambda _: _),
    ):
        for layer in model.layers:
            stack.enter_context(layer.register_forward_hook(count))
        model.packed_states(packed, packed.positions)
    layers = [(after - before) / length for before, after in pairwise(totals)]
    count()
    return layers, totals[-1] / length


@contextmanager
def _calls(model: StockDecoder) -> Iterator[set[str]]:
    """The projections that are called."""
    called: set[str] = set()
    with ExitStack() as stack:
        for path in model.arch.projections:
            stack.enter_context(
                model.get_submodule(path).register_forward_hook(lambda *_, path=path: called.add(path))
            )
        yield called


class _HostWatch(TorchDispatchMode):
    """Notes whether the host reads a tensor, or makes one. A CUDA graph can hold neither."""

    has_waited = False

    def __torch_dispatch__(
        self, operation: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.has_waited |= _needs_host(operation, args)
        return operation(*args, **(kwargs or {}))


def _needs_host(operation: Any, args: Any) -> bool:
    aten = torch.ops.aten
    if operation.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operation.overloadpacket is aten.lift_fresh:
        return args[0].ndim > 0  # a number travels as a kernel's argument
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))
