"""Downloads a model's files from the hub, which hears from one process however many there are."""

from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import filter_repo_objects, tqdm

from torchtune_judges.errors import InputError
from torchtune_judges.processes import World


class _LateBar(tqdm):
    """It shows only after two seconds, and so never for files that are in the cache."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 2})


def fetch(name: str, revision: str | None, patterns: list[str], world: World | None) -> Path:
    """The snapshot's folder. With a `world`, every process must call this, and all get the same commit."""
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
