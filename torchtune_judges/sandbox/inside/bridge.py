"""Lets tests in one sandbox call a solution in another, so that it can neither read nor change them.

Plain values are copied, and arrive as Python's own types. Any other object stays where it is, and the other
side gets a `Remote`, which equals only itself. So every comparison runs beside the tests, on code that the
solution did not write.
"""

import builtins
import json
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from importlib import import_module
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any

# The types that are copied, with a subclass before its base
MAPPINGS = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque, bytes, bytearray)}
SCALARS: frozenset[type] = frozenset([bool, int, float, str, type(None)])
TYPES = {**MAPPINGS, **COLLECTIONS, **{kind.__name__: kind for kind in (*SCALARS, complex)}}
# These are copied as text. Each has its module, and the method that reads it, if its constructor does not.
AS_TEXT = {
    "complex": ("builtins", None),
    "Decimal": ("decimal", None),
    "Fraction": ("fractions", None),
    "datetime": ("datetime", "fromisoformat"),
    "date": ("datetime", "fromisoformat"),
    "time": ("datetime", "fromisoformat"),
}
# Through these methods, an object would be the one to compare itself with what a test expects.
COMPARISONS = {"startswith", "endswith", "issubset", "issuperset", "isdisjoint", "equals"}
OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, args, kwargs: function(*args, **kwargs),
    "getitem": lambda container, key: container[key],
    **{function.__name__: function for function in (getattr, setattr, iter, next, len, bool, str)},
}


class Disconnected(BaseException):
    def __str__(self) -> str:
        return "the solution exited before the tests were over"


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


class Remote:
    """An object in the other sandbox."""

    def __init__(self, bridge: "Bridge", number: int) -> None:
        vars(self).update(_bridge=bridge, _number=number)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._bridge.request("call", self, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in COMPARISONS:
            raise AttributeError(f"the tests cannot use {name} of the solution's own object")
        return self._bridge.request("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._bridge.request("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._bridge.request("getitem", self, key)

    def __iter__(self) -> Any:
        return self._bridge.request("iter", self)

    def __next__(self) -> Any:
        return self._bridge.request("next", self)

    def __len__(self) -> int:
        return self._bridge.request("len", self)

    def __bool__(self) -> bool:
        return self._bridge.request("bool", self)

    def __str__(self) -> str:
        return self._bridge.request("str", self)


class Bridge:
    """One end of the socket. Each message is a line of JSON, and either side may call the other back."""

    def __init__(self, channel: int, is_tests: bool) -> None:
        self.is_tests, self.is_disconnected = is_tests, False
        self._reader, self._writer = open(channel, "rb"), open(channel, "wb", closefd=False)  # noqa: SIM115
        self._own: list[Any] = []  # the objects for which the other side has a `Remote`
        self._numbers: dict[int, int] = {}  # their places in that list, by their ids
        self._remotes: dict[int, Remote] = {}

    def serve(self, load: Callable[[list[str]], dict[str, Any]]) -> None:
        self._encode(load)
        self._await_reply()

    def load(self, names: list[str]) -> dict[str, Any]:
        """Calls the function that the other side serves."""
        return dict(self._decode(["remote", 0])(names))

    def request(self, operation: str, *operands: Any) -> Any:
        self._send("request", operation, operands)
        kind, result, changed = self._await_reply()
        if kind == "raise":
            raise _as_exception(*result)
        for own, new in zip(_changeable(operation, operands, result), changed, strict=True):
            if self._encode(own) != self._encode(new):
                own.clear()
                (own.update if isinstance(own, dict | set) else own.extend)(new)
        return result

    def _await_reply(self) -> list[Any]:
        while (message := self._receive())[0] == "request":
            _, operation, operands = message
            try:
                if self.is_tests:
                    _check_allowed(operation, *operands)
                result = OPERATIONS[operation](*operands)
                self._send("return", result, _changeable(operation, operands, result))
            except Exception as error:
                kind = next(one for one in type(error).__mro__ if one.__module__ == "builtins")
                self._send("raise", [kind.__name__, str(error)], None)
        return message

    def _send(self, *message: Any) -> None:
        line = json.dumps(self._encode(list(message))).encode() + b"\n"
        try:
            self._writer.write(line)
            self._writer.flush()
        except OSError:
            self.is_disconnected = True
            raise Disconnected from None

    def _receive(self) -> list[Any]:
        try:
            return self._decode(json.loads(self._reader.readline()))
        except (OSError, ValueError, TypeError, LookupError):
            self.is_disconnected = True
            raise Disconnected from None

    def _encode(self, value: Any) -> Any:
        """Returns JSON's own scalars as they are, and anything else as a list that starts with its kind."""
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, Remote):
            return ["yours", value._number]
        for name, kind in MAPPINGS.items():
            if isinstance(value, kind):
                return [name, *map(self._encode, chain.from_iterable(value.items()))]
        for name, kind in COLLECTIONS.items():
            if isinstance(value, kind):
                return [name, *(value if SCALARS.issuperset(map(type, value)) else map(self._encode, value))]
        if AS_TEXT.get(name := type(value).__name__, [None])[0] == type(value).__module__:
            return [name, str(value)]
        if isinstance(value, type) and TYPES.get(value.__name__) is value:
            return ["type", value.__name__]
        if isinstance(value, range):
            return ["range", *map(self._encode, (value.start, value.stop, value.step))]
        if name == "timedelta":
            return [name, value.days, value.seconds, value.microseconds]
        if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
            return ["numpy", self._encode(value.tolist()), value.dtype.str]
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._own)
            self._own.append(value)
        return ["remote", self._numbers[id(value)]]

    def _decode(self, encoded: Any) -> Any:
        if not isinstance(encoded, list):
            return encoded
        kind, items = encoded[0], [self._decode(one) if type(one) is list else one for one in encoded[1:]]
        if kind in COLLECTIONS:
            return COLLECTIONS[kind](items)
        if kind in MAPPINGS:
            return MAPPINGS[kind](dict(zip(items[::2], items[1::2], strict=True)))
        match kind:
            case "type":
                return TYPES[items[0]]
            case "range":
                return range(*items)
            case "timedelta":
                return import_module("datetime").timedelta(*items)
            case "numpy":
                return import_module("numpy").array(*items)[()]
            case "yours":
                return self._own[items[0]]
            case "remote":
                return self._remotes.setdefault(items[0], Remote(self, items[0]))
        module, reader = AS_TEXT[kind]
        made = getattr(import_module(module), kind)
        return (getattr(made, reader) if reader else made)(items[0])


def _check_allowed(operation: str, target: Any, *others: Any) -> None:
    """Keeps a solution to an object's own public fields. A function's or a generator's lead to the tests."""
    if operation in ("getattr", "setattr"):
        has_fields = not isinstance(target, type | FunctionType | ModuleType)
        if not has_fields or others[0].startswith("_") or others[0] not in getattr(target, "__dict__", ()):
            raise AttributeError(f"a solution cannot use {others[0]} of the tests' own object")


def _changeable(operation: str, operands: tuple[Any, ...], result: Any) -> list[Any]:
    """Returns the arguments of a call that works in place, as `list.sort` does, and so returns None.

    Any other could empty its argument, and so pass `assert f(xs) == sorted(xs)`.
    """
    given = [*operands[1], *operands[2].values()] if operation == "call" and result is None else []
    return [one for one in given if isinstance(one, list | dict | set | deque | bytearray)]


def _as_exception(name: str, message: str) -> Exception:
    """Returns the built-in exception of that name, unless it is one that ends a program."""
    kind = getattr(builtins, name, None)
    if not (isinstance(kind, type) and issubclass(kind, Exception)) or issubclass(kind, BaseExceptionGroup):
        return RuntimeError(message)
    return UnicodeError(message) if issubclass(kind, UnicodeError) else kind(message)
