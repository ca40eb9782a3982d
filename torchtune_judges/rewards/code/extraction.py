"""Finds the Python in a model's answer, and the code that a prompt asks it to complete."""

import ast
import re
import textwrap
import threading
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice, product

from torchtune_judges.errors import InputError

# A block may open after other text. It closes at a fence that is not indented further, as one in a docstring
# is, or at one that ends a line of code. The last may stay open, as when the fence is a stop string.
BLOCK = re.compile(
    r"^(?P<indent> *+)(?:[^\n`]*+(?=`))?(?P<fence>```++|~~~++) *+(?P<language>\w*+)[^\n`]*+\n(?P<code>.*?)"
    r"(?:^(?P=indent) {0,3}(?P=fence)|^(?P=fence)|(?<=[^\s`])(?P=fence)(?= *$|<)|\Z)",
    re.MULTILINE | re.DOTALL,
)
PYTHON = ("python", "python3", "py")
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
MAX_TRIES = 16  # places at which a prompt's code may start, and as many at which it may end
PARSED = "<parsed>"

warnings.filterwarnings("ignore", module=PARSED)  # such as of a model's invalid escapes
_lock = threading.Lock()  # before Python 3.11.8, two threads that parse at once can fail


def parse(code: str) -> ast.Module:
    try:
        with _lock:
            return ast.parse(code, PARSED)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"it is not Python: {error}.") from None


def _statements(code: str) -> list[ast.stmt]:
    """Returns the top-level statements, or none if it is not Python."""
    try:
        return parse(code).body
    except InputError:
        return []


def _pieces(answer: str) -> list[str]:
    """Returns what may be code, the likeliest last: the text before any fence, then blocks."""
    answer = answer.replace("\r\n", "\n")
    blocks = [(one["language"].lower(), one["code"]) for one in BLOCK.finditer(answer)]
    unfenced = re.split(r"(?m)^```", answer)[0]  # a prompt may have opened the block itself
    return [unfenced, *(code for tags in ([""], PYTHON) for language, code in blocks if language in tags)]


def program_code(answer: str) -> str:
    """Returns the last piece of Python that prints, since others may show its input or output."""
    pieces = list(map(textwrap.dedent, _pieces(answer)))
    printing = [
        code for code in pieces if re.search(r"(?m)^[^#\n]*?(print|write)", code) and _statements(code)
    ]
    return (printing or pieces)[-1]


def function_code(answer: str, names: Sequence[str], starter: str = "") -> str:
    r"""Returns the last block that defines one of `names`, or the `starter` with the body that continues it.

    >>> function_code("Here:\n```python\ndef f(): pass\n```\nUse it so:\n```python\nf()\n```", ["f"])
    'def f(): pass\n'
    >>> function_code("    return 1\n```\nDone.", ["f"], starter="def f():\n")
    'def f():\n    return 1\n'
    """
    pieces = _pieces(answer)
    dedented = list(map(textwrap.dedent, pieces))
    for bound_names in (_defined, _assigned):
        for index in reversed(range(len(pieces))):
            if not set(names).isdisjoint(bound_names(dedented[index])):
                return _after_definitions(dedented[:index], dedented[index])
    if not starter:
        return dedented[-1]
    is_continuation = re.match(r"\n*[ \t]+\S", pieces[0])
    return f"{starter.rstrip()}\n{_indented(pieces[0 if is_continuation else min(1, len(pieces) - 1)])}"


def _defined(code: str) -> list[str]:
    return [one.name for one in _statements(code) if isinstance(one, DEFINITIONS)]


def _assigned(code: str) -> list[str]:
    targets = (target for one in _statements(code) if isinstance(one, ast.Assign) for target in one.targets)
    return [target.id for target in targets if isinstance(target, ast.Name)]


def _after_definitions(earlier: Sequence[str], code: str) -> str:
    """Puts the imports and helpers of earlier blocks first. Their other lines may be examples that fail."""
    if "__future__" in code:  # which must stay first
        return code
    return "".join(source + "\n" for block in earlier for source in _definitions(block)) + code


def _definitions(code: str) -> Iterator[str]:
    for one in _statements(code):
        if isinstance(one, (*DEFINITIONS, ast.Import, ast.ImportFrom)):
            first = min(node.lineno for node in [one, *getattr(one, "decorator_list", ())])
            yield "\n".join(code.split("\n")[first - 1 : one.end_lineno])


def _indented(body: str) -> str:
    """Indents a function's body. An answer after a thought has lost the indent of its first line alone."""
    if re.match(r"\n*[ \t]", body):
        return body
    is_one_function = len(_statements(f"def f():\n    {body}")) == 1
    return f"    {body}" if is_one_function else textwrap.indent(body, "    ")


@lru_cache(maxsize=1024)
def starter_code(prompt: str, name: str) -> str:
    r"""Returns the longest stretch of a prompt that is Python and defines this function or class, or "".

    >>> starter_code("Complete this: import math\ndef f(x):\n    'Its root.'\nBe brief.", "f")
    "import math\ndef f(x):\n    'Its root.'\n"
    """
    if not (found := re.search(rf"\b(def|class) +{re.escape(name)}\b", prompt)):
        return ""
    openings = re.finditer(r"\A|\b(?:from|import|def|class)\b|^\w+ *=", prompt[: found.end()], re.MULTILINE)
    starts = [*islice((one.start() for one in openings), MAX_TRIES), found.start()]
    lines = re.compile(r"^\S|```", re.MULTILINE).finditer(prompt, found.end())
    ends = [len(prompt), *reversed([one.start() for one in islice(lines, MAX_TRIES)])]
    for start, end in product(starts, ends):
        if _statements(with_body(prompt[start:end])):
            return prompt[start:end]
    return ""


def with_body(starter: str) -> str:
    """Completes code that ends with a bare signature."""
    return f"{starter.rstrip()}\n    pass" if starter.rstrip().endswith(":") else starter
