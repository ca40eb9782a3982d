"""What the readers of a verdict share: a reply's own lines, its words, and the JSON object that ends it."""

import json
import re
from contextlib import suppress
from typing import Any

LONGEST_STATEMENT = 300  # in characters
DOUBT = re.compile(r"\b(?:if|or|unless|says|writes|claims)\b|[\"\u201c]", re.IGNORECASE)
# Any other sign may turn the meaning round, as ">", "?", "~~" or a cross does.
PLAIN = re.compile(r"""[\w\s*#`'"$.,:!()\[\]\-\u2019\u2705]*""")
RETRACTION = re.compile(
    r"(?:[.!]\s|\n)[ *_]*(?:wait|hmm+|correction|actually|on reflection)\b", re.IGNORECASE
)
LIST_ITEM = re.compile(r"(?:[-*\u2022]|\d+[.)])\s")
FENCED = re.compile(r"^(`{3,})\w*\n(.*?)^\1$", re.DOTALL | re.MULTILINE)
SENTENCE_END = re.compile(r"(?<=[^\d][.!])\s+")
WORD = re.compile(r"[^\W_]+")


def without_code(answer: str) -> str:
    """Drops each fenced block, but unwraps one that is the whole answer or holds JSON."""
    return FENCED.sub(lambda fence: fence[2] if fence[0] == answer or fence[2][:1] == "{" else "\n", answer)


def own_lines(prose: str) -> list[str]:
    """Returns the lines that have a word, and are no block quotes."""
    return [line.strip() for line in prose.splitlines() if re.match(r"(?!\s*>).*\w", line)]


def json_values(prose: str, keys: str) -> list[Any]:
    """Returns the values of the object that ends a reply, under the keys whose words match `keys`."""
    for start in re.finditer(r"^ *\{", prose, re.MULTILINE):
        with suppress(ValueError, RecursionError):
            pairs = json.loads(prose[start.start() :], object_pairs_hook=list)
            return [value for key, value in pairs if re.fullmatch(keys, words(key))]
    return []


def words(text: str) -> str:
    """Reduces a text to its lower-case words."""
    return " ".join(WORD.findall(text.lower()))
