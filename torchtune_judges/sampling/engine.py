"""The sampler's copy of the model, with its two passes: prefill and decode."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchtune_judges.config import SamplingConfig
from torchtune_judges.models import Architecture, Decoder
from torchtune_judges.models.linear import has_onednn
from torchtune_judges.models.lora import AdaptedDecoder, AdaptedLinear
from torchtune_judges.models.packing import PackedTokens
from torchtune_judges.models.weights import whole_weights
from torchtune_judges.sampling.linear import PrepackedLinear
from torchtune_judges.sampling.slots import Slots


class Engine:
    def __init__(
        self, arch: Architecture, cfg: SamplingConfig, device: torch.device, dtype: torch.dtype, compile: bool
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.cfg = cfg
        self.compile = compile
        self.model = Decoder(arch, device).to(dtype).requires_grad_(False)
        self._prepacked_output: Any = None
        if has_onednn(device, dtype):
            for name, module in list(self.model.named_modules()):
                if isinstance(module, nn.Linear):
                    self.model.set_submodule(name, PrepackedLinear())
            self._prepacked_output = self.model.output or PrepackedLinear()

    def load(self, policy: Decoder | Mapping[str, Tensor]) -> None:
        """Copies the policy's weights. On a GPU that happens in place, so captured graphs see them.

        It computes with the policy's kernels too, so that sampling and training round alike.
        """
        if isinstance(policy, AdaptedDecoder) and not isinstance(self.model, AdaptedDecoder):
            self.model = (
                AdaptedDecoder(self._share(policy.base), policy.lora).to(self.dtype).requires_grad_(False)
            )
        if any(parameter.is_meta for parameter in self.model.parameters()):
            self.model.to_empty(device=self.device)
        if isinstance(policy, Decoder):
            self.model.kernels = policy.kernels.with_compiler() if self.compile else policy.kernels
        self._fill(whole_weights(policy, self.dtype))
        for module in self.model.modules():
            if isinstance(module, AdaptedLinear):
                module.keep_factor()

    def _share(self, base: Any) -> Decoder:
        """The frozen model under the adapters. Only a CPU has a copy of its matrices, which is prepacked."""
        if self._prepacked_output is None or base.is_quantized:
            self._prepacked_output = None
            return base
        for path, module in list(self.model.named_modules()):
            if hasattr(module, "weight") and not isinstance(module, PrepackedLinear):
                self.model.set_submodule(path, base.get_submodule(path))
        self._fill(base.tensors.items())
        return self.model

    def _fill(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, weight in weights:
            path, _, kind = name.rpartition(".")
            if isinstance(module := self.model.get_submodule(path), PrepackedLinear):
                module.load(kind, weight)
            else:
                getattr(module, kind).copy_(weight)
            if path == "embedding" and self._prepacked_output is not None and self.model.output is None:
                self._prepacked_output.load("weight", weight)

    @torch.inference_mode()
    def prefill(self, slots: Slots, rows: slice, tokens: Tensor, lengths: Tensor) -> None:
        """Runs each prompt of `tokens` [prompts, length] once, and starts all of its samples in `rows`."""
        packed = PackedTokens.from_rows(tokens[:, : int(lengths.max())], lengths, self.device)
        last = packed.cell_to_token.gather(1, lengths.to(self.device)[:, None] - 1).squeeze(1)
        attend = slots.prefill_attention(rows, packed, self.model.kernels)
        hidden = self.model.hidden_states(packed.tokens, packed.positions, attend, keep=last)
        samples = (rows.stop - rows.start) // len(tokens)
        self._emit(slots, rows, self._logits(hidden).repeat_interleave(samples, dim=0))

    @torch.inference_mode()
    def decode(self, slots: Slots, num_rows: int, span: int) -> None:
        """Adds one token to each of the first slots. Nothing here waits for the device."""
        rows = slice(num_rows)
        tokens, positions = slots.last_token[rows, 0], slots.position[rows, 0]
        attend = slots.decode_attention(rows, span, self.model.kernels)
        hidden = self.model.hidden_states(tokens, positions, attend, cache=slots.cache[:, rows])
        self._emit(slots, rows, self._logits(hidden))

    def _logits(self, hidden: Tensor) -> Tensor:
        if self._prepacked_output is not None:
            return self._prepacked_output(hidden)
        return nn.functional.linear(hidden, self.model.output_weight)

    def _emit(self, slots: Slots, rows: slice, logits: Tensor) -> None:
        kernels = self.model.kernels
        slots.append(rows, *kernels.choose_tokens(logits, slots.next_noise(rows), self.cfg), kernels)
