"""Sets the recipe up on random models in a temporary folder, and prints the checks' results as a table."""

import io
import logging
import platform
import shutil
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import torch
from omegaconf import OmegaConf
from pydantic import Field
from transformers.utils.logging import disable_progress_bar

from torchtune_judges.cli.selfcheck.workloads import SHAPES, Workload, write_model, write_prompts
from torchtune_judges.config import Config, parse_config
from torchtune_judges.config.settings import Settings
from torchtune_judges.errors import InputError
from torchtune_judges.judges import Verdict
from torchtune_judges.processes import World
from torchtune_judges.records import Rollout
from torchtune_judges.training.memory import plan_memory

MAX_STEPS = 4
QUICK_WORK = {
    "cuda": Workload("small", 4, 48, 24, uneven=True),
    "cpu": Workload("tiny", 3, 12, 6, uneven=True),
}
# The first workload that fits in memory is used.
TIMED_WORK = {
    "cuda": [Workload(shape, 16, 256, 256) for shape in ("qwen2.5-0.5b", "smollm2-135m", "small")],
    "cpu": [Workload("small", 2, 48, 16)],
}


class SelfcheckConfig(Settings):
    """The selfcheck's config. These keys mean the same as in a training config."""

    output_dir: str = "."
    device: Literal["cpu", "cuda"] | None = None
    dtype: Literal["fp32", "bf16"] | None = None
    kernels: Literal["torch", "triton"] | None = None
    hybrid_sharding: bool = False
    collective_timeout_seconds: float = Field(default=300.0, gt=0)


class FirstWins:
    """A judge that always prefers the first completion, so that every pair is trained on."""

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        return [Verdict("pair", 0) for _ in rollouts]


@dataclass(frozen=True)
class Bench:
    """Builds configs and recipes for the checks. Every rank must call each method."""

    cfg: SelfcheckConfig
    world: World
    folder: Path
    recipe_class: Callable[[Config, World], Any]

    @property
    def quick_work(self) -> Workload:
        return QUICK_WORK[self.world.device.type]

    @property
    def timed_work(self) -> Workload:
        *larger, smallest = TIMED_WORK[self.world.device.type]
        return next((work for work in larger if all(self.world.gather(self._fits(work)))), smallest)

    def config(self, work: Workload, run: str, **keys: Any) -> Config:
        """Returns the config of a run named `run`. The workload's model and prompts are written once."""
        model = self.folder / work.shape
        if self.world.is_main and not model.exists():
            write_model(SHAPES[work.shape], model, work.stop_chance, self.world.device.type)
            write_prompts(work, MAX_STEPS * work.prompts * self.world.size, model / "prompts.jsonl")
        self.world.barrier()
        return self._config(work, run, **keys)

    def _fits(self, work: Workload) -> bool:
        try:
            plan_memory(SHAPES[work.shape].arch, self._config(work, "plan"), self.world, work.prompt_tokens)
        except InputError:
            return False
        return True

    def _config(self, work: Workload, run: str, **keys: Any) -> Config:
        model = self.folder / work.shape
        usual = {
            "output_dir": str(self.folder / "runs" / run),
            "pretrained": str(model),
            "dataset": {
                "_component_": "torchtune_judges.data.prompt_dataset",
                "source": f"{model}/prompts.jsonl",
            },
            "judge": {"_component_": f"{__name__}.FirstWins"},
            "sampling": {"max_new_tokens": work.new_tokens},
            "optimizer": {"_component_": "torch.optim.AdamW", "lr": 1e-5},
            "batch_size": work.prompts,
            "eval": {"num_prompts": 0},
            "kernels": self.cfg.kernels,
        }
        merged: Any = OmegaConf.merge(usual, keys)
        return parse_config(merged, Config)

    def recipe(self, cfg: Config) -> Any:
        with redirect_stderr(io.StringIO()):  # the progress bar keeps this stream, and so stays hidden
            return self.recipe_class(cfg, self.world)


def take_steps(recipe: Any, count: int) -> None:
    for step, batches in islice(recipe.run.loader, count):
        recipe.train_step(step, batches)


@contextmanager
def open_bench(
    cfg: SelfcheckConfig, world: World, recipe_class: Callable[[Config, World], Any]
) -> Iterator[Bench]:
    disable_progress_bar()
    logging.getLogger("torchtune_judges").setLevel(logging.WARNING)
    parent = Path(cfg.output_dir).expanduser().resolve()
    try:
        parent.mkdir(parents=True, exist_ok=True)
        own = tempfile.mkdtemp(prefix="selfcheck_", dir=parent) if world.is_main else ""
    except OSError as error:
        raise InputError(f"output_dir: cannot be written: {error}") from None
    folder = Path(world.from_main(own))
    try:
        if not all(world.gather(folder.is_dir())):
            raise InputError(f"output_dir: not every node sees {folder}. Name a folder that all share.")
        yield Bench(cfg, world, folder, recipe_class)
        world.barrier()
    finally:
        if world.is_main:
            shutil.rmtree(folder, ignore_errors=True)


@dataclass(frozen=True)
class Result:
    passed: bool | Literal["skipped", "figure"]  # "figure" marks a measurement, which cannot fail
    finding: str
    name: str | None = None  # defaults to the check's name


class Table:
    """Prints the checks' results. A row fails if it fails on any rank. Every rank must call each method."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.failed: list[str] = []
        self.start = time.perf_counter()
        self._print(
            f"{_describe(world)}\n\n| {'check':<26} | result  | finding |\n| {'-' * 26} | ------- | --- |"
        )

    def run(self, name: str, results: Iterable[Result]) -> None:
        try:
            for result in results:
                everyones = self.world.gather(result)
                rank = next((rank for rank, one in enumerate(everyones) if one.passed is False), 0)
                self._add(name, everyones[rank], f"on rank {rank}: " if rank else "")
        except Exception as error:
            if self.world.size > 1:  # the other ranks may be waiting in a collective, so all must exit
                error.add_note(f'The check "{name}" FAILED on rank {self.world.rank}.')
                raise
            traceback.print_exc()
            self._add(name, Result(False, f"{type(error).__name__}: {error}"))

    def close(self) -> None:
        self._print(f"\n{len(self.failed) or 'None'} failed, in {time.perf_counter() - self.start:.0f} s.")
        self.world.barrier()

    def _add(self, check: str, result: Result, where: str = "") -> None:
        name = result.name or check
        word = result.passed if isinstance(result.passed, str) else "ok" if result.passed else "FAILED"
        if result.passed is False:
            self.failed.append(name)
        self._print(f"| {name:<26} | {word:<7} | {where}{' '.join(result.finding.split())} |")

    def _print(self, text: str) -> None:
        if self.world.is_main:
            print(text, flush=True)


def _describe(world: World) -> str:
    installed = {package.name: package.version for package in metadata.distributions()}
    names = ("torchtune-judges", "torch", "triton", "transformers")
    versions = [f"{name} {installed[name]}" for name in names if name in installed]
    device = f"{platform.machine()} CPU with {torch.get_num_threads()} threads"
    if world.device.type == "cuda":
        device = f"{torch.cuda.get_device_name(world.device)}, CUDA {torch.version.cuda}"
    return (
        f"{world.size} x {device}, {world.dtype}\nPython {platform.python_version()}, {', '.join(versions)}"
    )
