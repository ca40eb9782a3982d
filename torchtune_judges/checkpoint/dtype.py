"""Keeps a resumed or continued run in the dtype that it was trained in, whatever this machine's default.

An fp32 run's small updates would round away in bf16. A bf16 run's fp32 weights carry the noise of
`rounding.dither_within_bf16`, which would change the results in fp32.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from torchtune_judges.config.schema import MachineKeys, RunConfig
from torchtune_judges.errors import InputError
from torchtune_judges.models.linear import product_dtype
from torchtune_judges.models.source import DTYPES, dtype_name, noted_dtype
from torchtune_judges.processes import World
from torchtune_judges.storage.atomic import written_files
from torchtune_judges.storage.fingerprint_keys import Key
from torchtune_judges.storage.ownership import list_checkpoints, read_record, stored_fingerprint
from torchtune_judges.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def _run_dtype(folder: RunFolder) -> torch.dtype | None:
    """Returns a run's dtype from its fingerprint or, for an older run, from its config or checkpoint."""
    config: Any = OmegaConf.load(folder.config) if folder.config.exists() else {}
    if name := stored_fingerprint(folder.path).get(Key.DTYPE) or config.get("dtype"):
        return DTYPES[name]
    if (checkpoints := list_checkpoints(folder.checkpoints)) and not config.get("export_dtype"):
        return _stored_dtype(checkpoints[-1] / "model")
    return None


def with_run_dtype(cfg: RunConfig, world: World) -> World:
    """Returns the world to train in. A resume keeps its dtype, and a CPU keeps an fp32-trained model's."""
    folder, is_cpu = RunFolder(cfg.output_dir), world.device.type == "cpu"
    if folder.is_continued_by(cfg) and stored_fingerprint(folder.path):
        return replace(world, dtype=_resumed_dtype(cfg, folder, world))
    if cfg.dtype is None and is_cpu and _was_trained_in_fp32(Path(cfg.pretrained or "").expanduser()):
        return replace(world, dtype=torch.float32)
    return world


def _resumed_dtype(cfg: MachineKeys, folder: RunFolder, world: World) -> torch.dtype:
    dtype = _run_dtype(folder)
    if dtype is None:  # such a run dates from when a CPU's default was fp32
        return torch.float32 if cfg.dtype is None and world.device.type == "cpu" else world.dtype
    if cfg.dtype not in (None, dtype_name(dtype)):
        raise InputError(
            f"dtype: is {cfg.dtype}, but the run in {folder.path} is in {dtype_name(dtype)}, which a resume "
            f"keeps. Undo that, or start a new run from its final/ with dtype={cfg.dtype}."
        )
    if product_dtype(world.device, dtype) != dtype:
        log.info("This run began in bf16 and stays in it, which this CPU has to emulate.")
    return dtype


def _was_trained_in_fp32(model: Path) -> bool:
    if dtype := noted_dtype(model):
        return dtype == torch.float32
    is_an_older_runs = written_files(model) or stored_fingerprint(model.resolve().parent)
    return bool(is_an_older_runs) and _stored_dtype(model) != torch.bfloat16


def _stored_dtype(model: Path) -> torch.dtype | None:
    name = read_record(model / "config.json").get("dtype", "")
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}.get(name)
