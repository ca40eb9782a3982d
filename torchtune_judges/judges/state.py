"""Saves and restores the state of judges and rewards that have `state_dict` and `load_state_dict`."""

import copy
import io
import logging
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from torchtune_judges.hosted.meter import Meter

log = logging.getLogger(__name__)

State = dict[str, Any]
PICKLING_ERRORS = (pickle.PicklingError, TypeError, AttributeError)


def all_parts(judge: Any) -> Iterator[Any]:
    """Yields a judge, and all the judges, rewards and models that it lists in `named_parts`, at any depth."""
    yield getattr(judge, "__self__", judge)  # a reward may be a method
    for part in getattr(judge, "named_parts", {}).values():
        yield from all_parts(part)


def meters_of(judge: Any) -> list[Meter]:
    """Finds the meters of a judge's hosted models. An object given to `train` may hold ours as attributes."""
    parts = list(all_parts(judge))
    values = [value for part in parts for value in getattr(part, "__dict__", {}).values()]
    values += [one for value in values if isinstance(value, list | tuple) for one in value]
    values += [one for value in values if isinstance(value, dict) for one in value.values()]
    values += [part for value in values if hasattr(value, "named_parts") for part in all_parts(value)]
    return list(dict.fromkeys(one for one in (*parts, *values) if isinstance(one, Meter)))


class JudgeState:
    """Snapshots of a judge's state at the ends of steps, for a checkpoint.

    When a run is saved, its judge may have seen part of an abandoned step, or steps ahead of training.
    With `saves_steps_ahead`, a checkpoint also holds the snapshots of those later steps.
    """

    def __init__(self, judge: Any, saves_steps_ahead: bool = False) -> None:
        self.judge = judge
        self.saves_steps_ahead = saves_steps_ahead
        self._committed = copy_state(judge)
        self._ahead: dict[int, State] = {}
        self._stored: State = {}

    def snapshot(self, step: int) -> None:
        """Snapshots the state after the judge has finished a step that is not trained yet."""
        self._ahead[step] = copy_state(self.judge)

    def commit(self, step: int) -> None:
        self._committed = self._ahead.pop(step) if step in self._ahead else copy_state(self.judge)

    @contextmanager
    def as_committed(self) -> Iterator[None]:
        """Within this block, the judge is as if it had seen no step after the committed one."""
        with unchanged_state([self.judge]):
            load_state(self.judge, self._committed)
            yield

    def restore_step_ahead(self, step: int) -> None:
        """Loads the checkpoint's snapshot of a later step, whose verdicts were replayed."""
        prefix = f"ahead/{step}/"
        own = {key.removeprefix(prefix): one for key, one in self._stored.items() if key.startswith(prefix)}
        load_state(self.judge, own)

    def state_dict(self) -> State:
        if lost := stateful_parts(self.judge).keys() - self._committed.keys():
            log.warning(
                f"Warning: the state_dict of {', '.join(sorted(lost))} cannot be pickled, and is not saved."
            )
        ahead = list(self._ahead.items()) if self.saves_steps_ahead else []
        later = {f"ahead/{step}/{key}": one for step, state in ahead for key, one in state.items()}
        return self._committed | later

    def load_state_dict(self, state: State) -> None:
        load_state(self.judge, state)
        self._committed, self._stored = copy_state(self.judge), state


def stateful_parts(judge: Any, path: str = "") -> dict[str, Any]:
    """Returns the stateful parts by path and class, so that no judge is given another's state.

    A judge that holds others names them in `named_parts`. A part called "" adds nothing to the path.
    """
    owner = getattr(judge, "__self__", judge)  # a reward may be a method
    if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict"):
        return {f"{path}{type(owner).__name__}": owner}
    parts = getattr(judge, "named_parts", {}).items()
    found = (stateful_parts(part, f"{path}{name}/" if name else path) for name, part in parts)
    return {key: part for each in found for key, part in each.items()}


def copy_state(judge: Any) -> State:
    """Copies the state of each part that can be pickled. `JudgeState` warns of any other."""
    state = {}
    for key, part in stateful_parts(judge).items():
        with suppress(*PICKLING_ERRORS):
            state[key] = pickle.loads(pickle.dumps(_changing(part)))
    return state


def state_classes(judge: Any) -> set[type]:
    """Returns the classes that a stored state may hold: those in it now, and those in a part's module."""
    classes: set[type] = set()

    class Noting(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, type):
                classes.add(value)
            return NotImplemented

    Noting(io.BytesIO()).dump(copy_state(judge))
    for part in stateful_parts(judge).values():
        module = type(part).__module__
        members = getattr(sys.modules.get(module), "__dict__", {}).values()
        classes |= {one for one in members if isinstance(one, type) and one.__module__ == module}
    return classes


def load_state(judge: Any, state: Mapping[str, Any]) -> None:
    """Loads each part's state. A part that is missing from `state` is left unchanged."""
    for key, part in stateful_parts(judge).items():
        if key in state:
            own = copy.deepcopy(state[key])
            part.load_state_dict({**part.state_dict(), **own} if _weights(part) else own)


@contextmanager
def unchanged_state(judges: Iterable[Any]) -> Iterator[None]:
    """Undoes whatever the judges learn within this block."""
    states = [(judge, copy_state(judge)) for judge in judges]
    try:
        yield
    finally:
        for judge, state in states:
            load_state(judge, state)


def _changing(part: Any) -> Any:
    """Returns a part's state without torch weights, which judging does not train and may be gigabytes."""
    weights, state = _weights(part), part.state_dict()
    return {name: value for name, value in state.items() if name not in weights} if weights else state


def _weights(part: Any) -> set[str]:
    named = part.named_parameters(remove_duplicate=False) if hasattr(part, "named_parameters") else ()
    return {name for name, _ in named}
