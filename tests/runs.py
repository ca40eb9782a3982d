"""Runs the recipe on a tiny model: through `tune run`, in warm processes, or in this one."""

import inspect
import json
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import get_type_hints
from unittest.mock import patch

import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file
from torchtune_judges.recipes.online_dpo_distributed import Recipe

from tests.warm_start import run_module
from torchtune_judges.config import parse_config
from torchtune_judges.processes import World

ROOT = Path(__file__).parent.parent
RECIPE = "torchtune_judges/recipes/online_dpo_distributed"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TUNE = [sys.executable, "-m", "torchtune._cli.tune", "run"]
CLI = [sys.executable, "-c", "from torchtune_judges.cli import main; main()"]
QUICK_START = str(ROOT / "tests/quick_start")
ENV = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(ROOT), QUICK_START, os.environ.get("PYTHONPATH", "")]),
    "PYTHONDONTWRITEBYTECODE": "",
    "OMP_NUM_THREADS": "1",
}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    with path.open() as file:
        return [json.loads(line) for line in file]


class Run:
    """A config in a folder. Keywords replace top-level keys, and `set` takes dotted ones."""

    def __init__(self, folder, model, rows=None, **keys):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        rows = rows or [{"prompt": f"Question {i}{'?' * (i % 5)}"} for i in range(40)]
        self.output = folder / "out"
        defaults = {
            "output_dir": str(self.output),
            "pretrained": str(model),
            "dataset": {
                "_component_": "torchtune_judges.data.prompt_dataset",
                "source": write_jsonl(folder / "prompts.jsonl", rows),
            },
            "judge": {"_component_": "torchtune_judges.judges.LengthPairwiseJudge", "unit": "tokens"},
            # A random model needs many stop tokens for its completions to differ in length.
            "sampling": {"max_new_tokens": 10, "stop_tokens": list(range(3, 33))},
            "optimizer": {"_component_": "torch.optim.AdamW", "lr": 1e-3},
            "batch_size": 4,
            "max_steps": 3,
            "eval": {"num_prompts": 0},
            "device": "cpu",
        }
        self.config = OmegaConf.create(defaults | keys)

    def set(self, *overrides):
        self.config = OmegaConf.merge(self.config, OmegaConf.from_dotlist(list(overrides)))
        return self

    def recipe(self, kind=Recipe):
        cfg = parse_config(self.config, get_type_hints(kind.__init__)["cfg"])
        return kind(cfg, World.join(cfg.device, cfg.dtype))

    def train(self, kind=Recipe, report=False):
        recipe = self.recipe(kind)
        recipe.train()
        # Drawing the charts takes longer than training does.
        with nullcontext() if report else patch("torchtune_judges.reporting.report.write_report"):
            recipe.run.finish()
        return self

    def copy_recipe(self):
        """Puts a user's copy of the recipe in the folder, and returns the name to launch it by."""
        shutil.copy(inspect.getfile(Recipe), self.folder / "my_recipe.py")
        return "my_recipe.py"

    def command(self, *overrides, processes=None, recipe=RECIPE, launcher=()):
        OmegaConf.save(self.config, self.folder / "config.yaml")
        launcher = [*launcher, "--nproc_per_node", str(processes)] if processes else []
        return [*TUNE, *launcher, recipe, "--config", "config.yaml", *overrides]

    def tune(self, *overrides, check=True, **options):
        command = self.command(*overrides, **options)
        self.result = subprocess.run(
            command, cwd=self.folder, env=ENV, capture_output=True, text=True, timeout=240
        )
        assert (self.result.returncode == 0) == check, self.result.stderr
        return self

    def warm(self, *overrides, processes=None, recipe=RECIPE):
        """As `tune`, without the launcher, the report, and the seconds that importing torch takes."""
        if torch.cuda.is_available():  # which does not survive a fork
            return self.tune(*overrides, processes=processes, recipe=recipe)
        OmegaConf.save(self.config, self.folder / "config.yaml")
        module, arguments = (
            recipe.removesuffix(".py").replace("/", "."),
            ["--config", "config.yaml", *overrides],
        )
        self.result = run_module(module, arguments, self.folder, ENV, processes, timeout=240)
        assert self.result.returncode == 0, self.result.stderr
        return self

    @property
    def metrics(self):
        return read_jsonl(self.output / "metrics.jsonl")

    @property
    def pairs(self):
        return [line for path in sorted(self.output.glob("pairs/*.jsonl")) for line in read_jsonl(path)]

    @property
    def weights(self):
        return load_file(self.output / "final/model.safetensors")


def assert_same_weights(actual, expected, atol=0.0):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


def untimed(metrics):
    return [{k: v for k, v in line.items() if "seconds" not in k and "memory" not in k} for line in metrics]


def assert_same_run(actual, expected):
    """Bit for bit, timings aside."""
    assert untimed(actual.metrics) == untimed(expected.metrics)
    assert actual.pairs == expected.pairs
    assert_same_weights(actual.weights, expected.weights)
