"""`train`, which runs the recipe from Python and restores the caller's process state afterwards."""

import dataclasses
import os
import random
import sys
import traceback
import typing
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from torchtune_judges.concurrency.workers import stop_workers
from torchtune_judges.errors import InputError, RunError, logging_to_stderr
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

    `judge`, an object or a block, replaces the config's `judge` block. `recipe` is a fork's class.
    It raises `InputError`, `RunError` or `KeyboardInterrupt`, and restores the process's global state.
    """
    # Imported here, so that importing the package stays fast.
    from omegaconf import DictConfig

    from torchtune_judges.config import Config
    from torchtune_judges.config.loading import load_config, with_overrides

    schema = Config if recipe is None else typing.get_type_hints(recipe.__init__).get("cfg", Config)
    try:
        with restoring_process_state():
            raw = with_overrides(config, overrides)
            if type(judge) is dict or isinstance(judge, DictConfig):
                raw.judge, judge = judge, None
            if judge is None:
                return _run(load_config(raw, schema), recipe)
            raw.judge = dict(block := GivenJudge(judge))
            return _run(
                load_config(raw, schema, given=("judge",)).model_copy(update={"judge": block}), recipe
            )
    except BaseException as error:
        _release_models(error)
        shown = "".join(traceback.format_exception(error))
        has_secret = redact(shown) != shown  # in the traceback, which the caller will print
        if isinstance(error, InputError | RunError) or not isinstance(error, Exception):
            if has_secret:
                error.__cause__ = error.__context__ = None
            raise
        notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
        raise RunError(f"{type(error).__name__}: {error}{notes}") from (None if has_secret else error)


def _release_models(error: BaseException | None) -> None:
    """Clears the error's frames, which a notebook keeps. They hold the memory that a retry needs."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _run(cfg: Any, recipe: Any) -> TrainingResult:
    from torchtune_judges.processes.launch import single_world
    from torchtune_judges.recipes.online_dpo_distributed import Recipe
    from torchtune_judges.storage.run_folder import RunFolder, read_lines

    with single_world(cfg) as world:
        trainer = (recipe or Recipe)(cfg, world)
        trainer.train()
        trainer.run.finish()
        del trainer  # so that its memory can be freed
    folder = RunFolder(cfg.output_dir)
    return TrainingResult(list(read_lines(folder.metrics)), folder.result)


@contextmanager
def restoring_process_state() -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(_restore_environment, dict(os.environ))
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        undo.callback(random.setstate, random.getstate())
        undo.callback(setattr, tqdm, "monitor_interval", tqdm.monitor_interval)
        tqdm.monitor_interval = 0  # otherwise the first bar starts a thread that never ends
        undo.callback(stop_workers)
        undo.enter_context(logging_to_stderr())
        yield


def _restore_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
