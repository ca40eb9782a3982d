"""Tunes each method's learning rate, runs it on fresh seeds, and prints a table and draws a plot.

    python -m benchmarks.study [--plot benchmarks/study/study.png]

A run's figure is its exact chance of sampling the right answer at temperature 1. Results are kept in
--output, so a study that was stopped goes on where it was.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from matplotlib.figure import Figure
from omegaconf import OmegaConf
from torchtune_judges.recipes import online_dpo_distributed as dpo

from benchmarks.study.task import encode, prepare, splits
from examples import grpo
from torchtune_judges.config import parse_config
from torchtune_judges.evaluation.metrics import t_interval
from torchtune_judges.models import ScoringBatch
from torchtune_judges.processes import World

STEPS, SAMPLES_A_STEP, CURVE_EVERY = 200, 64, 20
TUNING_SEEDS, SEEDS = (100, 101), range(10)
RATES = [1.25e-6 * 2**power for power in range(12)]
FIRST_RATES = (8, 3)  # indices
ALL_PAIRS = ["sampling.pairs_per_prompt=4"]
# Each takes 4 samples a prompt, unless it says otherwise.
METHODS = {
    "frozen-sampler DPO": ["sampling.sync_every_n_steps=null"],
    "semi-online DPO, synced every 20 steps": ["sampling.sync_every_n_steps=20"],
    "online DPO, 2 samples": ["sampling.num_samples=2"],
    "online DPO": [],
    "GRPO": [],
    "online DPO, all pairs": ALL_PAIRS,
    "online DPO, all pairs, skip_tied": [*ALL_PAIRS, "sampling.skip_tied=true"],
    "online DPO, all pairs, NLL term of 0.1": [*ALL_PAIRS, "loss.nll_weight=0.1"],
    "online DPO, all pairs, reference moved every 20 steps": [*ALL_PAIRS, "reference.sync_every_n_steps=20"],
    "online DPO, all pairs, skip_tied, NLL term": [
        *ALL_PAIRS,
        "sampling.skip_tied=true",
        "loss.nll_weight=0.1",
    ],
}
PLOTTED = [name for name in METHODS if "all pairs" not in name or "0.1" in name]
Curves = dict[str, list[float]]  # by split


def config(name: str, rate: float, seed: int, folder: Path, output: str) -> Any:
    keys = {
        "output_dir": output,
        "pretrained": str(folder / "model"),
        "dataset": {
            "_component_": "torchtune_judges.data.prompt_dataset",
            "source": str(folder / "train.jsonl"),
        },
        "judge": {
            "_component_": "torchtune_judges.RewardPairwiseJudge",
            "rewards": {"right": "benchmarks.study.task.is_right"},
        },
        "sampling": {"num_samples": 4, "max_new_tokens": 4},
        "optimizer": {"_component_": "torch.optim.AdamW", "lr": rate, "weight_decay": 0.0},
        "eval": {"num_prompts": 0},
        **{"epochs": STEPS, "max_steps": STEPS, "seed": seed, "save_at_end": False, "device": "cpu"},
        **({} if "GRPO" in name else {"loss": {"_component_": "torchtune_judges.losses.DPOLoss"}}),
    }
    merged = OmegaConf.merge(keys, OmegaConf.from_dotlist(METHODS[name]))
    merged.batch_size = SAMPLES_A_STEP // merged.sampling.num_samples
    return merged


def run(name: str, rate: float, seed: int, folder: Path) -> Curves:
    path = folder / f"{name}, {rate:g}, {seed}.json"
    if not path.exists():
        fork, world = grpo if "GRPO" in name else dpo, World.join("cpu", None)
        held_out = {
            key: ScoringBatch.from_labels(*encode(splits()[key]), world.device) for key in ("tune", "test")
        }
        curves: Curves = {key: [] for key in held_out}

        class Measured(fork.Recipe):
            def train_step(self, step: int, batches: Any) -> None:
                super().train_step(step, batches)
                if step % CURVE_EVERY == 0:
                    self.measure()

            @torch.no_grad()
            def measure(self) -> None:
                for key, batch in held_out.items():
                    curves[key].append(self.run.policy(batch).sum(dim=1).exp().mean().item())

        with tempfile.TemporaryDirectory() as output:
            recipe = Measured(parse_config(config(name, rate, seed, folder, output), fork.Config), world)
            recipe.measure()
            recipe.train()
        path.write_text(json.dumps(curves))
    return json.loads(path.read_text())


def tuned_rate(name: str, folder: Path) -> float:
    """Climbs until neither neighbour is better. If that ends below the start, it climbs again from lower."""

    def gain(index: int) -> float:
        curves = [run(name, RATES[index], seed, folder)["tune"] for seed in TUNING_SEEDS]
        return fmean(curve[-1] - curve[0] for curve in curves)

    for index in FIRST_RATES:
        while (best := max(range(max(0, index - 1), min(len(RATES), index + 2)), key=gain)) != index:
            index = best
        if gain(index) > 0:
            break
    return RATES[index]


def with_interval(values: list[float], sign: str = "") -> str:
    low, high = t_interval(values)
    return f"{100 * fmean(values):{sign}.1f} ({100 * low:{sign}.1f} to {100 * high:{sign}.1f})"


def draw(results: dict[str, list[list[float]]], path: Path) -> None:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes, samples = figure.subplots(), [step * SAMPLES_A_STEP for step in range(0, STEPS + 1, CURVE_EVERY)]
    for name in PLOTTED:
        curves = results[name]
        points = [[100 * value for value in point] for point in zip(*curves, strict=True)]
        [line] = axes.plot(samples, list(map(fmean, points)), "--" if "GRPO" in name else "-", label=name)
        axes.fill_between(
            samples, *zip(*map(t_interval, points), strict=True), color=line.get_color(), alpha=0.12
        )
    axes.set(xlabel="sampled completions", ylabel="% right on the test sums")
    figure.legend(loc="outside right center", frameon=False, fontsize="small")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/study"))
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if not (args.output / "model/config.json").exists():
        prepare(args.output)
    rates = {name: tuned_rate(name, args.output) for name in METHODS}
    results = {
        name: [run(name, rates[name], seed, args.output)["test"] for seed in SEEDS] for name in METHODS
    }
    print(f"Before training: {results['GRPO'][0][0]:.1%}")
    print(
        "| method | learning rate | % right at the end | points over GRPO, at the end | over the whole run |"
    )
    print("| --- " * 5 + "|")
    for name, curves in results.items():
        cells = [name, f"{rates[name]:.2g}", with_interval([curve[-1] for curve in curves])]
        for part in (slice(-1, None), slice(1, None)):
            seeds = zip(curves, results["GRPO"], strict=True)
            gains = [fmean(own[part]) - fmean(other[part]) for own, other in seeds]
            cells.append(with_interval(gains, "+") if any(gains) else "")
        print(f"| {' | '.join(cells)} |")
    if args.plot:
        draw(results, args.plot)


if __name__ == "__main__":
    main()
