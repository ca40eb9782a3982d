"""The sampler's copy of the model, with its passes: prefill, decode, and the start of a later turn."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from torchtune_judges.config import SamplingConfig
from torchtune_judges.models.builders import build_model
from torchtune_judges.models.family import LanguageModel, ModelShape
from torchtune_judges.models.linear import has_onednn, onednn_linear, prepack
from torchtune_judges.models.lora import AdaptedLinear, with_adapters
from torchtune_judges.models.weights import whole_weights
from torchtune_judges.sampling.linear import PrepackedLinear
from torchtune_judges.sampling.slots import Slots


class Engine:
    def __init__(
        self, arch: ModelShape, cfg: SamplingConfig, device: torch.device, dtype: torch.dtype, compile: bool
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.cfg = cfg
        self.compile = compile
        self.model = build_model(arch, device, dtype).to(dtype).requires_grad_(False)
        self._prepacks = has_onednn(device)
        self._prepacked_output: Tensor | None = None
        for path in arch.projections if self._prepacks else ():
            self.model.set_submodule(path, PrepackedLinear())

    @cached_property
    def capture_stream(self) -> torch.cuda.Stream:
        """One for all of its caches, since cuBLAS keeps a workspace for each stream that it has seen.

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
        for name, weight in whole_weights(policy, self.dtype):
            self._store(name, weight)
        for module in self.model.modules():
            if isinstance(module, AdaptedLinear):
                module.keep_factor()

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
    def prefill(self, slots: Slots, rows: slice, tokens: Tensor, lengths: Tensor) -> None:
        """Runs each prompt of `tokens` [prompts, length] once, and starts all of its samples in `rows`."""
        hidden = slots.memory.prefill(self.model, rows, tokens, lengths)
        samples = (rows.stop - rows.start) // len(tokens)
        self._emit(slots, rows, self._logits(hidden).repeat_interleave(samples, dim=0))

    @torch.inference_mode()
    def decode(self, slots: Slots, num_rows: int, span: int) -> None:
        """Adds one token to each of the first slots. Nothing of ours here waits for the device."""
        rows = slice(num_rows)
        hidden = slots.memory.decode(self.model, slots.last_token[rows, 0], slots.position[rows, 0], span)
        self._emit(slots, rows, self._logits(hidden))

    @torch.inference_mode()
    def extend(
        self, slots: Slots, rows: slice, pasts: Sequence[Any], starts: list[int], ids: Sequence[Sequence[int]]
    ) -> None:
        """Puts saved sequences of the lengths `starts` into `rows`, and continues them with `ids`."""
        for slot, past in enumerate(pasts, rows.start):
            slots.memory.restore(slot, past)
        self._emit(slots, rows, self._logits(slots.memory.extend(self.model, rows, starts, ids)))

    def _logits(self, hidden: Tensor) -> Tensor:
        head = self.model.head
        if self._prepacked_output is not None:
            return head.scaling(onednn_linear(hidden, self._prepacked_output, head.bias))
        return head.scaling(nn.functional.linear(hidden, head.weight, head.bias))

    def _emit(self, slots: Slots, rows: slice, logits: Tensor) -> None:
        kernels = self.model.kernels
        slots.append(rows, *kernels.choose_tokens(logits, slots.next_noise(rows), self.cfg), kernels)
