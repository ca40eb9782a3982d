"""Prints the checks' results as they come, as a Markdown table that fits into a bug report."""

import platform
import time
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

import torch

from torchtune_judges.processes import World


@dataclass(frozen=True)
class Result:
    passed: bool | Literal["skipped", "figure"]  # a figure is only reported
    finding: str
    name: str | None = None  # if not that of the check


class Table:
    """Every process must call each method. A row fails if it does on any of them."""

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
                self._add(name, everyones[rank], f"on process {rank}: " if rank else "")
        except Exception as error:
            if self.world.size > 1:  # the others may wait in a collective, so all must end
                error.add_note(f'The check "{name}" FAILED on process {self.world.rank}.')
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
