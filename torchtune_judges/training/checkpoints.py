"""Saves and restores a run. docs/resuming.md describes the format, which must stay readable."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from torchtune_judges.data import Position
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.files import discard, draft_of, publish
from torchtune_judges.models import Decoder, ModelSource, open_pretrained
from torchtune_judges.models.source import DTYPES
from torchtune_judges.processes import World
from torchtune_judges.training.followers import Followers
from torchtune_judges.training.identity import Identity
from torchtune_judges.training.learner import Learner
from torchtune_judges.training.sharding import export_model

FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint on disk."""

    path: Path
    position: Position
    num_updates: int
    num_processes: int
    identity: Identity

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        try:
            record = json.loads((path / "checkpoint.json").read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is no whole checkpoint: {error}") from None
        if (version := record.pop("format")) != FORMAT:
            raise InputError(
                f"{path} has format {version}, and this version reads {FORMAT}. Upgrade torchtune-judges."
            )
        return cls(path, **record | {"position": Position(**record["position"])})

    def restore(self, learner: Learner, followers: Followers) -> None:
        """Fills all weights and the optimizer's state. The optimizer's settings stay those of the config."""
        optimizer, world, parameters = learner.optimizer, learner.world, _parameters(learner.policy)
        state: dict[str, dict[str, Any]] = {name: {} for name in parameters}
        stored = self._read(lambda: dcp.FileSystemReader(self.path).read_metadata()).state_dict_metadata
        for key, entry in stored.items():
            if key.startswith("optimizer."):
                name, _, field = key.removeprefix("optimizer.").rpartition(".")
                state[name][field] = _placeholder(entry, parameters[name])
        with followers.restoring({key.partition(".")[0] for key in stored}) as others:
            self._read(
                lambda: dcp.load(
                    {"policy": parameters, "optimizer": state, **others}, checkpoint_id=self.path
                )
            )

        by_index = {index: values for index, values in enumerate(state.values()) if values}
        if (self.path / "optimizer_0.pt").exists():
            if world.size != self.num_processes:
                raise InputError(
                    f"{self.path} holds low-bit optimizer state, so it needs {self.num_processes} processes."
                )
            by_index = torch.load(self.path / f"optimizer_{world.rank}.pt", world.device)
        optimizer.load_state_dict({"state": by_index, "param_groups": optimizer.state_dict()["param_groups"]})
        learner.advance_schedule(self.num_updates)

    def export(self, folder: Path, dtype: str | None = None) -> None:
        """Writes the policy as a Hugging Face folder, in one process and from the checkpoint alone.

        `dtype` is "fp32" or "bf16". By default it is the type of the run's `final/`.
        """
        source, world = open_pretrained(str(self.path / "model")), World.join("cpu")
        source = dataclasses.replace(source, export_dtype=DTYPES[dtype] if dtype else source.config.dtype)
        policy = Decoder(source.arch, world.device).to_empty(device=world.device)
        self._read(lambda: dcp.load({"policy": _parameters(policy)}, checkpoint_id=self.path))
        export_model(policy, source, folder, world)

    def _read(self, action: Any) -> Any:
        try:
            return action()
        except (OSError, EOFError, dcp.CheckpointException) as error:
            raise InputError(
                f"{self.path} is damaged ({_cause(error)}). Move it away to use an older one."
            ) from None


def list_checkpoints(folder: Path) -> list[Path]:
    """From oldest to newest. A checkpoint has such a name only once it is complete."""
    steps = {path: path.name.removeprefix("step_") for path in folder.glob("step_*")}
    return sorted((path for path, step in steps.items() if step.isdigit()), key=lambda path: int(steps[path]))


def save_checkpoint(
    folder: Path,
    learner: Learner,
    followers: Followers,
    source: ModelSource,
    position: Position,
    identity: Identity,
    keep: int | None,
) -> Path:
    """Every process must call this. Older checkpoints go only after this one is complete."""
    world, path = learner.world, folder / f"step_{position.step:06d}"
    draft = draft_of(path)
    record = {
        "format": FORMAT,
        "position": dataclasses.asdict(position),
        "num_updates": learner.num_updates,
        "num_processes": world.size,
        "identity": identity,
    }
    try:
        _write_tensors(draft, learner, followers)
        if world.is_main:
            source.save_description(draft / "model", source.export_dtype or world.dtype)
            (draft / "checkpoint.json").write_text(json.dumps(record, indent=2), encoding="utf-8")
            publish(path)
    except (Exception, dcp.CheckpointException) as error:  # a full disk takes many forms
        free = shutil.disk_usage(folder.parent).free / 2**30
        shutil.rmtree(draft, ignore_errors=True)
        raise RunError(
            f"{path} could not be saved, with {free:.1f} GiB free on its disk: {_cause(error)}. "
            "Earlier checkpoints are whole."
        ) from error
    if world.is_main and keep is not None:
        for old in list_checkpoints(folder)[:-keep]:
            discard(old)
    world.barrier()
    return path


def _write_tensors(folder: Path, learner: Learner, followers: Followers) -> None:
    parameters, by_index = _parameters(learner.policy), learner.optimizer.state_dict()["state"]
    state = {name: by_index[index] for index, name in enumerate(parameters) if index in by_index}
    if type(learner.optimizer).__module__.startswith("torchao."):
        # Its quantized blocks cannot be split anew, so each process saves its own.
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(by_index, folder / f"optimizer_{learner.world.rank}.pt")
        state = {}
    dcp.save({"policy": parameters, "optimizer": state, **followers.state()}, checkpoint_id=folder)


def _parameters(policy: torch.nn.Module) -> dict[str, torch.Tensor]:
    """In the optimizer's order, and with the same names with or without activation checkpointing."""
    return dict(policy.state_dict())


def _placeholder(entry: Any, parameter: torch.Tensor) -> Any:
    """Room for one stored value. torch's own helper would make the optimizer take a step to get it."""
    if not isinstance(entry, TensorStorageMetadata):
        return None
    if entry.size == parameter.shape:
        return torch.empty_like(parameter, dtype=entry.properties.dtype)
    return torch.empty(entry.size, dtype=entry.properties.dtype)


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return str(error)
