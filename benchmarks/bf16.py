"""Trains the quickstart and the math config in bf16 and in fp32, and prints their held-out figures.

python -m benchmarks.bf16 [--dtypes bf16 fp32] [--seeds 0 1 2]
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

from omegaconf import OmegaConf
from torchtune_judges.recipes.online_dpo_distributed import Recipe

from torchtune_judges.config import Config, parse_config
from torchtune_judges.processes import World

CONFIGS = Path(__file__).parent.parent / "configs"
METRICS = {"smollm2_135m_length": "completion_tokens", "smollm2_135m_math": "rewards/correct"}


def before_and_after(name: str, dtype: str, seed: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        keys = {"output_dir": folder, "dtype": dtype, "seed": seed, "save_at_end": False}
        cfg = parse_config(OmegaConf.merge(OmegaConf.load(CONFIGS / f"{name}.yaml"), keys), Config)
        recipe = Recipe(cfg, World.join(cfg.device, cfg.dtype))
        recipe.train()
        last = recipe.run.folder.last_metrics()
    return last[f"eval/start/{METRICS[name]}"], last[f"eval/{METRICS[name]}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", default=["bf16", "fp32"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    for name, dtype, seed in product(METRICS, args.dtypes, args.seeds):
        before, after = before_and_after(name, dtype, seed)
        print(f"{name} in {dtype}, seed {seed}: {METRICS[name]} from {before:.3f} to {after:.3f}", flush=True)
