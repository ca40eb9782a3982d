"""`train`, the recipe as a function."""

import dataclasses
import os
import traceback
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchtune_judges.errors import InputError, RunError
from torchtune_judges.judges.adapter import GivenJudge
from torchtune_judges.redaction import redact


@dataclasses.dataclass(frozen=True)
class TrainingResult:
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl
    final: Path  # `final/`, or `adapter/` if none was merged


def train(
    config: str | os.PathLike[str] | Mapping[str, Any], *overrides: str, judge: Any = None, recipe: Any = None
) -> TrainingResult:
    """Trains in this process, as `tune run` would with this config and these `key=value` overrides.

    `judge`, an object or a block, takes the place of the config's block. `recipe` is a fork's class.
    It raises `InputError` or `RunError`, or `KeyboardInterrupt`, and leaves the process as it was.
    """
    # Here, so that importing the package stays quick.
    from omegaconf import DictConfig

    from torchtune_judges.borrowing import borrowed_process
    from torchtune_judges.config import Config
    from torchtune_judges.config.loading import load_config
    from torchtune_judges.config.reading import with_overrides

    schema = Config if recipe is None else typing.get_type_hints(recipe.__init__).get("cfg", Config)
    try:
        with borrowed_process():
            raw = with_overrides(config, overrides)
            if type(judge) is dict or isinstance(judge, DictConfig):
                raw.judge, judge = judge, None
            if judge is None:
                return _run(load_config(raw, schema), recipe)
            raw.judge = dict(block := GivenJudge(judge))
            return _run(dataclasses.replace(load_config(raw, schema, given=("judge",)), judge=block), recipe)
    except BaseException as error:
        _let_go_of_models(error)
        shown = "".join(traceback.format_exception(error))
        has_secret = redact(shown) != shown  # in the traceback, which the caller will print
        if isinstance(error, InputError | RunError) or not isinstance(error, Exception):
            if has_secret:
                error.__cause__ = error.__context__ = None
            raise
        notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
        raise RunError(f"{type(error).__name__}: {error}{notes}") from (None if has_secret else error)


def _let_go_of_models(error: BaseException | None) -> None:
    """A notebook keeps the last error, and through its frames the run. A second try needs that memory."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _run(cfg: Any, recipe: Any) -> TrainingResult:
    from torchtune_judges.processes.in_process import single_world
    from torchtune_judges.recipes.online_dpo_distributed import Recipe
    from torchtune_judges.run_folder import RunFolder, read_lines

    with single_world(cfg) as world:
        trainer = (recipe or Recipe)(cfg, world)
        trainer.train()
        trainer.run.finish()
        del trainer  # so that its memory can be given back
    folder = RunFolder(cfg.output_dir)
    return TrainingResult(list(read_lines(folder.metrics)), folder.result)
