"""The `torchtune-judges` command."""

import argparse
import os
import sys
import traceback
from pathlib import Path

import torchtune_judges
from torchtune_judges.errors import InputError, RunError, printable, suggest
from torchtune_judges.storage.atomic import files_in, replace_text


def shipped_files() -> dict[str, Path]:
    """Returns the shipped recipes, then the configs, by name."""
    root = Path(torchtune_judges.__path__[-1])
    paths = sorted(root.glob("recipes/[!_]*.py")) + sorted(root.glob("configs/*.yaml"))
    return {path.stem: path for path in paths}


def list_files(args: argparse.Namespace) -> None:
    files = shipped_files()
    for name, path in files.items():
        summary = path.read_text(encoding="utf-8").splitlines()[0].strip('#" ')
        print(f"{path.parent.name[:-1]:<8}{name:<{max(map(len, files))}}  {summary}")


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
    replace_text(destination, source.read_text(encoding="utf-8"))
    print(f"Copied {name} to {destination}")


def export_checkpoint(args: argparse.Namespace) -> None:
    from torchtune_judges.checkpoint.format import Checkpoint

    if args.destination.is_file() or files_in(args.destination):
        raise InputError(f"{args.destination} is not empty. Choose another folder.")
    Checkpoint.open(args.checkpoint).export(args.destination.resolve(), args.dtype, args.trust_remote_code)
    print(f"The model is in {args.destination}")


def report_command(args: argparse.Namespace) -> None:
    from torchtune_judges.reporting.report import write_report

    print(f"The report is {write_report(args.runs, args.output)}")


def audit_command(args: argparse.Namespace) -> None:
    from torchtune_judges.cli.audit import run_audit

    run_audit(args.config, args.pairs, args.overrides, args.json, args.disagreements, args.fit)


def label_command(args: argparse.Namespace) -> None:
    from torchtune_judges.cli.label import run_label

    run_label(args.source, args.labels, args.only, args.overrides)


def preview_command(args: argparse.Namespace) -> None:
    from torchtune_judges.cli.preview import run_preview

    if min(args.prompts, args.nproc_per_node) < 1:
        raise InputError("--prompts and --nproc_per_node must be at least 1.")
    run_preview(args.config, args.overrides, args.json, args.prompts, args.nproc_per_node)


def selfcheck_command(args: argparse.Namespace) -> None:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", args.nproc_per_node]
    module = ["-m", "torchtune_judges.recipes.selfcheck", *args.overrides]
    os.execv(sys.executable, [sys.executable, *(launcher if args.nproc_per_node != "1" else []), *module])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="torchtune-judges", description="Online DPO for torchtune.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    commands.add_parser("ls", help="list the shipped recipes and configs").set_defaults(run=list_files)

    cp = commands.add_parser("cp", help="copy a shipped recipe or config")
    cp.add_argument("name", help="a name that `ls` shows")
    cp.add_argument("destination", help="a file or a folder")
    cp.add_argument("--force", action="store_true", help="replace an existing file")
    cp.set_defaults(run=copy_file)

    look = commands.add_parser(
        "preview", help="sample and judge a few prompts of a config, and project the run"
    )
    look.add_argument("--config", required=True, help="a run's YAML file")
    look.add_argument("--json", action="store_true", help="print only JSON, with rates from 0 to 1")
    look.add_argument("--prompts", type=int, default=16, help="how many to sample (16)")
    look.add_argument("--nproc_per_node", type=int, default=1, help="the processes to plan for (1)")
    look.add_argument("overrides", nargs="*", metavar="key=value")
    look.set_defaults(run=preview_command)

    export = commands.add_parser("export", help="turn a checkpoint into a Hugging Face folder")
    export.add_argument("checkpoint", type=Path, help="such as RUN_DIR/checkpoints/step_000100")
    export.add_argument("destination", type=Path)
    export.add_argument("--dtype", choices=["bf16", "fp32"], help="by default, that of the run's final/")
    export.add_argument("--trust-remote-code", action="store_true", help="run the Python files of the model")
    export.set_defaults(run=export_checkpoint)

    page = commands.add_parser("report", help="write a run's report.html, or compare several runs")
    page.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR")
    page.add_argument(
        "--output", type=Path, help="the file to write; by default it is in the first run's folder"
    )
    page.set_defaults(run=report_command)

    test = commands.add_parser("audit", help="test a config's judge on labelled pairs")
    test.add_argument("--config", required=True, help="a YAML file with a judge block")
    test.add_argument("--json", action="store_true", help="print only JSON, with rates from 0 to 1")
    test.add_argument(
        "--disagreements", type=Path, metavar="FILE", help="write the pairs that the judge got wrong"
    )
    test.add_argument(
        "--fit", action="store_true", help="learn the weights of rewards or criteria from the labels"
    )
    test.add_argument("pairs", metavar="PAIRS_FILE")
    test.add_argument("overrides", nargs="*", metavar="key=value")
    test.set_defaults(run=audit_command)

    label = commands.add_parser("label", help="choose between pairs of answers in the terminal")
    label.add_argument("source", metavar="RUN_DIR", help="a run's folder, or a file of pairs")
    label.add_argument("labels", type=Path, metavar="LABELS.jsonl", help="the file to add the labels to")
    label.add_argument(
        "--only",
        choices=["held-out", "training"],
        help="only the last evaluation's answers beside the starting model's, or only the pair log",
    )
    label.add_argument("overrides", nargs="*", metavar="key=value", help="such as first_column=NAME")
    label.set_defaults(run=label_command)

    check = commands.add_parser(
        "selfcheck", help="test this machine's kernels, collectives, memory and speed"
    )
    check.add_argument("--nproc_per_node", default="1", help="the processes to start, or gpu for all (1)")
    check.add_argument("overrides", nargs="*", metavar="key=value")
    check.set_defaults(run=selfcheck_command)

    # argparse cannot place overrides that follow a flag, as in `audit PAIRS --config C key=value`.
    args, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(args, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.overrides = getattr(args, "overrides", []) + rest
    try:
        args.run(args)
    except (InputError, RunError, OSError) as error:
        sys.exit(printable(f"Error: {error}"))
    except Exception:
        sys.exit(printable(traceback.format_exc()))
