"""The `torchtune-judges` command."""

import argparse
import shutil
import sys
from pathlib import Path

import torchtune_judges
from torchtune_judges.errors import InputError, RunError, suggest


def shipped_files() -> dict[str, Path]:
    """The recipes, then the configs, by name."""
    root = Path(torchtune_judges.__path__[-1])
    paths = sorted(root.glob("recipes/[!_]*.py")) + sorted(root.glob("configs/*.yaml"))
    return {path.stem: path for path in paths}


def list_files(args: argparse.Namespace) -> None:
    for name, path in shipped_files().items():
        summary = path.read_text(encoding="utf-8").splitlines()[0].strip('#" ')
        print(f"{path.parent.name[:-1]:<8}{name:<30}{summary}")


def copy_file(args: argparse.Namespace) -> None:
    files = shipped_files()
    name = Path(args.name).name.removesuffix(".py").removesuffix(".yaml")
    if name not in files:
        raise InputError(f'No recipe or config is called "{args.name}". {suggest(name, files, "There are")}')
    source, destination = files[name], Path(args.destination)
    if destination.is_dir() or args.destination.endswith("/"):
        destination /= source.name
    elif not destination.suffix:
        destination = destination.with_suffix(source.suffix)
    if destination.exists() and not args.force:
        raise InputError(f"{destination} exists. Choose another name, or pass --force to replace it.")
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)
    print(f"Copied {name} to {destination}")


def export_checkpoint(args: argparse.Namespace) -> None:
    from torchtune_judges.training.checkpoints import Checkpoint  # loads torch

    if args.destination.exists() and any(args.destination.iterdir()):
        raise InputError(f"{args.destination} is not empty. Choose another folder.")
    Checkpoint.open(args.checkpoint).export(args.destination.resolve())
    print(f"The model is in {args.destination}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="torchtune-judges", description="Online DPO for torchtune.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    commands.add_parser("ls", help="list the shipped recipes and configs").set_defaults(run=list_files)

    cp = commands.add_parser("cp", help="copy a shipped recipe or config")
    cp.add_argument("name", help="a name that `ls` shows")
    cp.add_argument("destination", help="a file or a folder")
    cp.add_argument("--force", action="store_true", help="replace an existing file")
    cp.set_defaults(run=copy_file)

    export = commands.add_parser("export", help="turn a checkpoint into a Hugging Face folder")
    export.add_argument("checkpoint", type=Path, help="such as RUN_DIR/checkpoints/step_000100")
    export.add_argument("destination", type=Path)
    export.set_defaults(run=export_checkpoint)

    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (InputError, RunError, OSError) as error:
        sys.exit(f"Error: {error}")
