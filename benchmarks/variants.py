"""Held-out accuracy on the bundled sums, from offline to online, for equal numbers of completions."""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

DPO = ["torchtune_judges/recipes/online_dpo_distributed", "--config", "configs/smollm2_135m_math.yaml"]
GRPO = ["examples/grpo.py", "--config", "examples/grpo.yaml"]
COMPLETIONS_PER_STEP = 24
# The recipe, the samples per prompt, and the steps between two syncs of the sampler.
VARIANTS = {
    "never synced": (DPO, 2, "null"),
    "synced every 5 steps": (DPO, 2, 5),
    "online, 2 samples": (DPO, 2, 1),
    "online, 4 samples": (DPO, 4, 1),
    "GRPO fork, 4 samples": (GRPO, 4, 1),
}


def accuracy(name: str, seed: int, args: argparse.Namespace) -> tuple[float, float]:
    """Before and after. A run that has finished before is only read."""
    recipe, samples, sync = VARIANTS[name]
    folder = args.output / f"{name.replace(',', '').replace(' ', '_')}_{args.steps}_steps_seed_{seed}"
    keys = {
        "output_dir": folder,
        "seed": seed,
        "max_steps": args.steps,
        "batch_size": COMPLETIONS_PER_STEP // samples,
        "sampling.num_samples": samples,
        "sampling.sync_every_n_steps": sync,
        "eval.num_prompts": 96,
        "save_at_end": False,
        "overwrite": True,
    }
    if not (folder / "final").exists():
        command = [
            sys.executable,
            "-m",
            "torchtune._cli.tune",
            "run",
            *recipe,
            *(f"{k}={v}" for k, v in keys.items()),
        ]
        result = subprocess.run(
            command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True
        )
        if result.returncode:
            raise SystemExit(result.stderr)
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    return last["eval/start/rewards/correct"], last["eval/rewards/correct"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, on one thread each")
    parser.add_argument("--output", type=Path, default=Path("runs/variants"))
    args = parser.parse_args()
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = {
            (name, seed): pool.submit(accuracy, name, seed, args) for seed in range(3) for name in VARIANTS
        }
    rows = {"before training": [runs[next(iter(VARIANTS)), seed].result()[0] for seed in range(3)]}
    rows |= {name: [runs[name, seed].result()[1] for seed in range(3)] for name in VARIANTS}
    print("| | seed 0 | seed 1 | seed 2 | mean |\n| --- | --- | --- | --- | --- |")
    for name, values in rows.items():
        print(f"| {name} | {' | '.join(f'{value:.0%}' for value in [*values, fmean(values)])} |")


if __name__ == "__main__":
    main()
