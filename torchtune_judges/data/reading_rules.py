"""Keeps a resumed run on the rules by which it first read its prompts and its model."""

from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from torchtune_judges.storage.fingerprint_keys import Key
from torchtune_judges.storage.ownership import list_checkpoints, stored_fingerprint


def resumes_under_old_rules(cfg: Any) -> bool:
    """Whether this config continues a run that began in format 1. Its rows must keep their numbers."""
    if not getattr(cfg, "resume_from_checkpoint", False):
        return False
    root = Path(cfg.output_dir).expanduser()
    starts_afresh = cfg.overwrite and not list_checkpoints(root / "checkpoints")
    fingerprint = stored_fingerprint(root)
    return bool(fingerprint) and not starts_afresh and fingerprint.get(Key.READING_RULES, 1) == 1


def has_old_rules_for(run: Path, dataset_block: dict[str, Any]) -> bool:
    """Whether the run in this folder began in format 1, on this source."""
    fingerprint, config = stored_fingerprint(run), run / "config.yaml"
    if not fingerprint or fingerprint.get(Key.READING_RULES, 1) != 1 or not config.exists():
        return False
    stored: Any = OmegaConf.to_container(OmegaConf.load(config))
    return stored.get("dataset", {}).get("source") == dataset_block.get("source")


def keep_old_rules(tokenizer: Any) -> None:
    """Every `dataset` component is given the tokenizer, and one of a user's own passes nothing else on."""
    tokenizer.reading_rules = 1
