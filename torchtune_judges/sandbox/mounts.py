"""The files that a sandbox sees: Python, its standard library, shared libraries and the packages named."""

import importlib.metadata
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchtune_judges.errors import InputError

PYTHON = Path(getattr(sys, "_base_executable", sys.executable)).resolve()  # not a virtual environment's link
PYTHON_LIBRARIES = [Path(sys.base_prefix, name).resolve() for name in ("lib", sys.platlibdir)]
SYSTEM_LIBRARIES = [Path(name) for name in ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")]
RUNNER, PACKAGES = "/sandbox", "/packages"
TMP_BYTES = 64 * 2**20


def mount_options(packages: dict[str, Path]) -> list[str]:
    """Returns bubblewrap's options. Only /tmp can be written, and it starts empty."""
    options = ["--size", str(TMP_BYTES), "--tmpfs", "/tmp", "--ro-bind", str(PYTHON), str(PYTHON)]
    for path in dict.fromkeys(filter(Path.exists, SYSTEM_LIBRARIES + PYTHON_LIBRARIES)):
        if path.is_symlink() and path.resolve() in SYSTEM_LIBRARIES:
            options += ["--symlink", str(path.resolve()), str(path)]
            continue
        options += ["--ro-bind", str(path), str(path)]
        # Installed packages may hold the user's own code, or a benchmark's solutions.
        for installed in sorted(path.glob("python*/*-packages")):
            if installed.resolve() == installed:
                options += ["--tmpfs", str(installed), "--remount-ro", str(installed)]
    for name, path in packages.items():
        options += ["--ro-bind", str(path), f"{PACKAGES}/{name}"]
    options += ["--ro-bind", str(Path(__file__).with_name("inside")), RUNNER]
    # Root owns the real /dev/null, so under root a program could change its permissions for everyone.
    return [*options, "--symlink", "/tmp/null", "/dev/null", "--remount-ro", "/", "--chdir", "/tmp"]


def package_files(names: Sequence[str]) -> dict[str, Path]:
    """Returns the top-level files and folders of these installed packages, and of those that they require."""
    wanted = list(names)
    found: dict[str, Path] = {}
    for name in wanted:
        try:
            package = importlib.metadata.distribution(name)
        except (importlib.metadata.PackageNotFoundError, ValueError):
            raise InputError(f'packages: "{name}" is not installed. Name it as pip does.') from None
        tops = {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}
        found |= {top: Path(str(package.locate_file(top))) for top in sorted(tops)}
        wanted += [required for required in _requirements(package) if required not in wanted]
    return found


def _requirements(package: importlib.metadata.Distribution) -> Iterator[str]:
    """Yields the installed packages that this one requires, without those of its extras."""
    for line in package.requires or ():
        name = re.split(r"[^\w.-]", line)[0]
        if "extra" not in line.partition(";")[2] and any(importlib.metadata.distributions(name=name)):
            yield name
