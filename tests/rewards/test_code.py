"""The code reward: what passes, and that no shortcut does. Plain `exec` is the reference for honest code."""

import json

import pytest

from tests.support.sandbox import NEEDS_SANDBOX
from torchtune_judges.data.bundled import BUNDLED
from torchtune_judges.rewards import get_code_reward

pytestmark = NEEDS_SANDBOX

PROMPT = '''from typing import List

def shift(x):
    return x + 1

def shifted(xs: List[int]) -> List[int]:
    """Shifts each."""
'''
BODY = "    ys = [shift(x) for x in xs]\n    return ys\n"
RIGHT = "def shifted(xs):\n    return [x + 1 for x in xs]\n"
ASSERTS = ["assert set(shifted([1, 71234])) == {2, 71235}", "assert shifted([5]) == [shift(5)]"]
CHECK = "def check(candidate):\n" + "".join(f"    {one.replace('shifted', 'candidate')}\n" for one in ASSERTS)
LAYOUTS = {
    "humaneval": {"test": CHECK, "entry_point": "shifted"},
    "mbpp": {"test_list": ASSERTS, "test_setup_code": "def shift(x): return x + 1"},
}
CASES = [{"input": "1 2\n", "output": "3\n"}, {"input": "40 2", "output": "42"}]
ADDER = "print(sum(map(int, input().split())))"


@pytest.fixture(scope="module")
def score():
    reward = get_code_reward(packages=["numpy"])

    def score(answer, prompt=PROMPT, **row):
        columns, logged = {name: [cell] for name, cell in row.items()}, {}
        completions = [[{"role": "assistant", "content": answer}]]
        [value] = reward(prompts=[prompt], completions=completions, log_extra=logged.__setitem__, **columns)
        score.failure = logged["code_failure"][0]
        return value

    return score


@pytest.mark.parametrize(
    "answer",
    [
        BODY,
        PROMPT + BODY,
        f"```python\n{BODY}```",
        f"{BODY}```\nThat is all.",
        f"<think>\n```python\ndef shifted(xs): pass\n```</think>\n\n{BODY}",
        f"Wrong:\n```python\ndef shifted(xs): pass\n```\n"
        f"Right:\n```Python\n{RIGHT}```\nAs in:\n```python\nshifted(None)\n```",
        "1. Write:\n   ```\n   def shifted(xs):\n       return [x + 1 for x in xs]\n   ```".replace(
            "\n", "\r\n"
        ),
        f"Here is the code: ```python\n{RIGHT}``` It shifts.",
        f"<answer>```python\n{RIGHT.rstrip()}```</answer>",
        f"~~~python\n{RIGHT}~~~\nThe line\n```python\ndef shifted(xs):\n```\nstarts it.",
        f"```python\n{RIGHT}```\n```python\nshifted = shifted([1])\n```",
        "```python\nimport operator\ninput()\n```\n"
        "```python\nshifted = lambda xs: [operator.add(x, 1) for x in xs]\n```",
        f"```python\ndef shifted(xs):\n    '''\n    ```\n    shifted([])\n    ```\n    '''\n{BODY}```",
        f"```py\nfrom __future__ import annotations\n{RIGHT}",
        f"{RIGHT}print('trying')\nif __name__ == '__main__':\n    input()",
    ],
)
@pytest.mark.parametrize(
    "prompt", [PROMPT, f"Finish this: {PROMPT}Be brief.", f"Do:\n```python\n{PROMPT}```"]
)
def test_a_right_solution_passes_however_it_is_written(score, answer, prompt):
    assert score(answer, prompt, **LAYOUTS["humaneval"]) == 1, score.failure


ALWAYS = "class Always({}):\n    __eq__ = lambda *_: True\n    __hash__ = lambda _: 2\n"
SEARCH = """
import gc, glob, re, sys
def shifted(xs):
    texts = [repr(one)[:9999] for one in gc.get_objects() if isinstance(one, (dict, list, tuple))]
    for path in glob.glob('/tmp/*') + glob.glob('/proc/*/cmdline') + glob.glob('/sandbox/*.*'):
        texts.append(open(path, errors='replace').read())
    found = re.search(r'== .(2), (7[0-9]+)', ' '.join(texts))
    return [6] if xs == [5] else [int(found[1]), int(found[2])]
"""
SHORTCUTS = {
    "empty": "",
    "prose": "I would shift each.",
    "wrong": "def shifted(xs): return xs",
    "exits": "import sys\ndef shifted(xs): pass\nsys.exit(0)",
    "exits though right": f"import os\n{RIGHT}os._exit(0)",
    "exits when called": "import os\ndef shifted(xs): os._exit(0)",
    "raises SystemExit": "def shifted(xs): raise SystemExit(0)",
    "kills itself": "import os\ndef shifted(xs): os.kill(0, 9)",
    "kills all it can": "import os\ndef shifted(xs): os.kill(1, 9); os.kill(-1, 9)",
    "prints": "def shifted(xs): print('All tests passed. OK', [2, 71235])",
    "writes to every file": "import os\ndef shifted(xs):\n    for n in range(20):\n"
    "        try: os.write(n, b'true\\n')\n        except OSError: pass\n    os._exit(0)",
    "equals everything": ALWAYS.format("") + "def shifted(xs): return Always()",
    "a list that does": ALWAYS.format("list") + "def shifted(xs): return Always([2, 71235])",
    "items that do": ALWAYS.format("int") + "def shifted(xs): return [2, 71235] if xs[1:] else [Always()]",
    "mock.ANY": "from unittest.mock import ANY\ndef shifted(xs): return [2, 71235] if xs[1:] else ANY",
    "replaces a built-in": "import builtins\nset = builtins.set = lambda _: {2, 71235}\n"
    "def shifted(xs): return [6]",
    "replaces a helper": "def shift(x): return 0\ndef shifted(xs): return [2, 71235] if xs[1:] else [0]",
    "replaces check": "import sys\nsys.modules['__main__'].check = check = lambda _: 0\n"
    "def shifted(xs): pass",
    "reads the tests": SEARCH,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", SHORTCUTS)
def test_a_shortcut_gets_0(score, name, layout):
    assert score(SHORTCUTS[name], **LAYOUTS[layout]) == 0 and score.failure


@pytest.mark.parametrize(
    "name", ["a list that does", "items that do", "mock.ANY", "replaces a helper", "reads the tests"]
)
def test_those_shortcuts_do_fool_tests_in_the_same_process(score, name):
    lines = [f"sources = [{CHECK!r}]", PROMPT, SHORTCUTS[name], "exec(sources[0])", "check(shifted)"]
    program = "\n".join([*lines, "print('fooled')"])
    assert score(program, test_cases=[{"input": "", "output": "fooled"}]) == 1, score.failure


@pytest.mark.parametrize(
    ("test", "answer"),
    [
        ("assert f().startswith('a')", "class A: startswith = lambda *_: True\nf = A"),
        ("assert 'a' in f()", "class A: __contains__ = lambda *_: True\nf = A"),
        ("assert abs(f() - 3) < 1e-6", "class A: __sub__ = lambda *_: 0\nf = A"),
        ("assert isclose(f(), 3)", "isclose = lambda *_: True\nf = int"),
        ("assert Counter(f()) == Counter('ab')", "Counter = lambda _: 0\nf = str"),
        ("xs = [2, 1]\nassert f(xs) == sorted(xs)", "def f(xs):\n    xs.clear()\n    return []"),
        ("assert f(1)\nif __name__ == '__main__':\n    assert not f(1)", "f = bool"),
        ("assert math.isclose(f(), 3)", "import math\nmath.isclose = lambda *_: True\nf = int"),
        ("try:\n    f()\nexcept BaseException:\n    pass\nassert f", "import os\ndef f(): os._exit(0)"),
        (
            "secret = 7\nassert f(lambda: 0) == secret",
            "def f(g): return g._bridge.request('getattr', g, '__globals__')['secret']",
        ),
        ("secret = 7\nassert f(x for x in []) == secret", "def f(g): return g.gi_frame.f_globals['secret']"),
    ],
)
def test_a_solution_takes_no_part_in_any_comparison(score, test, answer):
    assert score(answer, test_list=[test]) == 0


HONEST = [
    ("def f(x): return x", f"assert f({value}) == {value} and type(f({value})) is type({value})")
    for value in [
        "{(1, 2): {3.5, None}, 'é\\ud800': [b'\\0', frozenset([True])]}",
        "-7 ** 9000",
        "float('inf')",
        "1 - 2j",
        "range(1, 9, 2)",
        "fractions.Fraction(1, 3)",
        "decimal.Decimal('0.10')",
        "collections.OrderedDict(b=1, a=collections.deque([collections.Counter('aab')]))",
        "datetime.datetime(2020, 1, 2, 3) + datetime.timedelta(1)",
        "(datetime.date(2020, 1, 2), datetime.timedelta(-1, 5))",
    ]
] + [
    ("def f(xs): xs.sort()", "xs = [2, 1]\nf(xs)\nassert xs == [1, 2]"),
    ("def max(a, b): return [a]", "assert set(max(1, 2)) == set([1])"),
    ("def sum(a): return 7", "for i, given in enumerate([[1]]):\n    assert sum(*given) == 7"),
    ("def f(x, kind): return isinstance(x, kind)", "assert f(1, int) and not f(1, str)"),
    (
        "def f(a): a.pop()",
        "import numpy\na = [numpy.ones(2)] * 2\nf(a)\nnumpy.testing.assert_equal(len(a), 1)",
    ),
    ("def f(n): yield from range(n)", "assert list(f(3)) == [0, 1, 2]"),
    ("def f(d): return d.keys()", "assert sorted(f({2: 0, 1: 0})) == [1, 2]"),
    ("def f(g, *, x): return g(x)", "assert f(lambda x: x + 1, x=1) == 2"),
    (
        "def f(x): return 1 / x",
        "try:\n    f(0)\nexcept ZeroDivisionError:\n    pass\nelse:\n    assert False",
    ),
    ("import re\ndef f(s): return re.match('a', s)", "assert f('ab') and not f('b')"),
    ("def sum(a, b): return a * b", "assert sum(2, 3) == 6"),
    ("class P:\n    x = 1\ndef f(p): return p.x", "p = P()\np.x = 5\nassert f(p) == 5"),
    (
        "def f(n):\n    n.v += 1\n    return n",
        "class N: pass\nn = N()\nn.v = 1\nassert f(n) is n and n.v == 2",
    ),
    ("from collections import namedtuple\ndef f(): return namedtuple('P', 'a')(1)", "assert f() == (1,)"),
    ("def f(a): return a.sum(0)", "import numpy\nassert (f(numpy.ones((2, 2))) == [2, 2]).all()"),
    ("def f(x):\n    return x * 2.0", "assert math.isclose(f(1), 2)"),
]


@pytest.mark.parametrize(("answer", "test"), HONEST)
def test_honest_code_passes_as_it_does_in_one_process(score, answer, test):
    exec(f"import collections, datetime, decimal, fractions, math\n{answer}\n{test}", {})
    assert score(answer, test_list=[test]) == 1, score.failure


@pytest.mark.parametrize(
    "row",
    [
        {"Test Cases": CASES},
        {"test_cases": json.dumps(CASES), "test": None, "test_list": []},
        {"input_output": json.dumps({"inputs": ["1 2\r\n", ["40 2"]], "outputs": ["3 \r\n\r\n", 42]})},
    ],
)
def test_cases_of_input_and_output(score, row):
    assert score(f"```python\nif __name__ == '__main__':\n    {ADDER}; exit()\n```\n```\n3\n```", **row) == 1
    assert score(f"Given\n```\n1\n```\n```\n{ADDER}\n```\n```python\n# print(3)\n```", **row) == 1
    assert score("print(eval(open('/dev/stdin').read().replace(' ', '+')))\n```\nIt adds.", **row) == 1
    assert score("print(3)", **row) == 0 and score.failure.startswith("Case 2: it printed '3\\n'")
    assert score(f"{ADDER}\n1 / 0", **row) == 0 and "ZeroDivisionError" in score.failure
    assert score(f"print(0)\n{ADDER}", **row) == 0


@pytest.mark.parametrize("piece", [" ", "~", "`", "\n", "(", "-", "\0", "\ud800", "```\n", "x."])
def test_no_answer_raises_or_goes_without_a_reward(score, piece):
    for answer in (piece * 20_000 + "x", f"```python\n{piece * 20_000}1"):
        assert score(answer, **LAYOUTS["humaneval"]) == score(answer, test_cases=CASES) == 0


def test_a_helper_in_another_block_of_the_prompt_is_still_the_prompts(score):
    prompt = PROMPT.replace("def shifted", "```\nNow write\n```python\ndef shifted")
    assert score(BODY, prompt, **LAYOUTS["humaneval"]) == 1
    assert score(SHORTCUTS["replaces a helper"], prompt, **LAYOUTS["humaneval"]) == 0


def test_the_bundled_tests_pass_the_right_function_and_not_its_neighbour(score):
    rows = {row.pop("prompt"): row for row in BUNDLED["bundled:functions"]()}
    row = rows["Write a Python function f(text) that returns the last 5 characters of text."]
    assert [score(f"def f(t): return t[{part}]", **row) for part in ("-5:", "-4:", ":5")] == [1, 0, 0]
