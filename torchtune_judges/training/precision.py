"""Keeps what a run stored in the type that it computed in, whatever this machine's default is.

An fp32 run's small updates would round away in bf16. A bf16 run's fp32 weights carry the noise of
`rounding.scatter_within_bf16`, which fp32 would compute with.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from torchtune_judges.config import OnlineConfig
from torchtune_judges.files import written_files
from torchtune_judges.models.linear import product_dtype
from torchtune_judges.models.source import DTYPES
from torchtune_judges.ownership import list_checkpoints, read_record, stored_identity
from torchtune_judges.processes import World
from torchtune_judges.run_folder import RunFolder

log = logging.getLogger(__name__)

DTYPE_KEY = "dtype"  # in a run's identity


def dtype_name(dtype: torch.dtype) -> str:
    return "bf16" if dtype == torch.bfloat16 else "fp32"


def with_run_dtype(cfg: OnlineConfig, world: World) -> World:
    """The world to train in. Unless the config names a `dtype`, a run that goes on from another keeps its."""
    if cfg.dtype is not None:
        return world
    folder, start = RunFolder(cfg.output_dir), Path(cfg.pretrained or "").expanduser().resolve()
    starts_afresh = cfg.overwrite and not list_checkpoints(folder.checkpoints)
    if cfg.resume_from_checkpoint and not starts_afresh and stored_identity(folder.path):
        dtype = _resumed_dtype(folder, world)
        if product_dtype(world.device, dtype) != dtype:
            log.info("This run began in bf16 and stays in it, which this CPU has to emulate.")
        return replace(world, dtype=dtype)
    is_a_runs_model = written_files(start) or stored_identity(start.parent)
    if is_a_runs_model and world.device.type == "cpu" and _stored_dtype(start) == torch.float32:
        return replace(world, dtype=evaluation_dtype(cfg, world, start.parent, is_whole_model=True))
    return world


def evaluation_dtype(cfg: OnlineConfig, world: World, run: Path, is_whole_model: bool) -> torch.dtype:
    """The type to sample a model in. `run` is the folder that it is in, which may be a run's.

    A CPU takes bf16 only for a model that was sampled so. Any other may be finer than bf16 can hold, and so
    is a LoRA run's whole model, into which the adapter is merged.
    """
    if cfg.dtype is not None or world.device.type != "cpu":
        return world.dtype
    identity = stored_identity(run)
    is_merge = is_whole_model and identity.get("lora")
    return torch.bfloat16 if identity.get(DTYPE_KEY) == "bf16" and not is_merge else torch.float32


def _resumed_dtype(folder: RunFolder, world: World) -> torch.dtype:
    """An older run's identity lacks the type. Its config may name it, or else its exports have it."""
    config: Any = OmegaConf.load(folder.config) if folder.config.exists() else {}
    if name := stored_identity(folder.path).get(DTYPE_KEY) or config.get("dtype"):
        return DTYPES[name]
    checkpoints = list_checkpoints(folder.checkpoints)
    if checkpoints and not config.get("export_dtype"):
        return _stored_dtype(checkpoints[-1] / "model") or torch.float32
    return torch.float32 if world.device.type == "cpu" else world.dtype  # the default that it had


def _stored_dtype(model: Path) -> torch.dtype | None:
    name = read_record(model / "config.json").get("dtype", "")
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}.get(name)
