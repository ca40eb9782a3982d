"""Times the quickstart's steps alone and beside busy processes, against their fair share of the CPU.

    python -m benchmarks.busy [--busy 3] [KEY=VALUE ...]

The scheduler shares the cores evenly among threads. A step that keeps all of its threads busy would so take
(threads + busy processes) / cores times as long as it does alone.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

import torch

CONFIG = Path(__file__).parent.parent / "configs/smollm2_135m_length.yaml"
KEYS = ["max_steps=4", "eval.num_prompts=0", "eval.suites=null", "save_at_end=false"]


def step_seconds(busy: int, overrides: list[str]) -> float:
    """The mean of all steps but the first."""
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy)]
    try:
        with tempfile.TemporaryDirectory() as folder:
            tune = [sys.executable, "-m", "torchtune._cli.tune", "run"]
            recipe = ["torchtune_judges/recipes/online_dpo_distributed", "--config", str(CONFIG)]
            command = [*tune, *recipe, f"output_dir={folder}", *KEYS, *overrides]
            subprocess.run(command, check=True, capture_output=True)
            lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    finally:
        for other in others:
            other.kill()
    return mean(json.loads(line)["step_seconds"] for line in lines[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--busy", type=int, default=3)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    alone, beside = (step_seconds(busy, args.overrides) for busy in (0, args.busy))
    fair = alone * max(1, (torch.get_num_threads() + args.busy) / len(os.sched_getaffinity(0)))
    print(f"{alone:.1f} s/step alone, {beside:.1f} when busy: {beside / fair:.2f} x the fair {fair:.1f}")
