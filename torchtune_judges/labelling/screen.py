"""Draws a prompt above its two answers, which stand side by side."""

import io
import unicodedata
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from torchtune_judges.chat.transcript import transcript, without_reasoning
from torchtune_judges.records import Message
from torchtune_judges.redaction import redact

KEYS = "1 left  2 right  t tie  s skip  u undo  q quit"
JOINERS = "\u200c\u200d"  # Persian words and emoji need these two


def as_text(text: str) -> str:
    r"""Spells out each character that could steer the terminal, or hide or reorder text.

    >>> print(as_text("a\x1b[2Jb\u202ec"))
    a\x1b[2Jb\u202ec
    """

    def is_plain(character: str) -> bool:
        kind = unicodedata.category(character)
        return character in f"\n\t{JOINERS}" or kind not in ("Cc", "Cf", "Cs", "Zl", "Zp")

    return "".join(one if is_plain(one) else ascii(one)[1:-1] for one in redact(text))


def draw_pair(prompt: Sequence[Message], left: str, right: str, width: int) -> list[str]:
    """Returns the lines to show. Only this function draws borders, so no answer can pose as the other."""
    asked = prompt[0]["content"] if len(prompt) == 1 else transcript(without_reasoning(prompt))
    console = Console(file=io.StringIO(), width=width, color_system=None, force_jupyter=False)
    for texts in ({"Prompt": asked}, {"1": left, "2": right}):
        table = Table(box=box.SQUARE, expand=True)
        for title in texts:
            table.add_column(title, ratio=1, overflow="fold")
        table.add_row(*(Text(as_text(text)) for text in texts.values()))
        console.print(table)
    return console.file.getvalue().splitlines()  # type: ignore[attr-defined]


def draw_page(title: str, lines: Sequence[str], top: int, size: tuple[int, int]) -> str:
    """Returns one screenful of `lines`, from `top` on, between the title and the keys."""
    width, height = size
    room = page_room(height)
    hidden = {"above": top, "below": len(lines) - top - room}
    more = " and ".join(f"{count} lines {where}" for where, count in hidden.items() if count > 0)
    footer = [f"{more}: scroll with the arrows or space" if more else "", KEYS]
    return "\n".join([title[:width], *lines[top : top + room], *(line[:width] for line in footer)])


def page_room(height: int) -> int:
    return max(1, height - 3)
