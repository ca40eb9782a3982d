"""Finds the Python in a model's answer, and the code that a prompt asks it to complete."""

import ast
import re
import textwrap
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice, product

from torchtune_judges.errors import InputError

# The last block may lack its closing fence, as when that is a stop string.
BLOCK = re.compile(r"^( *)```+ *(\w*)[^\n`]*\n(.*?)(?:```+ *$|\Z)", re.MULTILINE | re.DOTALL)
PYTHON = ("python", "python3", "py")
MAX_TRIES = 16  # places at which a prompt's code may start, and as many at which it may end


def parse(code: str) -> ast.Module:
    try:
        return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"it is not Python: {error}.") from None


def defines(code: str, name: str) -> bool:
    """Returns whether a top-level line defines the name. The code need not parse."""
    forms = r"(async +)?def +{0}\b|class +{0}\b|{0} *="
    return re.search(f"^({forms.format(re.escape(name))})", code, re.MULTILINE) is not None


def solution_code(answer: str, names: Sequence[str] = (), starter: str = "") -> str:
    r"""Returns the last block that defines one of `names`, or the `starter` with the body that continues it.

    >>> solution_code("Here:\n```python\ndef f(): pass\n```\nUse it so:\n```python\nf()\n```", ["f"])
    'def f(): pass\n'
    >>> solution_code("    return 1\n```\nDone.", ["f"], starter="def f():\n")
    'def f():\n    return 1\n'
    """
    answer = answer.replace("\r\n", "\n")
    found = [
        (language.lower(), re.sub(f"(?m)^{gap}", "", code)) for gap, language, code in BLOCK.findall(answer)
    ]
    tagged, untagged = ([code for own, code in found if own in tags] for tags in (PYTHON, [""]))
    unfenced = re.split(r"(?m)^ *```", answer)[0]  # a prompt may have opened the block itself
    for code in [*reversed(tagged), *reversed(untagged), unfenced]:
        if any(defines(code, name) for name in names):
            return code
    if starter:
        is_body = re.match(r"\n*[ \t]+\S", unfenced)
        body = unfenced if is_body else next(iter(tagged or untagged), unfenced)
        return f"{starter.rstrip()}\n{_indented(body)}"
    # An untagged block after the program is more likely its output.
    return tagged[-1] if tagged else next(iter(untagged), unfenced)


def _indented(body: str) -> str:
    """Indents a function's body. An answer after a thought has lost the indent of its first line alone."""
    if re.match(r"\n*[ \t]", body):
        return body
    restored = f"    {body}"
    return (
        restored
        if _is_python(f"def f():\n    pass\n{restored}", whole=True)
        else textwrap.indent(body, "    ")
    )


def _is_python(code: str, whole: bool = False) -> bool:
    """Returns whether it parses and, with `whole`, as a single statement."""
    try:
        body = parse(code).body
    except InputError:
        return False
    return len(body) == 1 or not whole


@lru_cache(maxsize=1024)
def starter_code(prompt: str, entry_point: str) -> str:
    r"""Returns the longest stretch of a prompt that is Python and defines `entry_point`, or "".

    >>> starter_code("Complete this: import math\ndef f(x):\n    'Its root.'\nBe brief.", "f")
    "import math\ndef f(x):\n    'Its root.'\n"
    """
    if not (found := re.search(rf"\bdef +{re.escape(entry_point)}\b", prompt)):
        return ""
    openings = re.finditer(r"\A|\b(?:from|import|def|class)\b|^\w+ *=", prompt[: found.end()], re.MULTILINE)
    starts = [*islice((one.start() for one in openings), MAX_TRIES), found.start()]
    lines = re.compile(r"^\S|```", re.MULTILINE).finditer(prompt, found.end())
    ends = [len(prompt), *reversed([one.start() for one in islice(lines, MAX_TRIES)])]
    for start, end in product(starts, ends):
        code = prompt[start:end]
        if _is_python(code) or _is_python(f"{code.rstrip()}\n    pass"):
            return code
    return ""
