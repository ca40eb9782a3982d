"""Times a training step of our recipe, of TRL and of stock torchtune, each in a process of its own."""

import argparse
import dataclasses
import json
import multiprocessing
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import torch
from omegaconf import OmegaConf

from benchmarks.workloads import BETA, LEARNING_RATE, SHAPES, WORKLOADS, Workload, write_model, write_prompts
from torchtune_judges.cli.selfcheck.workloads import Floor, measure_floor
from torchtune_judges.models.source import DTYPES
from torchtune_judges.processes.cpu import has_bf16_instructions

TRAINERS = ("ours", "trl", "torchtune")


def in_child(function: Any, *args: Any) -> Any:
    """Keeps this process small: the peak memory that a child reports starts at its parent's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def prepare(work: Workload, device: str, dtype: str, model: Path) -> Floor:
    """Measures the floor and writes the model, in one child, since its imports take longer than either."""
    floor = measure_floor(work, device, DTYPES[dtype])
    write_model(SHAPES[work.shape], model, work.stop_chance, device)
    return floor


def make_config(work: Workload, args: argparse.Namespace, folder: Path, trainer: str) -> dict[str, Any]:
    return {
        "output_dir": str(folder / trainer),
        "pretrained": str(folder / "model"),
        "dataset": {
            "_component_": "torchtune_judges.data.prompt_dataset",
            "source": str(folder / "prompts.jsonl"),
        },
        "judge": {"_component_": "torchtune_judges.cli.selfcheck.bench.FirstWins"},
        "sampling": {"max_new_tokens": work.new_tokens},
        "loss": {"_component_": "torchtune.rlhf.loss.DPOLoss", "beta": BETA},
        "optimizer": {"_component_": "torch.optim.AdamW", "lr": LEARNING_RATE},
        "lora": {"rank": 16, "alpha": 32, "merge": False} if args.lora else None,
        "batch_size": work.prompts,
        "max_steps": 1 + args.steps,
        "save_at_end": False,
        "eval": {"num_prompts": 0},
        "device": args.device,
        "dtype": args.dtype,
    }


def run(trainer: str, work: Workload, args: argparse.Namespace, folder: Path) -> list[dict[str, float]] | str:
    """The trainer's metrics for each step, or its last words if it fails, as a peer out of memory may."""
    config, path = make_config(work, args, folder, trainer), folder / f"{trainer}.yaml"
    if trainer == "ours":
        recipe = "torchtune_judges/recipes/online_dpo_distributed"
        command = [
            sys.executable,
            "-m",
            "torchtune._cli.tune",
            "run",
            recipe,
            "--config",
            str(path),
            *args.set,
        ]
    else:
        config["trl"] = OmegaConf.from_dotlist(args.trl)
        command = [sys.executable, "-m", "benchmarks.peers", trainer, str(path)]
    OmegaConf.save(config, path)
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        return f"failed with status {result.returncode}: {result.stderr[-600:]}"
    for warning in re.findall("WARNING: .*", result.stderr):  # such as a fast path that fell back
        print(warning, flush=True)
    return [json.loads(line) for line in (folder / trainer / "metrics.jsonl").read_text().splitlines()]


def summarize(steps: list[dict[str, float]]) -> dict[str, float]:
    """Medians over all steps but the first, whose extra time is the warm-up."""
    keys = ("step_seconds", "seconds/sample", "seconds/train", "num_pairs", "completion_tokens")
    middle = {key: median(step[key] for step in steps[1:]) for key in keys}
    tokens = 2 * middle["num_pairs"] * middle["completion_tokens"]
    return {
        "s/step": middle["step_seconds"],
        "sample": middle["seconds/sample"],
        "train": middle["seconds/train"],
        "other": max(0, middle["step_seconds"] - middle["seconds/sample"] - middle["seconds/train"]),
        "tokens": tokens,
        "tokens/s": tokens / middle["step_seconds"],
        "peak GiB": steps[-1]["peak_memory_gib"],
        "warm-up s": steps[0]["step_seconds"] - middle["step_seconds"],
    }


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=WORKLOADS, default="0.5b" if device == "cuda" else "cpu")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=device)
    parser.add_argument("--dtype", choices=DTYPES, help="of all trainers, if not our recipe's default here")
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--prompts", type=int, help="prompts a step, in place of the workload's")
    parser.add_argument("--rows", type=int, default=0, help="the least number of rows in the data set")
    parser.add_argument("--lora", action="store_true", help="train adapters, and give TRL PEFT's")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for our recipe")
    parser.add_argument(
        "--trl", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for TRL's config"
    )
    args = parser.parse_args()

    work = WORKLOADS[args.work]
    # torchtune's `generate` would need masks and positions for padded prompts.
    suits_torchtune = not (work.uneven or args.lora) and SHAPES[work.shape].model_type in ("llama", "qwen2")
    args.trainers = args.trainers or (TRAINERS if suits_torchtune else TRAINERS[:2])
    if "torchtune" in args.trainers and not suits_torchtune:
        parser.error("the torchtune peer takes only even work on Llama or Qwen2, without LoRA")
    work = dataclasses.replace(work, prompts=args.prompts or work.prompts)
    args.dtype = args.dtype or ("bf16" if args.device == "cuda" or has_bf16_instructions() else "fp32")
    hardware = (
        torch.cuda.get_device_name() if args.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    )
    print(f"{work} in {args.dtype} on {hardware}, torch {torch.__version__}")

    failed = False
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        floor = in_child(prepare, work, args.device, args.dtype, folder / "model")
        print(f"floor: {floor.seconds:.3f} s/step ({floor.rates})", flush=True)
        write_prompts(work, max(args.rows, work.prompts * (1 + args.steps)), folder / "prompts.jsonl")
        for trainer in args.trainers:
            steps = run(trainer, work, args, folder)
            if isinstance(steps, str):
                print(f"{trainer:<10} {steps}", flush=True)
                failed = True
                continue
            row = summarize(steps)
            row["x floor"] = row["s/step"] / floor.seconds
            print(f"{trainer:<10}", "  ".join(f"{key} {value:.3f}" for key, value in row.items()), flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
