"""Keeps a resumed run on the rules by which it first read its prompts and its model."""

from pathlib import Path
from typing import Any

from torchtune_judges.ownership import RULES_KEY, list_checkpoints, stored_identity


def resumes_under_old_rules(cfg: Any) -> bool:
    """Whether this config continues a run that began in format 1. Its rows must keep their numbers."""
    if not getattr(cfg, "resume_from_checkpoint", False):
        return False
    root = Path(cfg.output_dir).expanduser()
    starts_afresh = cfg.overwrite and not list_checkpoints(root / "checkpoints")
    identity = stored_identity(root)
    return bool(identity) and not starts_afresh and identity.get(RULES_KEY, 1) == 1
