"""The sampler's copy of the model, its batch state, and its passes: prefill, decode and extend."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from torchtune_judges.config import SamplingConfig
from torchtune_judges.kernels import Kernels
from torchtune_judges.kernels.reference import DecodeBuffers
from torchtune_judges.models.base import LanguageModel, LazyWeights, ModelShape
from torchtune_judges.models.cache import CacheLayout
from torchtune_judges.models.linear import has_onednn, onednn_linear, prepack
from torchtune_judges.models.lora import AdaptedLinear, with_adapters
from torchtune_judges.models.packing import PackedTokens
from torchtune_judges.models.weights import full_weights, load_constants


class BatchState:
    """The per-slot tensors of the decode batch. They change only in place, so CUDA graphs stay valid.

    A finished slot can be decoded further without harm. Its counter no longer advances, so the only output
    that it overwrites is the entry after its last token.
    """

    def __init__(
        self,
        arch: ModelShape,
        layout: CacheLayout,
        max_new_tokens: int,
        stop_ids: Collection[int],
        like: Tensor,
    ) -> None:
        self.layout, self.max_new_tokens, self.stop_ids = layout, max_new_tokens, frozenset(stop_ids)
        self.size, self.length = size, _ = layout.slots, layout.length
        self.cache = arch.build_cache(layout, like)
        # Every dtype is explicit, as a judge's thread changes the default while transformers loads a model.
        with like.device:
            self.last_token = torch.zeros(size, 1, dtype=torch.long)
            self.position = torch.zeros(size, 1, dtype=torch.long)
            self.count = torch.ones(size, 1, dtype=torch.long)
            self.done = torch.ones(size, 1, dtype=torch.bool)
            self.tokens = torch.zeros(size, max_new_tokens + 1, dtype=torch.long)
            self.logprobs = torch.zeros(size, max_new_tokens + 1, dtype=torch.float32)
            self.noise = torch.zeros(size, max_new_tokens + 1, 2, dtype=torch.float32)
            self.is_stop = torch.isin(
                torch.arange(arch.vocab_size), torch.tensor(list(stop_ids), dtype=torch.long)
            )
        self.buffers = DecodeBuffers(
            self.tokens, self.logprobs, self.count, self.done, self.last_token, self.position
        )

    def open(self, rows: slice, lengths: Tensor, counts: Tensor, noise: Tensor) -> None:
        """Starts the slots `rows` for sequences of `lengths` tokens, of which `counts` were sampled."""
        self.position[rows] = lengths[:, None] - 1
        self.noise[rows, :-1] = noise
        self.count[rows] = counts[:, None]
        self.done[rows] = False

    def write(self, slot: int, start: int, token_ids: list[int], logprobs: list[float]) -> None:
        """Restores the tokens that a sequence had sampled before it was preempted."""
        own = slice(start, start + len(token_ids))
        self.tokens[slot, own] = torch.tensor(token_ids)
        self.logprobs[slot, own] = torch.tensor(logprobs, dtype=torch.float32)

    def close(self, slot: int) -> None:
        """Marks a slot as free. It may still be decoded, and then attends to only one cache entry."""
        self.done[slot], self.position[slot] = True, 0

    def next_noise(self, rows: slice) -> Tensor:
        return self.noise[rows].gather(1, self.count[rows, :, None].expand(-1, 1, 2)).squeeze(1)

    def append(self, rows: slice, tokens: Tensor, logprobs: Tensor, kernels: Kernels) -> None:
        kernels.append_tokens(
            DecodeBuffers(*(state[rows] for state in self.buffers)), tokens, logprobs, self.is_stop
        )

    def move(self, source: int, target: int) -> None:
        """Moves a sequence to another slot."""
        self.cache.move(source, target)
        for state in (*self.buffers, self.noise):
            state[target] = state[source]


class PrepackedLinear(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.empty(0)
        self.bias: Tensor | None = None

    def load(self, name: str, value: Tensor) -> None:
        if name == "weight":
            self.weight = prepack(value)
        else:
            self.bias = value.clone()

    def forward(self, x: Tensor) -> Tensor:
        return onednn_linear(x, self.weight, self.bias)


class Engine:
    def __init__(
        self, arch: ModelShape, cfg: SamplingConfig, device: torch.device, dtype: torch.dtype, compile: bool
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.cfg = cfg
        self.compile = compile
        self.model = arch.build_model(device, dtype).to(dtype).requires_grad_(False)
        self._prepacks = has_onednn(device)
        self._prepacked_output: Tensor | None = None
        for path in arch.projections if self._prepacks else ():
            self.model.set_submodule(path, PrepackedLinear())

    @cached_property
    def capture_stream(self) -> torch.cuda.Stream:
        """The stream for all of this engine's graphs, since cuBLAS keeps a workspace for each stream.

        Samplers cannot share one: a graph that is destroyed may free its stream's workspace.
        """
        return torch.cuda.Stream(self.device)

    def load(self, policy: LanguageModel | Mapping[str, Tensor]) -> None:
        """Copies the policy's weights. On a GPU that happens in place, so captured graphs see them.

        It computes with the policy's kernels too, so that sampling and training round alike.
        """
        if isinstance(policy, LanguageModel):
            if policy.lora is not None and self.model.lora is None:
                self.model = with_adapters(policy.base, policy.lora).to(self.dtype).requires_grad_(False)
                self._prepacked_output = prepack(policy.head.weight) if self._prepacks else None
            self.model.kernels = policy.kernels.with_compiler() if self.compile else policy.kernels
            self.model.copy_constants(policy)
        if any(parameter.is_meta for parameter in self.model.parameters()):
            self.model.to_empty(device=self.device)
        for name, weight in full_weights(policy, self.dtype):
            self._store(name, weight)
        for module in self.model.modules():
            if isinstance(module, AdaptedLinear):
                module.keep_factor()

    def load_files(self, weights: LazyWeights) -> None:
        """Reads a stored model one tensor at a time, so that no second copy of it takes memory."""
        skeleton = self.model.arch.build_model(self.device, self.dtype)
        read = skeleton.reader(weights)
        self.model.to_empty(device=self.device)
        for name, parameter in skeleton.state_dict().items():
            self._store(name, read(name, parameter.shape).to(self.dtype))
        load_constants(self.model, read)

    def _store(self, name: str, weight: Tensor) -> None:
        if self._prepacks and name == self.model.output_name:
            self._prepacked_output = None  # so that the old one and the new never take memory together
            self._prepacked_output = prepack(weight)
            if not self.model.arch.tied_embeddings:
                return  # the parameter is never touched, and so takes no memory
        path, _, kind = name.rpartition(".")
        if isinstance(module := self.model.get_submodule(path), PrepackedLinear):
            module.load(kind, weight)
        else:
            getattr(module, kind).copy_(weight)

    @torch.inference_mode()
    def prefill(self, slots: BatchState, rows: slice, tokens: Tensor, lengths: Tensor) -> None:
        """Runs each prompt of `tokens` [prompts, length] once, and starts all of its samples in `rows`."""
        hidden = slots.cache.prefill(self.model, rows, tokens, lengths)
        samples = (rows.stop - rows.start) // len(tokens)
        self._emit(slots, rows, self._logits(hidden).repeat_interleave(samples, dim=0))

    @torch.inference_mode()
    def decode(self, slots: BatchState, num_rows: int, span: int) -> None:
        """Adds one token to each of the first `num_rows` slots. Our own code here makes no host sync."""
        rows = slice(num_rows)
        hidden = slots.cache.decode(self.model, slots.last_token[rows, 0], slots.position[rows, 0], span)
        self._emit(slots, rows, self._logits(hidden))

    @torch.inference_mode()
    def extend(
        self,
        slots: BatchState,
        rows: slice,
        pasts: Sequence[Any],
        starts: list[int],
        ids: Sequence[Sequence[int]],
    ) -> None:
        """Puts saved sequences of the lengths `starts` into `rows`, and continues them with `ids`."""
        for slot, past in enumerate(pasts, rows.start):
            slots.cache.restore(slot, past)
        self._emit(slots, rows, self._logits(slots.cache.extend(self.model, rows, starts, ids)))

    @torch.inference_mode()
    def next_token_logits(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        """Returns [rows, vocabulary] for right-padded `tokens`, in one packed pass that needs no cache."""
        packed = PackedTokens.from_rows(tokens, lengths, self.device)
        return self._logits(self.model.packed_states(packed, packed.last_tokens(lengths)))

    def _logits(self, hidden: Tensor) -> Tensor:
        head = self.model.head
        if self._prepacked_output is not None:
            return head.scaling(onednn_linear(hidden, self._prepacked_output, head.bias))
        return head.scaling(nn.functional.linear(hidden, head.weight, head.bias))

    def _emit(self, slots: BatchState, rows: slice, logits: Tensor) -> None:
        kernels = self.model.kernels
        slots.append(rows, *kernels.choose_tokens(logits, slots.next_noise(rows), self.cfg), kernels)
