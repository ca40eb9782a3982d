"""A reward model on transformers' own sequence classifier: any encoder, or a decoder of another family."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForSequenceClassification

from torchtune_judges.kernels import REFERENCE_KERNELS, Kernels
from torchtune_judges.models.base import (
    PREFIX,
    Activations,
    LanguageModel,
    LazyWeights,
    NamedTensors,
    PassSettings,
    Projection,
    Reader,
)
from torchtune_judges.models.hf.skeleton import (
    count_parameters,
    find_layers,
    parameters_on_meta,
    path_of,
)
from torchtune_judges.models.judge_models import UNBOUNDED, usable_positions
from torchtune_judges.models.linear import Linear
from torchtune_judges.models.logprobs import Head
from torchtune_judges.models.reward_models.inputs import RewardInputs
from torchtune_judges.models.weights import read_parts, set_plain


@dataclass(frozen=True, eq=False)
class ClassifierShape:
    """A `ModelShape` for training alone, since nothing samples from it."""

    config: Any
    trust_remote_code: bool
    tokenizer_limit: int

    attention = ()
    operations = ()
    has_static_decode = False
    tied_embeddings = True

    def skeleton(self) -> Any:
        with parameters_on_meta():
            return AutoModelForSequenceClassification.from_config(
                copy.deepcopy(self.config), trust_remote_code=self.trust_remote_code, dtype=torch.float32
            ).eval()  # without dropout

    @cached_property
    def _model(self) -> Any:
        return self.skeleton()

    @property
    def vocab_size(self) -> int:
        return self._model.get_input_embeddings().num_embeddings

    @property
    def dim(self) -> int:
        return self.config.get_text_config().hidden_size

    @property
    def num_layers(self) -> int:
        return self.config.get_text_config().num_hidden_layers

    @property
    def num_parameters(self) -> int:
        return count_parameters(self._model)

    @property
    def layer_parameters(self) -> int:
        return max(map(count_parameters, find_layers(self._model)))

    @property
    def embedding_parameters(self) -> int:
        return self.num_parameters - count_parameters(find_layers(self._model))

    @cached_property
    def max_length(self) -> int:
        context = getattr(self.config.get_text_config(), "max_position_embeddings", None) or UNBOUNDED
        return min(self.tokenizer_limit, usable_positions(self._model, context))

    @cached_property
    def projections(self) -> dict[str, Projection]:
        layers = find_layers(self._model)
        return {
            PREFIX + path: Projection(module.in_features, {path: module.out_features})
            for path, module in layers.named_modules(prefix=path_of(self._model, layers))
            if type(module) is nn.Linear
        }

    @cached_property
    def head_parameters(self) -> list[str]:
        """The layers after the last hidden state, which a pretrained model may lack."""
        body = self._model.base_model_prefix
        names = (name for name, _ in self._model.named_parameters())
        return [PREFIX + name for name in names if not name.startswith(f"{body}.") or ".pooler." in name]

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {"model_type": self.config.model_type, "num_parameters": self.num_parameters}

    def build_model(
        self, device: torch.device, dtype: torch.dtype, kernels: Kernels = REFERENCE_KERNELS
    ) -> "Classifier":
        return Classifier(self, device, kernels)

    def activations(self, settings: PassSettings) -> Activations:
        """Takes a layer to save each matrix's input and output, and a few copies of its own input."""
        matrices = sum(one.inputs + one.outputs for one in self.projections.values()) / self.num_layers
        layer = (matrices or 16 * self.dim) + 6 * self.dim
        saved = layer + self.num_layers * self.dim if settings.recomputes else self.num_layers * layer
        size = settings.width * (saved + layer)
        return Activations(at_output=size, at_layers=size, in_padding=size, in_prefill=0, cache_entry=0)


class Classifier(LanguageModel):
    def __init__(self, arch: Any, device: torch.device, kernels: Kernels) -> None:
        super().__init__(arch, device, kernels)
        self.lm = arch.skeleton()
        stored = self.state_dict()
        # As plain attributes, buffers are neither cast, sharded nor emptied.
        for name, buffer in list(self.named_buffers(remove_duplicate=False)):
            set_plain(self, name, tensor := buffer.to(device))
            self.constants |= {name: tensor} if name in stored else {}
        for path, shape in arch.projections.items():
            has_bias = self.get_submodule(path).bias is not None
            self.set_submodule(path, Linear(shape.inputs, shape.outputs, has_bias, device="meta"))
        vars(self)["layers"] = find_layers(self.lm)  # not registered, as `lm` already owns them
        self._keywords: Sequence[str] = list(inspect.signature(self.lm.forward).parameters)

    @property
    def head(self) -> Head:
        return Head(self.lm.get_input_embeddings().weight)

    def forward(self, inputs: RewardInputs) -> Tensor:  # type: ignore[override]
        batch = inputs.padded(self.lm.config.get_text_config().pad_token_id)
        given = {key: tensor.to(self.device) for key, tensor in batch.items()} | {"use_cache": False}
        logits = self.lm(**{key: value for key, value in given.items() if key in self._keywords}).logits
        return logits.float().flatten().clone()

    def checkpoint_layers(self) -> None:
        for layer in self.layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def reader(self, weights: LazyWeights) -> Reader:
        return lambda name, shape: read_parts([name.removeprefix(PREFIX)], shape, weights)

    def as_stored(
        self, tensors: NamedTensors, weights: Callable[[], LazyWeights]
    ) -> Iterator[tuple[str, Tensor]]:
        yield from ((name.removeprefix(PREFIX), tensor) for name, tensor in tensors)
        yield from self.untrained(weights()).items() if self.constants else ()

    def untrained(self, weights: LazyWeights) -> Mapping[str, Tensor]:
        return {name.removeprefix(PREFIX): weights[name.removeprefix(PREFIX)]() for name in self.constants}
