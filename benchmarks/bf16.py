"""Runs the quickstart in fp32 and in bf16, and prints how much each shortens the held-out answers.

    python -m benchmarks.bf16 [SEED ...]

Most CPUs multiply bf16 matrices very slowly. So large products widen their bf16 operands to fp32 and round
the result, which is the arithmetic of a GPU's tensor cores. All else is the recipe's own bf16.
"""

import sys
import tempfile
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from torchtune_judges.recipes.online_dpo_distributed import Recipe

from torchtune_judges.config import Config, parse_config
from torchtune_judges.processes import World

QUICKSTART = Path(__file__).parent.parent / "configs/smollm2_135m_length.yaml"
NATIVE_LINEAR = F.linear


def widened_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    is_decoding = torch.is_inference_mode_enabled() and len(x) <= 8
    if x.is_cuda or is_decoding:
        return NATIVE_LINEAR(x, weight, bias)
    return NATIVE_LINEAR(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def shortening(dtype: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder, patch.object(F, "linear", widened_linear):
        keys = {"output_dir": folder, "dtype": dtype, "seed": seed, "save_at_end": False}
        cfg = parse_config(OmegaConf.merge(OmegaConf.load(QUICKSTART), keys), Config)  # type: ignore[arg-type]
        recipe = Recipe(cfg, World.join(cfg.device, cfg.dtype))
        recipe.train()
        last = recipe.run.folder.last_metrics()
    before, after = last["eval/start/completion_tokens"], last["eval/completion_tokens"]
    moved = last.get("weights_moved")
    print(f"{dtype}, seed {seed}: {before:.1f} to {after:.1f} tokens, weights_moved {moved}", flush=True)
    return 1 - after / before


if __name__ == "__main__":
    seeds = [int(seed) for seed in sys.argv[1:]] or [0, 1, 2]
    bf16, fp32 = (fmean(shortening(dtype, seed) for seed in seeds) for dtype in ("bf16", "fp32"))
    print(f"shorter by {fp32:.1%} in fp32 and {bf16:.1%} in bf16, which is {bf16 / fp32:.0%} of that")
