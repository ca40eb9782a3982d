"""Reads tests that call a solution: whether they can fail, and which of their names are the solution's."""

import ast
import builtins
import symtable
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from torchtune_judges.errors import InputError
from torchtune_judges.rewards.code.extraction import DEFINITIONS, PARSED, parse

# MBPP's tests count on the solution's imports. They get these, and any module, from the real source instead.
WELL_KNOWN = {
    "math": ("isclose", "inf", "pi"),
    "collections": ("Counter", "OrderedDict", "defaultdict", "deque"),
    "copy": ("deepcopy",),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
}


@dataclass(frozen=True)
class FunctionTests:
    code: str
    names: Sequence[str]  # that the solution must define
    entry_point: str | None = None
    helpers: Sequence[str] = ()  # other names that the tests use, which the prompt should define


@lru_cache(maxsize=256)  # a prompt's samples share its tests
def read_function_tests(code: str, entry_point: str | None, modules: frozenset[str]) -> FunctionTests:
    if entry_point and any(getattr(node, "name", None) == "check" for node in parse(code).body):
        code += f"\ncheck({entry_point})"
    tree = parse(code)
    if missing := [name for name in _imports(tree) if name not in modules]:
        raise InputError(
            f"it imports {missing[0]}, which the sandbox lacks. Add it to the reward's `packages`."
        )
    _check_can_fail(tree)

    undefined = _undefined_names(code)
    imports = _missing_imports(tree, [name for name in undefined if name != entry_point])
    code = "".join(imports.values()) + code
    # A solution may not replace `sorted` or `set`, unless a built-in's name is all that the tests call.
    names = [name for name in undefined if name not in imports and not hasattr(builtins, name)]
    if entry_point in undefined:
        return FunctionTests(
            code, [entry_point], entry_point, [name for name in names if name != entry_point]
        )
    if not (names := names or _builtin_under_test(tree, undefined)):
        raise InputError("it uses nothing that a solution would define, so any solution would pass.")
    return FunctionTests(code, names)


def _imports(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (node.module or ".").partition(".")[0]


def _check_can_fail(tree: ast.Module) -> None:
    """Raises unless the top level leads to an assertion, and to every function or class named as a test."""
    unused = {node.name: node for node in tree.body if isinstance(node, DEFINITIONS)}
    reached = [node for one in tree.body if not isinstance(one, DEFINITIONS) for node in ast.walk(one)]
    for node in reached:
        if isinstance(node, ast.Name) and node.id in unused:
            reached += ast.walk(unused.pop(node.id))
    if not any(map(_can_fail, ast.walk(tree))):
        raise InputError("it asserts nothing, so any solution would pass.")
    if not any(map(_can_fail, reached)) or any(name.lower().startswith("test") for name in unused):
        raise InputError(
            "nothing runs its assertions. Write them at the top level, or in check(candidate) with the "
            'function\'s name in the column "entry_point".'
        )


def _can_fail(node: ast.AST) -> bool:
    if isinstance(node, ast.Assert):
        return not isinstance(node.test, ast.Tuple) and not (
            isinstance(node.test, ast.Constant) and node.test.value
        )
    is_assertion = isinstance(node, ast.Attribute) and node.attr.startswith("assert")
    return is_assertion or isinstance(node, ast.Raise)


def _undefined_names(code: str) -> list[str]:
    """Returns the global names that the code reads and never binds, built-ins included."""
    try:
        tables = [top := symtable.symtable(code, PARSED, "exec")]
    except SyntaxError as error:
        raise InputError(f"it is not Python: {error}.") from None
    for table in tables:
        tables += table.get_children()
    bound = {one.get_name() for one in top.get_symbols() if one.is_assigned() or one.is_imported()}
    read = (one for table in tables for one in table.get_symbols() if one.is_global() and one.is_referenced())
    return sorted({one.get_name() for one in read} - bound)


def _missing_imports(tree: ast.Module, undefined: Collection[str]) -> dict[str, str]:
    """Returns, by name, the lines that import what the tests use of the standard library."""
    prefixes = {getattr(node.value, "id", None) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    lines = {name: f"from {module} import {name}\n" for module, names in WELL_KNOWN.items() for name in names}
    lines |= {name: f"import {name}\n" for name in sys.stdlib_module_names & prefixes}
    return {name: lines[name] for name in undefined if name in lines}


def _builtin_under_test(tree: ast.Module, names: Collection[str]) -> list[str]:
    """Picks the name that is called as in `f(*inputs)`, or else most often on literals."""
    calls = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in names
    ]
    calls.sort(key=lambda call: (call.lineno, call.col_offset))  # of equally frequent ones, the first wins
    starred = [call for call in calls if any(isinstance(one, ast.Starred) for one in call.args)]
    literal = [call for call in calls if sum(isinstance(one, ast.Name) for one in ast.walk(call)) == 1]
    return [name for name, _ in Counter(ast.unparse(call.func) for call in starred or literal).most_common(1)]
