"""Reads a row's tests: HumanEval's layout, MBPP's, or cases of input and output."""

import ast
import builtins
import symtable
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchtune_judges.columns import from_text
from torchtune_judges.errors import InputError, excerpt
from torchtune_judges.rewards.code.extraction import parse

SETUP_COLUMNS = ("test_imports", "test_setup_code")
CASE_COLUMNS = ("test_cases", "input_output")
COLUMNS = ("test", "entry_point", "test_list", *SETUP_COLUMNS, *CASE_COLUMNS)
INPUT_KEYS = ("input", "inputs", "stdin")
OUTPUT_KEYS = ("output", "outputs", "stdout", "expected_output")
MAX_CASES = 1000


@dataclass(frozen=True)
class FunctionTests:
    code: str
    names: list[str]  # that the solution must define
    entry_point: str | None = None
    helpers: Sequence[str] = ()  # other names that the tests use, which a prompt should define


@dataclass(frozen=True)
class Case:
    stdin: str
    stdout: str


def read_tests(row: Mapping[str, Any], modules: Collection[str]) -> FunctionTests | list[Case]:
    """Returns a row's tests, or raises if they could never pass or never fail. `modules` can be imported."""
    cells = {name: cell for name in COLUMNS if _has_content(cell := row.get(name))}
    if not (column := next((name for name in ("test", "test_list", *CASE_COLUMNS) if name in cells), None)):
        raise InputError(
            'the row has no tests. The code reward reads "test" with "entry_point", "test_list" or '
            '"test_cases". '
            f"Columns: {', '.join(row) or 'none'}. For other names, set dataset.column_map."
        )
    try:
        if column in CASE_COLUMNS:
            return _cases(from_text(cells[column]))
        code = "\n".join(line for name in (*SETUP_COLUMNS, column) for line in _lines(cells.get(name, [])))
        return _function_tests(code, cells.get("entry_point"), modules)
    except InputError as error:
        raise InputError(f'the column "{column}": {error}') from None


def _has_content(cell: Any) -> bool:
    cell = from_text(cell)
    return bool(cell.strip() if isinstance(cell, str) else cell) and cell == cell  # pandas pads with NaN


def _lines(cell: Any) -> list[str]:
    lines = cell if isinstance(cell := from_text(cell), list | tuple) else [cell]
    if not all(isinstance(line, str) for line in lines):
        raise InputError(f"expected Python code or a list of its lines, got {excerpt(cell)}.")
    return [line.replace("\r\n", "\n") for line in lines]


def _function_tests(code: str, entry_point: Any, modules: Collection[str]) -> FunctionTests:
    tree = parse(code)
    if entry_point is not None and not str(entry_point := str(entry_point).strip()).isidentifier():
        raise InputError(f"its entry_point must be a function's name, got {excerpt(entry_point)}.")
    if missing := [name for name in _imports(tree) if name not in modules]:
        raise InputError(
            f"it imports {missing[0]}, which the sandbox lacks. Add it to the reward's `packages`."
        )
    functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    statements = [node for node in tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef)]
    if not any(isinstance(node, ast.Assert | ast.Raise) for node in ast.walk(tree)) and "assert" not in code:
        raise InputError("it asserts nothing, so any solution would pass.")
    if entry_point and "check" in functions:
        code += f"\ncheck({entry_point})"
    elif not any(
        isinstance(node, ast.Assert) or _calls(node, functions) for node in _unconditional(statements)
    ):
        raise InputError(
            "nothing runs its assertions. Write them at the top level, or in check(candidate) with the "
            'function\'s name in the column "entry_point".'
        )
    undefined = _undefined_names(code)
    # MBPP's tests count on the solution's imports. They get the real modules, which it cannot replace.
    prefixes = {getattr(node.value, "id", None) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    imported = [name for name in undefined if name in prefixes and name in sys.stdlib_module_names]
    code = "".join(f"import {name}\n" for name in imported) + code
    undefined = [name for name in undefined if name not in imported]
    # A solution may not replace `sorted` or `set`, unless a built-in's name is all that the tests call.
    names = [name for name in undefined if not hasattr(builtins, name)]
    if entry_point in undefined:
        return FunctionTests(
            code, [entry_point], entry_point, [name for name in names if name != entry_point]
        )
    if not (names := names or _outermost_call(tree, undefined)):
        raise InputError("it uses nothing that a solution would define, so any solution would pass.")
    return FunctionTests(code, names)


def _imports(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (node.module or ".").partition(".")[0]


def _unconditional(statements: list[ast.stmt]) -> Iterator[ast.AST]:
    """Yields the nodes of these statements, except under `if __name__ == ...`, which does not run."""
    for statement in statements:
        if not (isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)):
            yield from ast.walk(statement)


def _calls(node: ast.AST, names: Collection[str]) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in names


def _undefined_names(code: str) -> list[str]:
    """Returns the global names that the code reads and never binds, built-ins included."""
    try:
        tables = [top := symtable.symtable(code, "<tests>", "exec")]
    except SyntaxError as error:
        raise InputError(f"it is not Python: {error}.") from None
    for table in tables:
        tables += table.get_children()
    bound = {one.get_name() for one in top.get_symbols() if one.is_assigned() or one.is_imported()}
    read = (one for table in tables for one in table.get_symbols() if one.is_global() and one.is_referenced())
    return sorted({one.get_name() for one in read} - bound)


def _outermost_call(tree: ast.Module, names: Collection[str]) -> list[str]:
    return [node.func.id for node in ast.walk(tree) if _calls(node, names)][:1]  # type: ignore[attr-defined]


def _cases(cell: Any) -> list[Case]:
    if isinstance(cell, Mapping) and cell.get("fn_name"):
        raise InputError(
            'it has an fn_name, and only programs that read stdin take cases. Write a "test_list".'
        )
    if isinstance(cell, Mapping):
        inputs, outputs = (_field(cell, keys) for keys in (INPUT_KEYS, OUTPUT_KEYS))
        if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
            raise InputError("its inputs and outputs must be two lists of equal length.")
        pairs = list(zip(inputs, outputs, strict=True))
    elif isinstance(cell, list | tuple) and all(isinstance(case, Mapping) for case in cell):
        pairs = [(_field(case, INPUT_KEYS), _field(case, OUTPUT_KEYS)) for case in cell]
    else:
        raise InputError(f'expected a list such as [{{"input": "1 2", "output": "3"}}], got {excerpt(cell)}.')
    cases = [Case(_as_text(stdin), _as_text(stdout)) for stdin, stdout in pairs]
    if len(cases) > MAX_CASES:
        raise InputError(f"it has {len(cases)} cases, and may have at most {MAX_CASES}.")
    if not any(case.stdout.strip() for case in cases):
        raise InputError("no case expects any output, so an empty program would pass.")
    return cases


def _field(case: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    if (value := next((case[key] for key in keys if case.get(key) is not None), None)) is None:
        raise InputError(f"a case has none of {', '.join(keys)}: {excerpt(case)}.")
    return value


def _as_text(value: Any) -> str:
    """Returns a case's input or output, which may be stored as a number or as a list of lines."""
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise InputError(f"a case's input and output are text, got {excerpt(value)}.")
    return "\n".join(map(str, lines)).replace("\r\n", "\n")
