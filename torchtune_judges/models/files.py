"""Finds a model's files, in a folder or on the hub. The policy, a judge and a reward model all start here."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download, parse_safetensors_file_metadata, snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import filter_repo_objects, tqdm
from safetensors import SafetensorError, safe_open

from torchtune_judges.errors import InputError
from torchtune_judges.models.base import LazyWeights
from torchtune_judges.models.config_files import read_json
from torchtune_judges.models.weights import INDEX
from torchtune_judges.processes import World
from torchtune_judges.storage.ownership import ADAPTER_FILES, CONFIG_FILES, DTYPE_RECORD

ADAPTER_CONFIG, ADAPTER_WEIGHTS = ADAPTER_FILES
SINGLE_FILE, WEIGHT_FILES = "model.safetensors", "model*.safetensors"
# The last three are the vocabularies of some encoders.
SMALL_FILES = [*CONFIG_FILES, INDEX, ADAPTER_CONFIG, "*.model", "*.spm", "bpe.codes"]


@dataclass(frozen=True, eq=False)
class ModelFiles:
    """One model or adapter. A hub model's folder is a snapshot, which gets its weights when they are needed.

    With a `world`, rank 0 asks the hub for all, and every rank must make the same calls.
    """

    folder: Path
    hub_id: str | None = None
    trust_remote_code: bool = False
    world: World | None = None

    @classmethod
    def find(
        cls, name: str, revision: str | None, trust_remote_code: bool, world: World | None = None
    ) -> "ModelFiles":
        if (local := Path(name).expanduser()).is_dir():
            return cls(local, None, trust_remote_code, world)
        patterns = SMALL_FILES + (["*.py"] if trust_remote_code else [])
        files = cls(fetch(name, revision, patterns, world), name, trust_remote_code, world)
        if (files.folder / ADAPTER_CONFIG).is_file():
            files.download(*ADAPTER_FILES, DTYPE_RECORD, WEIGHT_FILES)
        return files

    def find_base(self, name: str, revision: str | None) -> "ModelFiles":
        """Finds the model that this adapter names."""
        base = ModelFiles.find(name, revision, self.trust_remote_code, self.world)
        if base.is_adapter:
            raise InputError("It is an adapter too.")
        return base

    @property
    def revision(self) -> str | None:
        """A snapshot is named after its commit, so later downloads belong to the config that was read."""
        return self.folder.name if self.hub_id else None

    @property
    def is_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).is_file() and not any(self.folder.glob(WEIGHT_FILES))

    def download(self, *patterns: str) -> None:
        if self.hub_id:
            fetch(self.hub_id, self.revision, list(patterns), self.world)

    def stored_config(self) -> dict[str, Any]:
        if not (self.folder / "config.json").is_file():
            raise InputError("The folder has no config.json.")
        try:
            return read_json(self.folder / "config.json")
        except json.JSONDecodeError as error:
            raise InputError(f"Its config.json is not JSON: {error}") from None

    def read_config(self, needs_own_code: bool = False) -> Any:
        """Reads the transformers config. It never asks on stdin whether to run the model's own code."""
        stored = self.stored_config()
        family = stored.get("model_type")
        is_known = family in transformers.CONFIG_MAPPING
        if (needs_own_code or (not is_known and "auto_map" in stored)) and not self.trust_remote_code:
            raise InputError(
                f'This model of type "{family}" is computed by Python files that come with it. They would '
                "run with your rights, so read them, then set trust_remote_code=true (for export, "
                "--trust-remote-code)."
            )
        if not is_known and "auto_map" not in stored:
            raise InputError(
                f'transformers {transformers.__version__} does not know the type "{family}". Upgrade it.'
            )
        return transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)

    def weights(self) -> LazyWeights:
        self.download(WEIGHT_FILES)
        if (self.folder / SINGLE_FILE).exists():
            return tensors_in([self.folder / SINGLE_FILE])
        if (self.folder / INDEX).exists():
            return tensors_in(self.folder / file for file in set(self._index().values()))
        raise InputError(f"{self.folder} has no {SINGLE_FILE}. Save the model with save_pretrained().")

    def tensor_names(self) -> list[str]:
        """Lists the tensors in its safetensors files, if any, from their header where the hub serves that."""
        if self.world is None or self.hub_id is None:
            return self._tensor_names()
        return self.world.from_main(self._tensor_names() if self.world.is_main else [])

    def _tensor_names(self) -> list[str]:
        if (self.folder / SINGLE_FILE).exists():
            return list(tensors_in([self.folder / SINGLE_FILE]))
        if (self.folder / INDEX).exists():
            return list(self._index())
        if self.hub_id is None:
            return []
        try:
            return list(
                parse_safetensors_file_metadata(self.hub_id, SINGLE_FILE, revision=self.revision).tensors
            )
        except OSError:  # it has only pickled weights, or the hub serves no part of a file
            fetch(self.hub_id, self.revision, [SINGLE_FILE], world=None)
            return list(tensors_in(self.folder.glob(SINGLE_FILE)))

    def _index(self) -> dict[str, str]:
        return read_json(self.folder / INDEX)["weight_map"]


@contextmanager
def naming(role: str, name: str) -> Iterator[None]:
    """Says in an `InputError` from this block which model it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f'{role}: "{name}": {error}') from None


def tensors_in(paths: Iterable[Path]) -> dict[str, Callable[[], torch.Tensor]]:
    weights: dict[str, Callable[[], torch.Tensor]] = {}
    for path in paths:
        try:
            with safe_open(path, "pt") as reader:
                weights |= {name: partial(_read_tensor, path, name) for name in reader.keys()}  # noqa: SIM118
        except (SafetensorError, FileNotFoundError) as error:
            raise InputError(f"{path} cannot be read: {error}. Download it again.") from None
    return weights


def _read_tensor(path: Path, name: str) -> torch.Tensor:
    with safe_open(path, "pt") as reader:
        return reader.get_tensor(name)


class _LateBar(tqdm):
    """A progress bar that shows only after two seconds, and so never for cached files."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 2})


def fetch(name: str, revision: str | None, patterns: list[str], world: World | None) -> Path:
    """Downloads a snapshot and returns its folder. All ranks of a `world` must call, and get one commit."""
    try:
        listing = None
        if world is None or world.is_main:
            folder = Path(
                snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=_LateBar)
            )
            files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            listing = folder.name, list(filter_repo_objects(files, allow_patterns=patterns))
        if world is not None:
            [(commit, files)] = filter(None, world.gather(listing))
            # A commit's file that is in this node's cache is returned with no request.
            paths = [Path(hf_hub_download(name, file, revision=commit)) for file in files]
            if not paths:
                raise InputError(f"On the hub, {name} has no {' or '.join(patterns)}.")
            folder = next(parent for parent in paths[0].parents if parent.name == commit)
    except (OSError, HFValidationError) as error:
        raise InputError(f"It is no folder, and the hub did not serve it: {error}") from None
    return folder
