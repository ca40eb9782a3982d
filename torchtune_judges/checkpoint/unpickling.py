"""Reads a checkpoint's pickles. A pickle can call any function, so only types that hold data are allowed."""

import io
import pickle
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

# Maps a pattern for modules to a pattern for the names that may be loaded from them.
DATA_TYPES = {
    r"builtins|__builtin__": r"bool|bytearray|bytes|complex|dict|float|frozenset|int|list|long|object|x?range"
    r"|set|slice|str|tuple|unicode",
    r"_codecs": r"encode",
    r"array": r"array|_array_reconstructor",
    r"collections": r"Counter|OrderedDict|defaultdict|deque",
    r"datetime": r"date|datetime|time|timedelta|timezone",
    r"decimal|fractions|random|types|uuid": r"Decimal|Fraction|Random|SimpleNamespace|UUID",
    r"pathlib(\._local)?": r"(Pure)?(Posix)?Path",
    r"numpy(\._?core\.(multiarray|numeric))?": r"dtype|ndarray|scalar|_reconstruct|_frombuffer",
    r"numpy\.random\.\w+": r"__(generator|bit_generator|randomstate)_ctor|PCG64|MT19937|SeedSequence"
    r"|__pyx_unpickle_SeedSequence",
    r"torch": r"Size|device|bool|u?int\d+|b?float\d+\w*",
    r"torch\._utils": r"_rebuild_tensor_v[23]|_rebuild_parameter",
    r"torch\.serialization": r"_get_layout",
    r"torch\.distributed\.checkpoint\.(metadata|filesystem)": r"\w*Metadata|MetadataIndex|StorageMeta"
    r"|TensorProperties|_MEM_FORMAT_ENCODING|_StorageInfo",
}


class ForbiddenType(pickle.UnpicklingError):
    pass


def _unpickler(classes: Iterable[type] = ()) -> type[pickle.Unpickler]:
    allowed: list[Any] = [*classes, *torch.serialization.get_safe_globals()]
    by_name = {(one.__module__, one.__qualname__): one for one in allowed if hasattr(one, "__qualname__")}

    class DataUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) in by_name:
                return by_name[module, name]
            if any(re.fullmatch(m, module) and re.fullmatch(n, name) for m, n in DATA_TYPES.items()):
                return super().find_class(module, name)
            raise ForbiddenType(
                f"it holds {module}.{name}, and loading that could run code. If it is part of your judge's "
                "state, pass it to torch.serialization.add_safe_globals in the judge's file."
            )

    return DataUnpickler


def load_data(file: Path | io.BytesIO, map_location: Any = None, classes: Iterable[type] = ()) -> Any:
    """Loads like `torch.load`, but only data types. `weights_only` would refuse a deque or a NumPy array."""
    if any(name.endswith("constants.pkl") for name in zipfile.ZipFile(file).namelist()):
        raise ForbiddenType("it holds TorchScript.")
    if isinstance(file, io.BytesIO):
        file.seek(0)
    module = SimpleNamespace(__name__="pickle", Unpickler=_unpickler(classes))
    return torch.load(file, map_location, module, weights_only=False)


class SafeReader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with Path(self.path, ".metadata").open("rb") as file:
            return _unpickler()(file).load()


class SafePlanner(dcp.DefaultLoadPlanner):
    """Safely loads the non-tensor values in an optimizer's state, each of which is a separate pickle."""

    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        checked = io.BytesIO()
        torch.save(load_data(value), checked)
        checked.seek(0)
        super().load_bytes(read_item, checked)
