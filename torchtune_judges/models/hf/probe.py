"""Probes how a transformers model can be run, by comparing our passes with its unmodified forward pass.

The comparison uses dummy weights in fp32, so it needs no download, and a real difference exceeds rounding.
"""

import logging
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from torchtune_judges.errors import InputError
from torchtune_judges.models.base import Attention
from torchtune_judges.models.cache import Cache, CacheLayout, KVCache
from torchtune_judges.models.hf.architecture import Footprint, HFArchitecture
from torchtune_judges.models.hf.caches import cache_tensors
from torchtune_judges.models.hf.decoder import HFDecoder, HFForwardContext
from torchtune_judges.models.hf.skeleton import is_fixed
from torchtune_judges.models.logprobs import Scaling
from torchtune_judges.models.packing import PackedTokens

log = logging.getLogger(__name__)

SMALL = 2**16  # a tensor of up to this size gets its own values, and not a view of the pool
ALIGNMENT = 16  # in elements. Grouped matmul on a GPU needs each expert's matrix aligned to this.
SHIFTS = 2**12  # the number of offsets in the pool at which a large tensor may start

LENGTHS = torch.tensor([16, 12, 7])
SHARED = 9  # the first two rows start with the same tokens
PROMPTS, STEPS = torch.tensor([13, 4]), 3  # prompt lengths of the first and last rows, and decode steps
BLOCKS = [[3, 1, 8, 5], [2, 7, 4, 6]]  # those two rows' cache blocks, of 4 tokens each

TOLERANCE = 5e-4  # for the logits' error, relative to the largest logit
RECURRENT_GPU_TOLERANCE = 1e-2  # the kernel packages for such layers multiply fp32 as TF32
SEEDS = (0, 1)  # rounding can route a token to another expert, but hardly with both seeds

# Row lengths for measuring memory. Recurrent layers pad to whole chunks, which would inflate a short row.
ROW, RECURRENT_ROW = 32, 256


class DummyWeights:
    """Random weights. Large tensors are views of one shared pool, with overlapping rows if they exceed it."""

    def __init__(self, arch: HFArchitecture, device: torch.device, dtype: torch.dtype, seed: int) -> None:
        self.device = device
        self.dtype = dtype
        self.seed = seed
        parameters = dict(HFDecoder(arch, device, dtype).named_parameters())
        sizes = [shape.inputs * shape.outputs for shape in arch.projections.values()]
        for tensor in parameters.values():
            sizes.append(2 * tensor[0].numel() + len(tensor) * (2 * ALIGNMENT if tensor.ndim > 2 else 2))
        self.size = max(sizes)
        self.pool = self._normal("pool", self.size + ALIGNMENT * SHIFTS) * arch.dim**-0.5

    def read(self, name: str, shape: torch.Size) -> Tensor:
        """Returns a tensor, scaled so that attention is not flat and depth does not amplify rounding."""
        if len(shape) == 1:
            return 0.1 * self._normal(name, *shape) + (0 if name.endswith("bias") else 0.5)
        if shape.numel() <= SMALL:
            return self._normal(name, *shape) * shape[-1] ** -0.5
        row = torch.empty(shape[1:], device="meta")
        step = min(row.numel(), (self.size - row.numel()) // max(1, shape[0] - 1))
        if len(shape) > 2 and step < row.numel():
            step -= step % ALIGNMENT
        return self.pool.as_strided(
            shape, (step, *row.stride()), ALIGNMENT * (zlib.crc32(name.encode()) % SHIFTS)
        )

    def decoder(self, arch: HFArchitecture) -> HFDecoder:
        model = HFDecoder(arch, self.device, self.dtype)
        return _filled(model, lambda name, shape: model.read(self.read, name, shape))

    def hf_model(self, arch: HFArchitecture) -> Any:
        """Builds the unmodified transformers model with these weights."""
        return _filled(arch.skeleton(self.dtype), self.read).to(self.device)

    def _normal(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(f"{self.seed} {name}".encode()))
        return torch.randn(shape, generator=generator, device=self.device).to(self.dtype)


def _filled(model: Any, read: Any) -> Any:
    """Fills the model's parameters from `read`. Tied parameters stay tied."""
    values = {
        id(meta): nn.Parameter(torch.ones(meta.shape) if is_fixed(meta) else read(name, meta.shape))
        for name, meta in model.named_parameters()
    }
    for name, meta in list(model.named_parameters(remove_duplicate=False)):
        path, _, kind = name.rpartition(".")
        setattr(model.get_submodule(path), kind, values[id(meta)])
    return model


@dataclass(frozen=True)
class ProbeBatch:
    """The probe's tokens, with methods that run them through our training and sampling passes."""

    tokens: Tensor  # [rows, length], on the CPU

    @classmethod
    def draw(cls, vocab_size: int, seed: int) -> "ProbeBatch":
        # Special tokens, such as an image's, are at either end of a vocabulary.
        generator = torch.Generator().manual_seed(seed)
        tokens = torch.randint(vocab_size // 4, vocab_size // 2, (3, int(LENGTHS.max())), generator=generator)
        tokens[1, :SHARED] = tokens[0, :SHARED]
        return cls(tokens)

    @property
    def rows(self) -> list[Tensor]:
        return [row[:length] for row, length in zip(self.tokens, LENGTHS.tolist(), strict=True)]

    def packed(self, model: HFDecoder) -> Tensor:
        """Returns the packed training pass's hidden states, for the tokens of all `rows` in order."""
        packed = PackedTokens.from_rows(self.tokens, LENGTHS, model.device)
        is_token = torch.arange(self.tokens.shape[1]) < LENGTHS[:, None]
        return model.packed_states(packed, packed.cell_to_token[is_token.to(model.device)])

    def start(self, model: HFDecoder) -> tuple[Cache, Tensor]:
        """Prefills the first and last rows into slots 0 and 1. Returns the cache and hidden states."""
        cache = model.arch.build_cache(CacheLayout(2, self.tokens.shape[1], 4), model.head.weight)
        cache.assign(BLOCKS)
        return cache, cache.prefill(model, slice(0, 2), self.tokens[::2], PROMPTS)

    def inputs(self, step: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns both slots' tokens and positions at a decode step."""
        return self.tokens[::2][range(2), PROMPTS + step].to(device), (PROMPTS + step).to(device)

    def cached(self, model: HFDecoder) -> tuple[Tensor, list[int]]:
        """Prefills and decodes. Returns the hidden states, and their indices in the concatenated `rows`."""
        cache, first = self.start(model)
        span, starts = self.tokens.shape[1], torch.tensor([0, int(LENGTHS[:2].sum())]) + PROMPTS
        states, places = [first], (starts - 1).tolist()
        for step in range(STEPS):
            alone = int(step == STEPS - 1)  # the last row then moves to the first one's slot
            if alone:
                cache.move(1, 0)
                cache.assign(BLOCKS[1:])
            tokens, positions = self.inputs(step, model.device)
            states.append(cache.decode(model, tokens[alone:], positions[alone:], span))
            places += (starts + step)[alone:].tolist()
        return torch.cat(states), places


def probe_model(
    arch: HFArchitecture, device: torch.device, dtype: torch.dtype, warn: bool = True
) -> HFArchitecture:
    """Returns `arch` completed with its fastest correct way of running, and its memory use in `dtype`."""
    faults = []
    for is_packed in (True, False):
        try:
            found = _compared(replace(arch, is_packed=is_packed), device)
            found = measure(found, DummyWeights(found, device, dtype, SEEDS[0]))
        except Exception as error:  # the model's own code can raise anything
            cause = str(error).strip().partition("\n")[0]
            faults.append(cause if isinstance(error, InputError) else f"{type(error).__name__}: {cause}")
            continue
        if faults and warn:
            log.warning(
                f"WARNING: {arch.config.model_type} cannot share prompts or use our cache ({faults[0]}), "
                "so it runs more slowly, on padded rows."
            )
        return found
    raise InputError(f"on packed tokens, {faults[0]}; on padded rows, {faults[1]}")


@torch.no_grad()
def _compared(arch: HFArchitecture, device: torch.device) -> HFArchitecture:
    tolerance = RECURRENT_GPU_TOLERANCE if arch.has_mixers and device.type == "cuda" else TOLERANCE
    for seed in SEEDS:
        dummy, batch = DummyWeights(arch, device, torch.float32, seed), ProbeBatch.draw(arch.vocab_size, seed)
        row, model, hf_model = batch.rows[0][None].to(device), dummy.decoder(arch), dummy.hf_model(arch)
        model.arch = found = replace(
            arch, scaling=_scaling(hf_model, row), attention=_attention_shapes(model, row)
        )
        errors = dict(_errors(model, hf_model, batch))
        if all(error <= tolerance for error in errors.values()):
            return found
    name = next(name for name, error in errors.items() if not error <= tolerance)
    raise InputError(f"its logits in {name} are off by {errors[name]:.1e}")


def _errors(model: Any, hf_model: Any, batch: ProbeBatch) -> Iterator[tuple[str, float]]:
    expected = torch.cat(
        [hf_model(input_ids=row[None].to(model.device), use_cache=False).logits[0] for row in batch.rows]
    )

    def error(hidden: Tensor, logits: Tensor) -> float:
        actual = model.head.scaling(nn.functional.linear(hidden, model.head.weight, model.head.bias))
        return float((actual - logits).abs().max() / expected.abs().max())

    yield "training", error(batch.packed(model), expected)
    hidden, places = batch.cached(model)
    yield "sampling", error(hidden, expected[places])


def _scaling(hf_model: Any, row: Tensor) -> Scaling:
    """Finds the logit scale and soft cap, by making the output layer return a tiny value and a huge one."""
    tiny, huge = 2.0**-20, 2.0**40

    def plant(module: nn.Module, inputs: Any, logits: Tensor) -> None:
        logits[..., 0], logits[..., 1] = tiny, huge

    with hf_model.get_output_embeddings().register_forward_hook(plant):
        low, high = hf_model(input_ids=row[:, :1], use_cache=False).logits[0, 0, :2].tolist()
    factor = float(f"{low / tiny:.6g}")  # removes the rounding error of a cap's division and product
    return Scaling(factor, high if high < factor * huge / 2 else None)


def _attention_shapes(model: Any, row: Tensor) -> tuple[Attention, ...]:
    if not model.arch.is_packed:
        return ()
    current = HFForwardContext(attend=lambda layer, q, kv, sinks: q)
    model.run(current, row[:, :2], None, position_ids=torch.arange(2, device=row.device)[None])
    if not (current.seen or model.arch.has_mixers):
        raise InputError("it does not use transformers' attention interface")
    return tuple(shape for _, shape in current.seen.values())


def measure(arch: HFArchitecture, dummy: DummyWeights) -> HFArchitecture:
    model, batch = dummy.decoder(arch), ProbeBatch.draw(arch.vocab_size, 0)
    with _calls(model) as in_training:
        layers, total = _saved_bytes(model, min(RECURRENT_ROW if arch.has_mixers else ROW, arch.max_length))
    with torch.no_grad():
        cache, _ = batch.start(model)
        inputs, span = batch.inputs(0, model.device), batch.tokens.shape[1]
        with _calls(model) as in_decoding, _HostSyncDetector() as watch:
            cache.decode(model, *inputs, span)

    if isinstance(cache, KVCache):
        entry: float = _bytes([layer[0, :, 0] for layer in cache.layers])
    else:
        kept = [holder[key] for holder, key in cache_tensors(cache.own)]  # type: ignore[attr-defined]
        entry = _bytes(kept) / (2 * (int(inputs[1].max()) + 1))
    footprint = Footprint(max(layers), total, entry, _bytes(cache.states) / 2)
    is_static = not (watch.has_waited or _experts_wait(model))
    # An adapter would be bypassed wherever the model reads a layer's weight without calling the layer.
    projections = {
        path: shape for path, shape in arch.projections.items() if path in in_training & in_decoding
    }
    return replace(arch, projections=projections, footprint=footprint, has_static_decode=is_static)


def _experts_wait(model: HFDecoder) -> bool:
    """Returns whether MoE layers hide a host sync. Grouped matmul has one, except in bf16 on H100 or B200."""
    has_experts = any(name.endswith("experts") for name, _ in model.named_modules())
    if not has_experts or model.device.type != "cuda":
        return False
    return model.head.weight.dtype != torch.bfloat16 or torch.cuda.get_device_capability(model.device)[
        0
    ] not in (9, 10)


def _bytes(tensors: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _saved_bytes(model: HFDecoder, length: int) -> tuple[list[float], float]:
    """Returns the bytes per token that autograd saves, in each layer and in total."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    saved: dict[int, torch.UntypedStorage] = {}  # holding them keeps their addresses from being reused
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
def _calls(model: HFDecoder) -> Iterator[set[str]]:
    """Records which projections are called within this block."""
    called: set[str] = set()
    with ExitStack() as stack:
        for path in model.arch.projections:
            stack.enter_context(
                model.get_submodule(path).register_forward_hook(lambda *_, path=path: called.add(path))
            )
        yield called


class _HostSyncDetector(TorchDispatchMode):
    """Detects whether the host reads a tensor or creates one. A CUDA graph can capture neither."""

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
        return args[0].ndim > 0  # a scalar is passed as a kernel argument
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))
