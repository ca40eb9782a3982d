"""Records which config was used for which steps. A config is added only once it has been used."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import yaml
from omegaconf import OmegaConf

from torchtune_judges.config.comparison import changed_settings, hidden_digests
from torchtune_judges.config.secrets import public_omegaconf
from torchtune_judges.errors import InputError
from torchtune_judges.storage.atomic import replace_text
from torchtune_judges.storage.ownership import read_record
from torchtune_judges.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Stage:
    step: int  # the first one under this config
    config: str  # as YAML
    is_evaluation: bool = False  # whether it began at that step's evaluation, after the step was trained
    digests: dict[str, str] = field(default_factory=dict)  # of the values that `config` does not show

    @classmethod
    def of(cls, cfg: Any) -> "Stage":
        return cls(1, config_text(cfg), digests=hidden_digests(cfg))


def changed_hidden_keys(old: Stage, new: Stage) -> list[str]:
    """Returns the keys whose value has changed behind a mask or an environment variable."""
    return [key for key, digest in old.digests.items() if new.digests.get(key, digest) != digest]


def config_text(cfg: Any) -> str:
    return OmegaConf.to_yaml(public_omegaconf(cfg, resolvable=True))


class ConfigHistory:
    """The configs that a run has used. `config.yaml` is a copy of the newest one that trained a step."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.stages = [Stage(**stage) for stage in read_record(folder.history).get("stages", [])]
        # Before format 4, config.yaml is all that a run kept.
        if not self.stages and folder.config.exists() and folder.config.stat().st_size:
            self.stages = [Stage(1, folder.config.read_text(encoding="utf-8"))]

    def note(self, stage: Stage, step: int, is_evaluation: bool = False) -> None:
        """Records the config if it is new. Call it before the step or its evaluation is logged."""
        last = self.stages[-1] if self.stages else None
        if (
            last is None
            or (last.config, last.digests) != (stage.config, stage.digests)
            or (last.is_evaluation and not is_evaluation)
        ):
            self._store([*self.stages, replace(stage, step=step, is_evaluation=is_evaluation)])

    def rewind(self, step: int) -> None:
        if self.stages and self.stages[-1].step > step > 0:
            self._store([stage for stage in self.stages if stage.step <= step])

    def check_unchanged(self, cfg: Any, step: int, limit: str) -> None:
        """Refuses changed settings for a run that has reached its `limit`, since they would do nothing."""
        new = Stage.of(cfg)
        old = self.stages[-1] if self.stages else new
        changes = list(changed_settings(yaml.safe_load(old.config) or {}, yaml.safe_load(new.config)))
        if changes := changes or changed_hidden_keys(old, new):
            raise InputError(
                f"resume_from_checkpoint: the run in {self.folder.path} finished at step {step}, so this "
                f"would change nothing: {'; '.join(changes)}. To train on, raise {limit}. To "
                "start anew, choose another output_dir. The evaluate recipe scores a finished model again."
            )

    def _store(self, stages: list[Stage]) -> None:
        path = self.folder.config
        newest = next((stage.config for stage in reversed(stages) if not stage.is_evaluation), None)
        text = path.read_text(encoding="utf-8") if path.exists() else None
        is_edited = all(text != stage.config for stage in [*self.stages, *stages])
        if newest is not None and text and is_edited:
            replace_text(self.folder.new_set_aside() / path.name, text)
        replace_text(self.folder.history, json.dumps({"stages": list(map(asdict, stages))}, indent=2))
        if newest is not None:
            replace_text(path, newest)
        self.stages = stages
