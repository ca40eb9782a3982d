"""A sandbox's first program. It sets the limits, says that it is ready, and plays one of `ROLES`."""

import builtins
import json
import os
import random
import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING or __package__:
    from .bridge import Bridge, Disconnected, describe
else:
    from bridge import Bridge, Disconnected, describe


def run_script(code: str, echo: bool) -> None:
    namespace = _new_module("__main__")
    try:
        if echo:
            _run_and_echo(code, namespace)
        else:
            exec(code, namespace)
    except Exception as error:
        _fail(describe(error))


def _run_and_echo(code: str, namespace: dict[str, Any]) -> None:
    import ast

    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    body = ast.parse(code, "<string>").body
    exec(compile(ast.Module(body[:-1], []), "<string>", "exec"), namespace)
    is_expression = bool(body) and isinstance(body[-1], ast.Expr)
    last = ast.Interactive(body[-1:]) if is_expression else ast.Module(body[-1:], [])
    exec(compile(last, "<string>", "single" if is_expression else "exec"), namespace)


def run_solution(channel: int, starters: list[str], code: str) -> None:
    """Runs the solution as a module, not as a script, and then answers the tests' calls."""
    namespace = _with_starters("solution", starters)

    def load(names: list[str]) -> dict[str, Any]:
        exec(code, namespace)
        return {name: namespace[name] for name in names if name in namespace}

    with suppress(Disconnected):
        Bridge(channel, is_tests=False).serve(load)


def run_tests(channel: int, starters: list[str], code: str, names: list[str], helpers: list[str]) -> None:
    """Runs the tests, for which `names` are the solution's. It exits with status 0 only if they pass."""
    namespace, bridge = _with_starters("tests", starters), Bridge(channel, is_tests=True)
    # A helper is the solution's only if the prompt has none of that name.
    names += [name for name in helpers if name not in namespace]
    try:
        found = bridge.load(names)
    except BaseException as error:
        _fail(describe(error))
    if missing := [name for name in names if name not in found]:
        _fail(f"The solution does not define {missing[0]}.")
    try:
        exec(code, namespace | {"__name__": "__main__"} | {name: found[name] for name in names})
    except AssertionError as error:
        _fail(f"A test failed: {_failed_line(error, code)}")
    except BaseException as error:
        _fail(describe(error))
    if bridge.is_disconnected:  # the tests may have caught that
        _fail(describe(Disconnected()))


def _failed_line(error: AssertionError, code: str) -> str:
    line, entry = "", error.__traceback__
    while entry:
        if entry.tb_frame.f_code.co_filename == "<string>":
            line = "".join(code.split("\n")[entry.tb_lineno - 1 : entry.tb_lineno])
        entry = entry.tb_next
    return line.strip()


def _fail(message: str) -> NoReturn:
    sys.exit("\n" + " ".join(message.split()))


def _with_starters(name: str, starters: list[str]) -> dict[str, Any]:
    """Returns a module with the imports and helpers of the prompt's code, as far as that runs."""
    namespace = _new_module(name)
    for starter in starters:
        with suppress(Exception):
            exec(starter, namespace)
    return namespace


def _new_module(name: str) -> dict[str, Any]:
    module = sys.modules[name] = ModuleType(name)  # dataclasses and pickle look a class's module up
    return vars(module)


ROLES: dict[str, Callable[..., None]] = {"script": run_script, "solution": run_solution, "tests": run_tests}


def main() -> None:
    with open(int(sys.argv.pop())) as file:
        job = json.load(file)
    for name, limit in job.pop("limits").items():
        _, inherited = resource.getrlimit(kind := getattr(resource, name))
        lowest = limit if inherited == resource.RLIM_INFINITY else min(limit, inherited)
        resource.setrlimit(kind, (lowest, lowest))
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # without `site`, Python has neither
    sys.set_int_max_str_digits(0)  # numbers cross the bridge in decimal
    random.seed(0)
    os.write(1, b".")
    ROLES[job.pop("role")](**job)


if __name__ == "__main__":
    main()
