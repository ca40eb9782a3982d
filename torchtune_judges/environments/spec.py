"""The tools, environments and user that a config names, under the contract of TRL's GRPO trainer."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torchtune_judges.columns import RequiredColumns, Route
from torchtune_judges.concurrency.event_loop import await_if_needed
from torchtune_judges.config.blocks import EnvironmentConfig
from torchtune_judges.config.components import bind, build, locate, required_keywords
from torchtune_judges.errors import InputError

Schema = dict[str, Any]
COLUMN = "environment"  # which of several factories serves a row
NO_TOOLS = ("reset", "get_reward")


def closes(environment: Any) -> bool:
    """Returns whether the environment has a `close` for clean-up. One that requires arguments is a tool."""
    close = getattr(environment, "close", None)
    return callable(close) and not required_keywords(close)


def methods_of(environment: Any) -> dict[str, Callable[..., Any]]:
    """Returns an environment's tools. It inspects the class, as inspecting the object runs its properties."""
    hidden = (*NO_TOOLS, *(["close"] if closes(environment) else []))
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return {name: getattr(environment, name) for name in names if name[0] != "_" and name not in hidden}


@dataclass(frozen=True)
class Factory:
    make: Callable[[], Any]
    schemas: list[Schema]
    columns: dict[str, str]  # those that `reset` requires
    reward_name: str | None

    @classmethod
    def from_config(cls, value: Any, key: str) -> "Factory":
        """Builds the factory, and makes one environment to inspect."""
        block = value if isinstance(value, Mapping) else {"_component_": value}
        target, keywords = bind(block, key)
        probe = build(block, key)
        try:
            if not callable(getattr(probe, "reset", None)):
                raise InputError(f"{key}: it made a {type(probe).__name__}, which has no method reset.")
            return cls(
                partial(target, **keywords),
                [_schema(method, key) for method in methods_of(probe).values()],
                {name: f"{key}'s reset" for name in required_keywords(probe.reset) if name != "prompt"},
                type(probe).__name__ if hasattr(probe, "get_reward") else None,
            )
        finally:
            with suppress(AttributeError):  # it may close what only `reset` opens
                await_if_needed(probe.close() if closes(probe) else None)


class EnvironmentSpec:
    def __init__(self, cfg: EnvironmentConfig) -> None:
        self.cfg = cfg
        functions = [_function(tool, "environment.tools") for tool in cfg.tools]
        self._schemas = [_schema(function, "environment.tools") for function in functions]
        self.tools = {function.__name__: function for function in functions}
        self.user = None if cfg.user is None else _function(cfg.user, "environment.user")
        self.factories: dict[str | None, Factory] = {}
        if isinstance(cfg.factory, Mapping) and "_component_" not in cfg.factory:
            for name, value in cfg.factory.items():
                self.factories[str(name)] = Factory.from_config(value, f"environment.factory.{name}")
        elif cfg.factory is not None:
            self.factories[None] = Factory.from_config(cfg.factory, "environment.factory")
        for own in [factory.schemas for factory in self.factories.values()] or [[]]:
            names = Counter(schema["function"]["name"] for schema in self._schemas + own)
            if twice := [name for name, count in names.items() if count > 1]:
                raise InputError(f'environment: two tools are called "{twice[0]}".')

    @property
    def has_tools(self) -> bool:
        return bool(self.tools) or any(factory.schemas for factory in self.factories.values())

    @property
    def reward_names(self) -> list[str]:
        return [factory.reward_name for factory in self.factories.values() if factory.reward_name]

    @property
    def required_columns(self) -> RequiredColumns:
        needs = dict(getattr(self.user, "required_columns", {}))
        needs |= dict.fromkeys(required_keywords(self.user, skip=1) if self.user else (), "environment.user")
        if self._route is None:
            return RequiredColumns.of_all([needs, *(factory.columns for factory in self.factories.values())])
        return RequiredColumns(needs | {COLUMN: "environment.factory"}, [self._route])

    @cached_property
    def _route(self) -> Route | None:
        """The route from a row to its factory, or None unless the factories have names."""
        if None in self.factories or not self.factories:
            return None
        needs = {str(name): RequiredColumns(factory.columns) for name, factory in self.factories.items()}
        return Route(COLUMN, needs, kind="factory")

    def factory(self, columns: Mapping[str, Any]) -> Factory | None:
        if self._route is None:
            return self.factories.get(None)
        return self.factories[self._route.choose(columns.get(COLUMN))]

    def schemas(self, columns: Mapping[str, Any]) -> list[Schema]:
        """Returns the schemas of the tools that the row with these columns is offered."""
        factory = self.factory(columns)
        return self._schemas + (factory.schemas if factory else [])


def _function(value: Any, key: str) -> Callable[..., Any]:
    """Loads a function from its dotted path, or builds it from a `_component_` block."""
    function = build(value, key) if isinstance(value, Mapping) else locate(value, key)
    if not callable(function) or inspect.isclass(function):
        raise InputError(f"{key}: {value} is not a function. For a class, write {{_component_: its.path}}.")
    return function


def _schema(function: Callable[..., Any], key: str) -> Schema:
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException, AttributeError, TypeError) as error:
        raise InputError(
            f"{key}: {getattr(function, '__qualname__', function)} cannot be a tool: {error} A tool is a "
            "function or a public method with type hints, and a docstring that lists them under Args."
        ) from None
