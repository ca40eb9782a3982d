"""Rows whose tests could never pass or never fail are refused."""

import sys

import pytest

from torchtune_judges.errors import InputError
from torchtune_judges.rewards.code.tasks import read_tests


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tests": "assert f()"}, "has no tests.*Columns: tests"),
        ({"test": " ", "test_list": "[]", "test_cases": float("nan")}, "has no tests"),
        ({"test": "assert f("}, '"test": it is not Python'),
        ({"test_list": [1]}, "expected Python code"),
        ({"test": "def check(c):\n    assert c()"}, "nothing runs its assertions"),
        ({"test": "def test_f():\n    assert f()", "entry_point": "f"}, "nothing runs its assertions"),
        ({"test": "assert f\ndef test_a():\n    assert f()"}, "nothing runs its assertions"),
        ({"test": "def data(): pass\ndata()\ndef a():\n    assert f()"}, "nothing runs its assertions"),
        ({"test": "f()  # assert\nassert True\nassert (f(), 'why')"}, "asserts nothing"),
        ({"test_cases": [{"input": "1", "output": "1", "testtype": "functional"}]}, "for a function"),
        ({"test": "def check(c):\n    c()", "entry_point": "f"}, "asserts nothing"),
        ({"test": "def check(c):\n    assert c()", "entry_point": "f); print(1"}, "a function's name"),
        ({"test_list": ["assert 1 == 1"]}, "uses nothing that a solution would define"),
        ({"test_list": ["assert f()"], "test_imports": ["import scipy"]}, "imports scipy.*packages"),
        ({"test_cases": [{"input": "1"}]}, "none of output"),
        ({"test_cases": [{"input": "1", "output": ""}]}, "an empty program would pass"),
        ({"test_cases": {"inputs": ["1"], "outputs": []}}, "equal length"),
        ({"input_output": {"fn_name": "f", "inputs": [[1]], "outputs": [1]}}, "fn_name"),
        ({"test_cases": [{"input": "", "output": "1"}] * 1001}, "at most 1000"),
    ],
)
def test_the_message_names_the_cause(row, message):
    with pytest.raises(InputError, match=message):
        read_tests(row, sys.stdlib_module_names)
