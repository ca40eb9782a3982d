"""Reads and writes one checkpoint. docs/runs.md describes the format, which must stay readable.

Sharded tensors go through torch.distributed.checkpoint. Every other object is saved in files named after it.
"""

import dataclasses
import json
import logging
import shutil
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from torchtune_judges.checkpoint.fingerprint import Fingerprint, storable
from torchtune_judges.checkpoint.unpickling import ForbiddenType, SafePlanner, SafeReader, load_data
from torchtune_judges.data import Position
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.models import ModelSource, open_pretrained
from torchtune_judges.models.files import tensors_in
from torchtune_judges.models.peft import write_adapter_weights
from torchtune_judges.models.reward_models import open_reward_model
from torchtune_judges.models.source import DTYPES, dtype_name, dtype_note
from torchtune_judges.processes import World
from torchtune_judges.redaction import redact, redact_all
from torchtune_judges.storage.atomic import (
    MANIFEST,
    crc32,
    discard,
    draft_of,
    files_in,
    publish,
    publishing,
    recover,
)
from torchtune_judges.storage.fingerprint_keys import REWARD_MODEL, Key
from torchtune_judges.storage.ownership import DTYPE_RECORD, UNTRAINED, list_checkpoints, read_record
from torchtune_judges.training.learner import Learner
from torchtune_judges.training.weight_sync import WeightSync

log = logging.getLogger(__name__)

FORMAT = 4
# An object is pickled by each rank as `<name>_<rank>.pt`, except for these, which are JSON.
AHEAD = "ahead"  # each rank writes its own entries, and reads those of all ranks
# These are the same on all ranks, so rank 0 writes them.
TIES, LENGTH_CONTROL, LEARNED_JUDGE = SHARED = "ties", "length_control", "learned_judge"


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


@dataclasses.dataclass(frozen=True)
class TrainingState:
    """Everything that a checkpoint holds of a live run."""

    learner: Learner  # the policy and the optimizer
    weight_sync: WeightSync  # a moving reference, and a lagging sampler's weights
    objects: Mapping[str, Stateful]  # by name
    safe_classes: Collection[type] = ()  # classes that the objects' pickles may hold, besides plain data


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint on disk."""

    path: Path
    position: Position
    num_updates: int
    num_processes: int
    fingerprint: Fingerprint
    checksums: dict[str, str | None] = dataclasses.field(default_factory=dict)  # format 1 has none

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        if not (path / "checkpoint.json").is_file():
            raise InputError(
                f"{path} is incomplete: it has no checkpoint.json. {_older_checkpoint_hint(path)}"
            )
        try:
            record = json.loads((path / "checkpoint.json").read_text(encoding="utf-8"))
            if (version := record.pop("format")) <= FORMAT:
                position, fingerprint = Position(**record.pop("position")), record.pop("identity")
                return cls(path, position, fingerprint=fingerprint, **record)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise _damaged(path, f"checkpoint.json: {_cause(error)}") from None
        raise InputError(
            f"{path} has format {version}, and this version reads up to {FORMAT}. Upgrade torchtune-judges."
        )

    def verify(self, world: World) -> None:
        """Checks the files against their checksums. Every rank must call this."""
        if altered := altered_files(self.path, self.checksums, world):
            raise _damaged(self.path, f"{altered[0]} is missing, or fails its checksum")

    def chat_template(self) -> str | None:
        path = self.path / "model" / "chat_template.jinja"
        older = read_record(self.path / "model" / "tokenizer_config.json").get("chat_template")
        return path.read_text(encoding="utf-8") if path.exists() else older

    def restore(self, state: TrainingState) -> None:
        """Loads this checkpoint into `state`. Every rank must call this."""
        self._restore_tensors(state.learner, state.weight_sync)
        for name, stateful in state.objects.items():
            stateful.load_state_dict(self._read_object(name, state.learner.world, state.safe_classes))

    def _read_object(self, name: str, world: World, safe_classes: Collection[type]) -> dict[str, Any]:
        """Returns this rank's state, or an empty one. With more ranks than before, new ones get copies."""
        if name in (AHEAD, *SHARED):
            paths = self.path.glob(f"{name}*.json")
            return {key: value for path in paths for key, value in read_record(path).items()}
        path = self.path / f"{name}_{world.rank % self.num_processes}.pt"
        if not path.exists():
            return {}
        if world.size != self.num_processes and world.is_main:
            log.warning(
                f"The {name} state was saved per rank, and {self.num_processes} ranks became {world.size}."
            )
        place = {f"cuda:{index}": str(world.device) for index in range(self.num_processes)}
        return self._read(lambda: load_data(path, place, safe_classes))

    def _restore_tensors(self, learner: Learner, weight_sync: WeightSync) -> None:
        """Fills all weights and the optimizer's state. The optimizer's settings stay those of the config."""
        optimizer, world, parameters = learner.optimizer, learner.world, _parameters(learner.policy)
        state: dict[str, dict[str, Any]] = {name: {} for name in parameters}
        stored = self._read(SafeReader(self.path).read_metadata).state_dict_metadata
        for key, entry in stored.items():
            if key.startswith("optimizer."):
                name, _, field = key.removeprefix("optimizer.").rpartition(".")
                state[name][field] = _placeholder(entry, parameters[name])
        with weight_sync.restoring({key.partition(".")[0] for key in stored}) as others:
            self._load({"policy": parameters, "optimizer": state, **others})

        by_index = {index: values for index, values in enumerate(state.values()) if values}
        if (self.path / "optimizer_0.pt").exists():
            if world.size != self.num_processes:
                raise InputError(
                    f"{self.path} holds low-bit optimizer state, so it needs {self.num_processes} processes."
                )
            own = self.path / f"optimizer_{world.rank}.pt"
            by_index = self._read(lambda: torch.load(own, world.device, weights_only=True))
            for values in by_index.values():
                if isinstance(values.get("step"), torch.Tensor):
                    values["step"] = values["step"].cpu()  # where torchao keeps it. A GPU rounds differently.
        optimizer.load_state_dict({"state": by_index, "param_groups": optimizer.state_dict()["param_groups"]})
        counts_steps = learner.cfg.lr_scheduler_counts == "steps"
        learner.advance_schedule(self.position.step if counts_steps else self.num_updates)

    def export(
        self,
        folder: Path,
        dtype: str | None = None,
        trust_remote_code: bool = False,
        world: World | None = None,
    ) -> None:
        """Writes the policy as a Hugging Face folder, in one process and from the checkpoint alone.

        A LoRA checkpoint is exported as an adapter. `dtype` is "fp32" or "bf16", by default the run's own.
        With a `world`, every rank must call this.
        """
        world = world or World.join("cpu")
        self.verify(world)
        if not world.is_main:
            return
        model_folder = str(self.path / "model")
        if self.fingerprint.get(Key.TRAINS_ON) == REWARD_MODEL:
            source = open_reward_model(model_folder, None, trust_remote_code)
        else:
            source = open_pretrained(model_folder, trust_remote_code=trust_remote_code, will_run=False)
        kind = DTYPES[dtype] if dtype else source.config.dtype
        note = dtype_note(DTYPES[self.fingerprint.get(Key.DTYPE, "fp32")])
        if (self.path / "adapter").exists():
            with publishing(folder, {} if (self.path / "adapter" / DTYPE_RECORD).exists() else note) as draft:
                shutil.copytree(self.path / "adapter", draft, dirs_exist_ok=True)
                source.save_tokenizer(draft)
                write_adapter_weights(draft, dict(self._policy(kind)), source.arch)
        else:
            model = source.arch.build_model(torch.device("cpu"), kind)
            tensors = model.as_stored(self._policy(kind), lambda: tensors_in([self.path / UNTRAINED]))
            source.save_tensors(tensors, kind, folder, note)
        (folder / MANIFEST).unlink()  # the copy is the user's, and no run may replace it

    def _policy(self, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the policy's parameters, reading one at a time."""
        stored = self._read(SafeReader(self.path).read_metadata).state_dict_metadata
        for key in (key for key in stored if key.startswith("policy.")):
            tensor = torch.empty(stored[key].size, dtype=torch.float32)
            self._load({key: tensor}, no_dist=True)
            yield key.removeprefix("policy."), tensor.to(dtype)

    def _load(self, state: dict[str, Any], no_dist: bool = False) -> None:
        reader = SafeReader(self.path)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            self._read(lambda: dcp.load(state, storage_reader=reader, planner=SafePlanner(), no_dist=no_dist))

    def _read(self, action: Any) -> Any:
        try:
            return action()
        except ForbiddenType as error:
            raise InputError(f"{self.path} is refused: {error}") from None
        except (Exception, dcp.CheckpointException) as error:  # a damaged pickle can raise anything
            raise _damaged(self.path, _cause(error)) from None


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged ({cause}). {_older_checkpoint_hint(path)}")


def _older_checkpoint_hint(path: Path) -> str:
    if older := [other for other in list_checkpoints(path.parent) if other.name < path.name]:
        return f"Move it away to use {older[-1]}."
    return "There is no older checkpoint beside it."


def save_checkpoint(
    folder: Path,
    state: TrainingState,
    source: ModelSource,
    position: Position,
    fingerprint: Fingerprint,
    keep: int | None,
) -> Path:
    """Saves a checkpoint, and only then deletes older ones. Every rank must call this."""
    learner, world = state.learner, state.learner.world
    path = folder / f"step_{position.step:06d}"
    draft = draft_of(path)
    record: dict[str, Any] = {
        "format": FORMAT,
        "position": dataclasses.asdict(position),
        "num_updates": learner.num_updates,
        "num_processes": world.size,
        "identity": storable(fingerprint),
    }
    try:
        draft.mkdir(parents=True, exist_ok=True)
        for name, stateful in state.objects.items():
            if own := stateful.state_dict():
                _write_object(draft, name, own, world)
        _write_tensors(draft, learner, state.weight_sync)
        if world.is_main:
            _describe(draft, learner.policy, source, world)
        names = world.from_main(files_in(draft) if world.is_main else set())
        record["checksums"] = checksums(draft, names, world)
        if world.is_main:
            (draft / "checkpoint.json").write_text(json.dumps(record, indent=2), encoding="utf-8")
            publish(path, record["checksums"])
    except (Exception, dcp.CheckpointException) as error:  # a full disk takes many forms
        free = shutil.disk_usage(folder.parent).free / 2**30
        with suppress(OSError):
            recover(path)
        raise RunError(
            f"{path} could not be saved, with {free:.1f} GiB free on its disk: {_cause(error)}. "
            "Earlier checkpoints are intact."
        ) from error
    if world.is_main and keep is not None:
        for old in list_checkpoints(folder)[:-keep]:
            discard(old)
    world.barrier()
    return path


def _write_object(folder: Path, name: str, state: dict[str, Any], world: World) -> None:
    if name == AHEAD:
        text = json.dumps(redact_all(state), default=_plain)
        (folder / f"{name}_{world.rank}.json").write_text(text, encoding="utf-8")
    elif name not in SHARED:
        torch.save(state, folder / f"{name}_{world.rank}.pt")
    elif world.is_main:
        (folder / f"{name}.json").write_text(json.dumps(state), encoding="utf-8")


def _describe(folder: Path, policy: Any, source: ModelSource, world: World) -> None:
    """Writes what an export needs besides the policy's parameters."""
    source.save_config_files(folder / "model", source.export_dtype or world.dtype)
    if policy.lora is not None:
        source.describe_adapter(folder / "adapter", policy.lora, dtype_name(world.dtype))
    elif untrained := policy.untrained(source.weights()):
        save_file(untrained, folder / UNTRAINED)


def _write_tensors(folder: Path, learner: Learner, weight_sync: WeightSync) -> None:
    parameters, by_index = _parameters(learner.policy), learner.optimizer.state_dict()["state"]
    state = {name: by_index[index] for index, name in enumerate(parameters) if index in by_index}
    if type(learner.optimizer).__module__.startswith("torchao."):
        # torchao's quantized blocks cannot be resharded, so each rank saves its own.
        torch.save(by_index, folder / f"optimizer_{learner.world.rank}.pt")
        state = {}
    learner.world.barrier()  # a rank that has failed meanwhile is noticed here
    dcp.save({"policy": parameters, "optimizer": state, **weight_sync.state_dict()}, checkpoint_id=folder)


def _parameters(policy: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Returns the parameters in the optimizer's order. Activation checkpointing does not alter names."""
    return dict(policy.state_dict())


def _placeholder(entry: Any, parameter: torch.Tensor) -> Any:
    """Allocates a tensor to load one value into. torch's own helper would take an optimizer step."""
    if not isinstance(entry, TensorStorageMetadata):
        return None
    if entry.size == parameter.shape:
        return torch.empty_like(parameter, dtype=entry.properties.dtype)
    return torch.empty(entry.size, dtype=entry.properties.dtype)


def _plain(value: Any) -> Any:
    """Converts to JSON any other value that a judge may put into a verdict."""
    return value.tolist() if hasattr(value, "tolist") else redact(str(value))


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return str(error).partition("\n")[0] or type(error).__name__


def checksums(folder: Path, names: Iterable[str], world: World) -> dict[str, str | None]:
    """Returns each file's CRC-32, or None for a file that cannot be read."""
    own = sorted(names)[world.rank :: world.size]
    return dict(sorted(world.gather_lists([(name, crc32(folder / name)) for name in own])))


def altered_files(folder: Path, stored: Mapping[str, str | None], world: World) -> list[str]:
    return [name for name, value in checksums(folder, stored, world).items() if value != stored[name]]
