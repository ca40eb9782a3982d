"""Lets a run use the caller's process, and undoes what it changes there. It loads no torch."""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tqdm import tqdm

from torchtune_judges.rewards.grading.pool import stop_workers
from torchtune_judges.terminal import logging_to_stderr


@contextmanager
def borrowed_process() -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(_restore_environment, dict(os.environ))
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        undo.callback(random.setstate, random.getstate())
        undo.callback(setattr, tqdm, "monitor_interval", tqdm.monitor_interval)
        tqdm.monitor_interval = 0  # or its first bar starts a thread that stays
        undo.callback(stop_workers)
        undo.enter_context(logging_to_stderr())
        yield


def _restore_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
