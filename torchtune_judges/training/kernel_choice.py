"""Chooses a run's kernels. A fused one is used only if it agrees with its plain twin on this machine."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import torch

from torchtune_judges.config.schema import MachineKeys, SamplingConfig
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.kernels import PLAIN, Kernels
from torchtune_judges.kernels.table import NF4_OPERATIONS
from torchtune_judges.models import ModelShape
from torchtune_judges.processes import World
from torchtune_judges.training.kernel_trials import Trial, largest_error

log = logging.getLogger(__name__)

# The largest error, as a share of a result's largest value. A plain version rounds several times in a row.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Comparison:
    name: str
    agrees: bool
    finding: str


def wants_triton(cfg: MachineKeys, world: World) -> bool:
    return cfg.kernels == "triton" or (cfg.kernels is None and world.device.type == "cuda")


def choose_kernels(arch: ModelShape, cfg: MachineKeys, world: World) -> Kernels:
    """The same on all processes, each of which must call this."""
    if not wants_triton(cfg, world):
        return PLAIN
    operations = {*arch.operations, *(NF4_OPERATIONS if cfg.lora and cfg.lora.quantize_base else ())}
    try:
        kernels = import_fused(world)
    except ImportError as error:
        kernels, failures = PLAIN, dict.fromkeys(sorted(operations), f"Triton is missing ({error})")
    else:
        unused = {field.name for field in fields(kernels)} - operations
        kernels = replace(kernels, **{name: getattr(PLAIN, name) for name in unused})
        comparisons = compare_with_plain(kernels, arch, cfg.sampling, world)
        failures = {one.name: one.finding for one in comparisons if not one.agrees}
    failures = dict(world.gather_lists(list(failures.items())))
    if failures:
        listing = "".join(f"\n  {name}: {finding}" for name, finding in failures.items())
        if cfg.kernels == "triton":
            raise RunError(f"kernels: these do not work here:{listing}\nSet kernels=null to go without them.")
        if world.is_main:
            log.warning(
                f"WARNING: these kernels do not work here, so slower plain code runs instead:{listing}"
            )
    return replace(kernels, **{name: getattr(PLAIN, name) for name in failures})


def import_fused(world: World) -> Kernels:
    if world.device.type == "cpu" and (
        os.environ.get("TRITON_INTERPRET") != "1" or world.dtype != torch.float32
    ):
        raise InputError(
            "kernels: on a CPU, triton runs only in its slow interpreter, which cannot multiply in bf16. "
            "Set kernels=torch, or else TRITON_INTERPRET=1 and dtype=fp32."
        )
    from torchtune_judges.kernels.fused import fused_kernels

    return fused_kernels(world.device, world.dtype)


def compare_with_plain(
    kernels: Kernels, arch: ModelShape, sampling: SamplingConfig, world: World
) -> Iterator[Comparison]:
    """Tries each kernel that is not plain, and its backward pass, at this model's shapes."""

    def run(name: str, version: Kernels) -> list[torch.Tensor]:
        return getattr(Trial(arch, sampling, world.device, world.dtype), name)(getattr(version, name))

    for name in (field.name for field in fields(kernels) if not kernels.is_plain(field.name)):
        expected = run(name, PLAIN)
        try:
            error = largest_error(run(name, kernels), expected)
        except Exception as failure:  # Triton's compiler, the C compiler and the driver each have their own
            cause = str(failure.__cause__ or failure).strip().rpartition("\n")[2]
            yield Comparison(name, False, f"{type(failure).__name__}: {cause}")
        else:
            yield Comparison(name, error <= TOLERANCE[world.dtype], f"off by {error:.1e} from plain torch")
