"""The state of judges and rewards that have `state_dict` and `load_state_dict`."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

State = dict[str, Any]


def stateful_parts(judge: Any, path: str = "") -> dict[str, Any]:
    """By place and class, so that another judge is never given this one's state.

    A judge that holds others names them in `named_parts`. A part called "" adds nothing to the place.
    """
    owner = getattr(judge, "__self__", judge)  # a reward may be a method
    if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict"):
        return {f"{path}{type(owner).__name__}": owner}
    parts = getattr(judge, "named_parts", {}).items()
    found = (stateful_parts(part, f"{path}{name}/" if name else path) for name, part in parts)
    return {key: part for each in found for key, part in each.items()}


def copy_state(judge: Any) -> State:
    return {key: copy.deepcopy(_changing(part)) for key, part in stateful_parts(judge).items()}


def load_state(judge: Any, state: Mapping[str, Any]) -> None:
    """A part that `state` does not know stays as it is."""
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
    """Without a torch module's weights, which judging does not train and which may be gigabytes."""
    weights, state = _weights(part), part.state_dict()
    return {name: value for name, value in state.items() if name not in weights} if weights else state


def _weights(part: Any) -> set[str]:
    named = part.named_parameters(remove_duplicate=False) if hasattr(part, "named_parameters") else ()
    return {name for name, _ in named}
