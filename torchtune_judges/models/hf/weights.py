"""Maps between a model's tensors and those in its files, which may be named or split differently.

It applies transformers' own conversions, but to one tensor at a time, where `from_pretrained` holds them all.
"""

import copy
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from torchtune_judges.errors import InputError
from torchtune_judges.models.base import LazyWeights, NamedTensors
from torchtune_judges.models.hf.skeleton import path_of
from torchtune_judges.models.weights import read_parts

if TYPE_CHECKING:
    from torchtune_judges.models.hf.architecture import HFArchitecture


class _Source(NamedTuple):
    key: str  # in the files
    renamed: str  # as a converter sees it
    pattern: str | None  # the converter's source pattern that it matched


@dataclass(eq=False)
class _Group:
    """Stored tensors that are converted together, such as all experts' matrices, or a single tensor."""

    names: list[str]
    converter: Any
    sources: list[_Source] = field(default_factory=list)


class StoredTensors:
    def __init__(self, arch: "HFArchitecture", weights: LazyWeights) -> None:
        self.weights = weights
        self.model = arch.skeleton()
        self.groups = self._find_groups()
        self._reversible: set[Any] = set()  # the converters whose round trip has been checked
        self._tied_copy: _Group | None = None
        if arch.tied_embeddings:
            parts = (self.model.get_input_embeddings(), self.model.get_output_embeddings())
            self._embedding, head = (f"{path_of(self.model, part)}.weight" for part in parts)
            if head in self.groups and self._embedding in self.groups:
                self._tied_copy = self.groups.pop(head)
            elif head in self.groups:
                self.groups[self._embedding] = _Group([self._embedding], None, self.groups.pop(head).sources)

    def _find_groups(self) -> dict[str, _Group]:
        """Groups the stored tensors, keyed by the name of each model tensor that a group produces."""
        transforms, state = get_model_conversion_mapping(self.model), self.model.state_dict()
        renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
        converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
        by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
        prefix = self.model.base_model_prefix
        groups: dict[str, _Group] = {}
        for key in sorted(self.weights, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if name not in state:
                continue
            if name not in groups:
                converter = by_pattern.get(pattern)
                targets = converter.target_patterns if converter else [name]
                group = _Group([name.replace(targets[0], target) for target in targets], converter)
                groups |= dict.fromkeys(group.names, group)
            groups[name].sources.append(
                _Source(key, loading.rename_source_key(key, renamings, [])[0], pattern)
            )
        return groups

    def read(self, name: str, shape: torch.Size) -> Tensor:
        tensors = self._converted(self.groups[name]) if name in self.groups else {}
        if self._tied_copy and name == self._embedding:
            key = self._tied_copy.sources[0].key
            if not torch.equal(self.weights[key](), tensors[name]):
                raise InputError(
                    f"The model's {key} differs from its embedding, though its config ties them. "
                    'Set "tie_word_embeddings" to false in its config.json.'
                )
        return read_parts([name], shape, {name: tensor.detach for name, tensor in tensors.items()})

    def with_trained(self, tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        """Yields all stored tensors, with the trained `tensors` in place of their originals."""
        left = set(self.weights) - self._keys([self._tied_copy])
        waiting: dict[str, Tensor] = {}
        for name, tensor in tensors:
            waiting[name], group = tensor, self.groups[name]
            if all(name in waiting for name in group.names):
                yield from self._reverted(group, {name: waiting.pop(name) for name in group.names}).items()
                left -= self._keys([group])
        for key in sorted(left):
            yield key, self.weights[key]()

    def without(self, trained: Collection[str]) -> dict[str, Tensor]:
        """Returns the stored tensors, with an empty placeholder for each that `with_trained` replaces."""
        replaced = self._keys([self._tied_copy, *(self.groups[name] for name in trained)])
        return {key: torch.empty(0) if key in replaced else read() for key, read in self.weights.items()}

    def _keys(self, groups: list[_Group | None]) -> set[str]:
        return {source.key for group in groups if group for source in group.sources}

    def _converted(self, group: _Group) -> dict[str, Tensor]:
        stored = {source.key: self.weights[source.key]() for source in group.sources}
        if group.converter is None:
            return {group.names[0]: stored[group.sources[0].key]}
        converter = copy.deepcopy(group.converter)
        for source in group.sources:
            converter.add_tensor(group.names[0], source.key, source.pattern, stored[source.key])
        converted = converter.convert(group.names[0], model=self.model, config=self.model.config)
        tensors = {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}
        # Check the reverse conversion now, so that it cannot fail when the run is over.
        if group.converter not in self._reversible:
            if not all(
                torch.equal(stored[key], back) for key, back in self._reverted(group, tensors).items()
            ):
                raise InputError(f"transformers cannot write {group.sources[0].key} back as it was read.")
            self._reversible.add(group.converter)
        return tensors

    def _reverted(self, group: _Group, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if group.converter is not None:
            self.model._weight_conversions = [group.converter]
            tensors = loading.revert_weight_conversion(self.model, tensors)
        # These names differ from the renamed keys by a prefix at most, and so sort as those do.
        sources = sorted(group.sources, key=lambda source: source.renamed)
        return {
            source.key: tensors[name].to("cpu", copy=True, memory_format=torch.contiguous_format)
            for source, name in zip(sources, sorted(tensors), strict=True)
        }
