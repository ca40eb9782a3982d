"""Versioned rules for turning rows into prompts. A resumed run keeps its version, and so its row numbers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from torchtune_judges.columns import NAME, PLACEHOLDER
from torchtune_judges.config.components import Block
from torchtune_judges.config.schema import OutputKeys
from torchtune_judges.storage.fingerprint_keys import Key
from torchtune_judges.storage.ownership import stored_fingerprint
from torchtune_judges.storage.run_folder import RunFolder


@dataclass(frozen=True)
class ReadingRules:
    number: int  # as `dataset.reading_rules` names them, and a fingerprint stores them
    placeholder: re.Pattern[str]  # in `dataset.template`
    follows_hub_layout: bool  # a folder's splits and configurations are those that `datasets` would find
    detects_text_layout: bool  # a .txt file may have a header, and a .tsv file may be unquoted
    parses_chats_in_text: bool  # a cell may hold a chat as JSON or as Python prints it
    keeps_message_fields: bool  # besides `role`, `content` and those of tool calls
    reads_template_options: bool  # from a row's `tools` and `chat_template_kwargs`
    refuses_unclear_prompts: bool  # ones that look rendered already, and placeholders that look like LaTeX
    unties_output_layer: bool  # where a model's files hold one that differs from the embedding


CURRENT_RULES = ReadingRules(2, PLACEHOLDER, *[True] * 7)
# Format 1's placeholders support neither dotted names nor a column within braces.
FORMAT_1_RULES = ReadingRules(
    1, re.compile(rf"\{{\{{(?P<text>[^{{}}]*)\}}\}}|\{{(?P<name>{NAME})\}}"), *[False] * 7
)


def rules_for_run(cfg: OutputKeys) -> ReadingRules:
    """Returns format 1's rules if this config resumes a run that began under them."""
    folder = RunFolder(cfg.output_dir)
    resumes = folder.is_continued_by(cfg)
    return FORMAT_1_RULES if resumes and _began_in_format_1(folder.path) else CURRENT_RULES


def rules_for_evaluation(runs: Iterable[Path], dataset: Block) -> ReadingRules:
    """Returns format 1's rules if a run in one of these folders began under them, on this same source."""
    for run in runs:
        if _began_in_format_1(run) and (run / "config.yaml").exists():
            stored: Any = OmegaConf.to_container(OmegaConf.load(run / "config.yaml"))
            if stored.get("dataset", {}).get("source") == dataset.get("source"):
                return FORMAT_1_RULES
    return CURRENT_RULES


def _began_in_format_1(run: Path) -> bool:
    fingerprint = stored_fingerprint(run)
    return bool(fingerprint) and fingerprint.get(Key.READING_RULES, 1) == 1
