"""A transformers model as a `LanguageModel`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from torchtune_judges.kernels import PLAIN, Kernels
from torchtune_judges.models.family import Attend, LanguageModel, LazyWeights, NamedTensors, Reader
from torchtune_judges.models.linear import Linear
from torchtune_judges.models.logprobs import Head
from torchtune_judges.models.packing import PackedTokens
from torchtune_judges.models.stock.architecture import PREFIX, StockArchitecture
from torchtune_judges.models.stock.files import StoredTensors
from torchtune_judges.models.stock.passes import IMPLEMENTATION, Pass, StateCache, checkpointed, in_rows
from torchtune_judges.models.stock.skeleton import find_layers, find_mixers, is_fixed, path_of
from torchtune_judges.models.weights import set_plain


class Tap(nn.Module):
    """Takes the output layer's place, and keeps its input. The model's own logits are never computed."""

    def __init__(self, head: nn.Linear, tied_to: nn.Module | None) -> None:
        super().__init__()
        self.taken: list[Tensor] = []
        self.bias = head.bias
        vars(self)["tied_to"] = tied_to  # not as a child, or its weight would have two names
        if tied_to is None:
            self.weight = head.weight

    def __getattr__(self, name: str) -> Any:
        return self.tied_to.weight if name == "weight" and self.tied_to else super().__getattr__(name)

    def forward(self, hidden: Tensor) -> Tensor:
        self.taken.append(hidden)
        return hidden.new_empty(*hidden.shape[:-1], 0)


def _set_attribute(module: nn.Module, name: str, tensor: Tensor, persistent: bool = True) -> None:
    vars(module)[name] = tensor


class StockDecoder(LanguageModel):
    arch: StockArchitecture
    tap: Tap

    def __init__(
        self, arch: StockArchitecture, device: torch.device, dtype: torch.dtype, kernels: Kernels = PLAIN
    ) -> None:
        super().__init__(arch, device, kernels)
        self.lm = lm = arch.skeleton(dtype, IMPLEMENTATION if arch.is_packed else "eager")
        self._detach_constants()
        self._replace_projections()
        self.float()

        head, embedding = lm.get_output_embeddings(), lm.get_input_embeddings()
        self.output_name = path_of(self, embedding if arch.tied_embeddings else head) + ".weight"
        tap = Tap(head, embedding if arch.tied_embeddings else None)
        lm.set_submodule(path_of(lm, head), tap)
        vars(self).update(layers=find_layers(lm), tap=tap)  # not as children, which they are of `lm`
        for mixer in find_mixers(lm):
            mixer.forward = in_rows(mixer.forward)
        keywords = inspect.signature(lm.forward).parameters
        self._cache_keyword = next(
            (key for key in ("cache", "cache_params") if key in keywords), "past_key_values"
        )

    def _detach_constants(self) -> None:
        """Makes plain attributes of all that is not trained, so that nothing casts, shards or empties it."""
        stored, precise = self.state_dict(), getattr(self.lm, "_keep_in_fp32_modules_strict", None) or ()
        fixed = [
            (name, torch.ones(p.shape, dtype=p.dtype)) for name, p in self.named_parameters() if is_fixed(p)
        ]
        for name, value in [*self.named_buffers(remove_duplicate=False), *fixed]:
            is_precise = name in stored and any(part in name for part in precise)
            tensor = value.to(self.device, torch.float32 if is_precise else value.dtype, copy=True)
            set_plain(self, name, tensor)
            if name in stored:
                self.constants[name] = tensor
            if name.endswith("inv_freq"):  # which some versions of LongRoPE register anew in each pass
                rope = self.get_submodule(name.rpartition(".")[0])
                rope.register_buffer = partial(_set_attribute, rope)  # type: ignore[method-assign]

    def _replace_projections(self) -> None:
        """With ours, which are faster on a CPU. GPT-2's hold their weights transposed."""
        self._transposed = set()
        for path, shape in self.arch.projections.items():
            old = self.get_submodule(path)
            if isinstance(old, Conv1D):
                self._transposed.add(f"{path}.weight")
            self.set_submodule(path, Linear(shape.inputs, shape.outputs, old.bias is not None, device="meta"))

    @property
    def head(self) -> Head:
        return Head(self.tap.weight, self.tap.bias, self.arch.scaling)

    def run(
        self, current: Pass, tokens: Tensor, state: Any, use_cache: bool = False, **inputs: Tensor
    ) -> tuple[Tensor, Any]:
        """For `tokens` [batch, length]: the output layer's input, and all that the model returns."""
        keywords = {self._cache_keyword: state, "use_cache": use_cache or state is not None}
        output = current.run(self.lm, input_ids=tokens, **keywords, **inputs)
        return self.tap.taken.pop(), output

    def new_state(self) -> StateCache:
        return StateCache(config=self.lm.config)

    def hidden_states(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        keep: Tensor | None = None,
        cache: Any = None,
        state: StateCache | None = None,
        packed: PackedTokens | None = None,
    ) -> Tensor:
        """A recurrent layer goes on from its `state`, or takes its rows from `packed`."""
        shape = (1, -1) if cache is None else (-1, 1)
        if state is None and cache is not None:
            state = self.new_state()  # without one, transformers would read the positions on the host
        current = Pass(attend, cache, packed)
        hidden, _ = self.run(current, tokens.view(shape), state, position_ids=positions.view(shape))
        return hidden.flatten(0, 1) if keep is None else hidden.flatten(0, 1).index_select(0, keep)

    def packed_states(self, packed: PackedTokens, keep: Tensor) -> Tensor:
        if self.arch.is_packed:
            attend = self.packed_attention(packed)
            return self.hidden_states(packed.tokens, packed.positions, attend, keep, packed=packed)
        rows = packed.to_cells(packed.tokens)
        hidden, _ = self.run(Pass(), rows, None, attention_mask=torch.ones_like(rows))
        return packed.from_cells(hidden).index_select(0, keep)

    def checkpoint_layers(self) -> None:
        for layer in self.layers:
            layer.forward = checkpointed(layer.forward)

    def reader(self, weights: LazyWeights) -> Reader:
        return partial(self.read, StoredTensors(self.arch, weights).read)

    def read(self, read_stock: Reader, name: str, shape: torch.Size) -> Tensor:
        """One of our tensors, through a reader of transformers' own."""
        if name in self._transposed:
            return read_stock(name.removeprefix(PREFIX), shape[::-1]).T.contiguous()
        return read_stock(name.removeprefix(PREFIX), shape)

    def as_stored(
        self, tensors: NamedTensors, weights: Callable[[], LazyWeights]
    ) -> Iterator[tuple[str, Tensor]]:
        own = (
            (name.removeprefix(PREFIX), tensor.T if name in self._transposed else tensor)
            for name, tensor in tensors
        )
        return StoredTensors(self.arch, weights()).with_trained(own)

    def untrained(self, weights: LazyWeights) -> Mapping[str, Tensor]:
        return StoredTensors(self.arch, weights).without(
            {name.removeprefix(PREFIX) for name in self.state_dict()}
        )
