"""Times a step on stored rows of uneven length: our two recipes, and TRL's three trainers."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from omegaconf import OmegaConf

from benchmarks.peers import now, record
from benchmarks.step import in_child
from benchmarks.workloads import BETA, LEARNING_RATE, SHAPES, WORKLOADS, Workload, write_model
from torchtune_judges.storage.run_folder import read_lines

KINDS = ("sft", "dpo", "reward_model")
# The workloads' tokenizer has a token for each word of one or two letters, after a space.
TEMPLATE = "{% for m in messages %}{{ m.content }}<eos>{% endfor %}"
WORDS = [f" {first}{second}" for first in "abcdefghijklmnop" for second in "abcdefghijklmnopqrstuvwxyz"]


def write_rows(path: Path, kind: str, count: int, longest_prompt: int, longest_answer: int) -> None:
    """Each length is drawn evenly from an eighth of the longest up to it."""
    rng = random.Random(0)

    def turn(role: str, longest: int) -> list[dict[str, str]]:
        return [{"role": role, "content": "".join(rng.choices(WORDS, k=rng.randint(longest // 8, longest)))}]

    with path.open("w") as file:
        for _ in range(count):
            sides = ["completion"] if kind == "sft" else ["chosen", "rejected"]
            row = {"prompt": turn("user", longest_prompt)} | {
                s: turn("assistant", longest_answer) for s in sides
            }
            print(json.dumps(row), file=file)


def make_config(kind: str, work: Workload, args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    dataset = "demonstration_dataset" if kind == "sft" else "pair_dataset"
    return {
        "output_dir": str(folder / "out"),
        "overwrite": True,
        "pretrained": str(folder / "model"),
        "dataset": {"_component_": f"torchtune_judges.data.{dataset}", "source": str(folder / "rows.jsonl")},
        "optimizer": {"_component_": "torch.optim.AdamW", "lr": LEARNING_RATE},
        "batch_size": work.prompts,
        "max_steps": 1 + args.steps,
        "shuffle": False,
        "save_at_end": False,
        "eval": {"num_prompts": 0},
        "device": args.device,
        "dtype": args.dtype,
    }


def run_trl(kind: str, cfg: Any) -> None:
    """TRL's trainer on the same batches, without gradient checkpointing or clipping, all in `dtype`."""
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            self.start = now(cfg)

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            record(cfg, now(cfg) - self.start, 0, 0)

    trainer, config, own = {
        "sft": (trl.SFTTrainer, trl.SFTConfig, {}),
        "dpo": (trl.DPOTrainer, trl.DPOConfig, {"beta": BETA}),
        "reward_model": (trl.RewardTrainer, trl.RewardConfig, {}),
    }[kind]
    settings = config(
        output_dir=cfg.output_dir,
        per_device_train_batch_size=cfg.batch_size,
        max_steps=cfg.max_steps,
        max_length=None,
        learning_rate=cfg.optimizer.lr,
        optim="adamw_torch_fused",
        max_grad_norm=0,
        gradient_checkpointing=False,
        bf16=False,
        model_init_kwargs={"dtype": torch.float32 if cfg.dtype == "fp32" else torch.bfloat16},
        train_sampling_strategy="sequential",
        use_cpu=cfg.device == "cpu",
        save_strategy="no",
        report_to=[],
        **own,
    )
    rows = Dataset.from_list(list(map(json.loads, Path(cfg.dataset.source).read_text().splitlines())))
    trainer(model=cfg.pretrained, args=settings, train_dataset=rows, callbacks=[Clock()]).train()


def run(trainer: str, kind: str, config: dict[str, Any], folder: Path) -> list[dict[str, float]]:
    config = config | {"output_dir": str(folder / f"{trainer}_{kind}")}
    if trainer == "trl":
        in_child(run_trl, kind, OmegaConf.create(config))
        return list(map(json.loads, Path(config["output_dir"], "metrics.jsonl").read_text().splitlines()))
    OmegaConf.save(config, folder / "config.yaml")
    recipe = f"torchtune_judges/recipes/{'reward_model' if kind == 'reward_model' else 'offline'}"
    command = [sys.executable, "-m", "torchtune._cli.tune", "run", recipe, "--config", folder / "config.yaml"]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise SystemExit(result.stderr)
    return list(read_lines(Path(config["output_dir"], "metrics.jsonl")))


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=WORKLOADS, default="0.5b" if device == "cuda" else "cpu")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=device)
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="bf16" if device == "cuda" else "fp32")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--steps", type=int, default=4, help="timed steps, after one to warm up")
    parser.add_argument(
        "--rows", nargs="+", type=int, help="measure only our memory, with files of these sizes"
    )
    args = parser.parse_args()

    work = WORKLOADS["tiny" if args.rows else args.work]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_child(write_model, SHAPES[work.shape], folder / "model", None, args.device)
        (folder / "model/chat_template.jinja").write_text(TEMPLATE)
        for rows in args.rows or ():
            write_rows(folder / "rows.jsonl", "dpo", rows, 32, 32)
            config, start = make_config("dpo", work, args, folder), time.perf_counter()
            steps = run("ours", "dpo", config | {"shuffle": True, "eval": {"num_prompts": 32}}, folder)
            peak, seconds = steps[-1]["peak_memory_gib"] * 1024, time.perf_counter() - start
            print(f"{rows:,} pairs: {seconds:.0f} s for the whole run, peak {peak:.0f} MiB", flush=True)
        for kind in () if args.rows else args.kinds:
            count = work.prompts * (1 + args.steps)
            write_rows(folder / "rows.jsonl", kind, count, work.prompt_tokens, work.prompt_tokens)
            for trainer in ("ours", "trl"):
                steps = run(trainer, kind, make_config(kind, work, args, folder), folder)
                seconds, peak = (
                    fmean(step["step_seconds"] for step in steps[1:]),
                    steps[-1]["peak_memory_gib"],
                )
                print(f"{kind:<13}{trainer:<5} s/step {seconds:.2f}  peak GiB {peak:.2f}", flush=True)


if __name__ == "__main__":
    main()
