"""Seconds of training until SmolLM2 answers 70% of the held-out sums right, for us and for TRL's trainers.

    python -m benchmarks.race [--trainers ours trl-dpo trl-grpo] [--seeds 0 1 2]

All get the math config's prompts and grader, and are measured by one sampler on the same sums with the same
draws. Loading and measuring are not timed.
"""

import argparse
import tempfile
import time
from contextlib import suppress
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from omegaconf import OmegaConf
from torchtune_judges.recipes.online_dpo_distributed import Recipe
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from benchmarks.step import in_child
from torchtune_judges.config import Config, parse_config
from torchtune_judges.config.loading import with_overrides
from torchtune_judges.evaluation.evaluator import sample_evaluation
from torchtune_judges.kernels import REFERENCE_KERNELS
from torchtune_judges.models import open_pretrained
from torchtune_judges.processes import World
from torchtune_judges.rewards import accuracy_reward
from torchtune_judges.sampling import build_sampler
from torchtune_judges.sampling.local.sampler import CacheLimits
from torchtune_judges.training.inputs import Inputs
from torchtune_judges.training.loading import load_for_sampling

CONFIG, GOAL = "configs/smollm2_135m_math.yaml", 0.7
MEASURE_EVERY, GIVE_UP_AFTER = 48, 480  # sampled completions
# benchmarks/README.md says how these were chosen. The first batch counts prompts, and the second completions.
TUNED = {
    "trl-dpo": {"learning_rate": 4e-6, "per_device_train_batch_size": 6, "beta": 0.1},
    "trl-grpo": {"learning_rate": 4e-6, "per_device_train_batch_size": 24, "num_generations": 4},
}


class Finished(Exception):
    pass


class Course:
    """Times the steps, measures the model between them, and raises `Finished` at the goal or the limit."""

    def __init__(self, cfg: Config) -> None:
        self.cfg, self.world = cfg, World.join("cpu", None)
        self.split = Inputs.read(cfg, self.world).split
        self.completions, self.seconds, self.since = 0, 0.0, 0.0
        self.marks = [(0.0, self.accuracy(self.sampler_of(cfg.pretrained)))]

    def sampler_of(self, folder: str) -> Any:
        source = open_pretrained(folder)
        sampler = build_sampler(
            source, self.cfg, self.world, self.split.longest_prompt, None, None, CacheLimits()
        )
        sampler.load_weights(load_for_sampling(source, self.cfg, self.world, REFERENCE_KERNELS))
        return sampler

    def accuracy(self, sampler: Any) -> float:
        prompts = self.split.held_out
        texts = [
            one.text for [one] in sample_evaluation(sampler, prompts, self.cfg.seed, self.cfg.eval_sampling)
        ]
        return fmean(accuracy_reward(texts, [prompt.columns["solution"] for prompt in prompts]))

    def begin_step(self) -> None:
        self.since = time.perf_counter()

    def end_step(self, completions: int, get_sampler: Any) -> None:
        self.seconds += time.perf_counter() - self.since
        self.completions += completions
        if self.completions >= MEASURE_EVERY * len(self.marks):
            self.marks.append((self.seconds, self.accuracy(get_sampler())))
            if self.marks[-1][1] >= GOAL or self.completions >= GIVE_UP_AFTER:
                raise Finished

    def result(self) -> str:
        """The time is interpolated between the last two measurements."""
        (before, low), (after, high) = self.marks[-2:]
        curve = f"{self.completions} completions: " + ", ".join(f"{right:.0%}" for _, right in self.marks)
        if high < GOAL:
            return f"not there after {after:.0f} s, {curve}"
        return f"{before + (after - before) * (GOAL - low) / (high - low):.0f} s, {curve}"


def run_ours(course: Course) -> None:
    class Timed(Recipe):
        def train_step(self, step: int, batches: Any) -> None:
            course.begin_step()
            super().train_step(step, batches)
            course.end_step(self.cfg.batch_size * self.cfg.sampling.num_samples, lambda: self.run.sampler)

    recipe = Timed(course.cfg, course.world)
    for step, batches in recipe.run.loader:
        recipe.train_step(step, batches)


def run_trl(course: Course, trainer: str, overrides: list[str]) -> None:
    """In fp32 like ours, at a constant rate, and without gradient checkpointing."""
    from trl import GRPOConfig, GRPOTrainer
    from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

    cfg = course.cfg
    model = AutoModelForCausalLM.from_pretrained(cfg.pretrained, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(cfg.pretrained, padding_side="left")

    def current_sampler() -> Any:
        for part in (model, tokenizer):
            part.save_pretrained(f"{cfg.output_dir}/now")
        return course.sampler_of(f"{cfg.output_dir}/now")

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            course.begin_step()

        def on_step_end(self, args: Any, *others: Any, **kwargs: Any) -> None:
            completions = args.per_device_train_batch_size * (2 if trainer == "trl-dpo" else 1)
            course.end_step(completions, current_sampler)

    def correct(completions: list[Any], solution: list[int], **kwargs: Any) -> list[float | None]:
        return accuracy_reward(completions, solution)

    settings = {"output_dir": cfg.output_dir, "max_steps": cfg.max_steps, "seed": cfg.seed, "use_cpu": True}
    settings |= {
        "temperature": 1.0,
        "top_k": 0,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
    }
    settings |= {"gradient_checkpointing": False, "bf16": False, "save_strategy": "no", "report_to": []}
    settings |= {"disable_tqdm": True, "logging_strategy": "no"}
    settings |= TUNED[trainer] | dict(OmegaConf.from_dotlist(overrides))
    if trainer == "trl-dpo":
        kind, args = OnlineDPOTrainer, OnlineDPOConfig(max_new_tokens=cfg.sampling.max_new_tokens, **settings)
    else:
        kind, args = GRPOTrainer, GRPOConfig(max_completion_length=cfg.sampling.max_new_tokens, **settings)
    prompts = [course.split.dataset[row] for row in course.split.train_rows.tolist()]
    rows = Dataset.from_list(
        [{"prompt": one.messages, "solution": one.columns["solution"]} for one in prompts]
    )
    parts = {"train_dataset": rows, "processing_class": tokenizer, "callbacks": [Clock()]}
    kind(model=model, reward_funcs=correct, args=args, **parts).train()


def race(trainer: str, seed: int, args: argparse.Namespace) -> str:
    with tempfile.TemporaryDirectory() as folder:
        keys = [f"output_dir={folder}", f"seed={seed}", f"max_steps={GIVE_UP_AFTER}", "device=cpu", *args.set]
        course = Course(parse_config(with_overrides(CONFIG, keys), Config))
        with suppress(Finished):
            run_ours(course) if trainer == "ours" else run_trl(course, trainer, args.trl)
    return course.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainers", nargs="+", choices=["ours", *TUNED], default=["ours", *TUNED])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for our config")
    parser.add_argument("--trl", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for TRL's")
    args = parser.parse_args()
    for seed in args.seeds:
        for trainer in args.trainers:
            print(f"seed {seed}, {trainer}: {in_child(race, trainer, seed, args)}", flush=True)


if __name__ == "__main__":
    main()
