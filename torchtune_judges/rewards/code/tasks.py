"""Reads a row's tests: HumanEval's layout, MBPP's, or cases of input and output."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchtune_judges.columns import from_text
from torchtune_judges.data.rows import fold
from torchtune_judges.errors import InputError, excerpt
from torchtune_judges.rewards.code.function_tests import FunctionTests, read_function_tests

SETUP_COLUMNS = ("test_imports", "test_setup_code")
CASE_COLUMNS = ("test_cases", "input_output")
COLUMNS = ("test", "entry_point", "test_list", *SETUP_COLUMNS, *CASE_COLUMNS)
INPUT_KEYS = ("input", "inputs", "stdin")
OUTPUT_KEYS = ("output", "outputs", "stdout", "expected_output")
MAX_CASES = 1000


@dataclass(frozen=True)
class Case:
    stdin: str
    stdout: str


def is_test_column(name: str) -> bool:
    return fold(name) in COLUMNS


def read_tests(row: Mapping[str, Any], modules: frozenset[str]) -> FunctionTests | list[Case]:
    """Returns a row's tests, or raises if they could never pass or never fail. `modules` can be imported."""
    parsed = ((fold(name), from_text(cell)) for name, cell in row.items() if is_test_column(name))
    cells = {name: cell for name, cell in parsed if _has_content(cell)}
    if not (column := next((name for name in ("test", "test_list", *CASE_COLUMNS) if name in cells), None)):
        raise InputError(
            'the row has no tests. The code reward reads "test" with "entry_point", "test_list" or '
            '"test_cases". '
            f"Columns: {', '.join(row) or 'none'}. Remove such rows or, for other names, "
            "set dataset.column_map."
        )
    try:
        if column in CASE_COLUMNS:
            return _cases(cells[column])
        code = "\n".join(line for name in (*SETUP_COLUMNS, column) for line in _lines(cells.get(name, [])))
        entry_point = str(cells.get("entry_point", "")).strip()
        if entry_point and not entry_point.isidentifier():
            raise InputError(f"its entry_point must be a function's name, got {excerpt(entry_point)}.")
        return read_function_tests(code, entry_point or None, modules)
    except InputError as error:
        raise InputError(f'the column "{column}": {error}') from None


def _has_content(cell: Any) -> bool:
    return bool(cell.strip() if isinstance(cell, str) else cell) and cell == cell  # pandas pads with NaN


def _lines(cell: Any) -> list[str]:
    lines = cell if isinstance(cell, list | tuple) else [cell]
    if not all(isinstance(line, str) for line in lines):
        raise InputError(f"expected Python code or a list of its lines, got {excerpt(cell)}.")
    return [line.replace("\r\n", "\n") for line in lines]


def _cases(cell: Any) -> list[Case]:
    if any(map(_calls_a_function, cell if isinstance(cell, list) else [cell])):
        raise InputError(
            'it is for a function, as by fn_name, and only a program takes cases. Write a "test_list".'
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


def _calls_a_function(case: Any) -> bool:
    return isinstance(case, Mapping) and bool(case.get("fn_name") or case.get("testtype") == "functional")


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
