"""Takes over the terminal, to show pages and read single keys."""

import os
import select
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torchtune_judges.errors import InputError, RunError

STDIN = 0
ENTER_SCREEN, LEAVE_SCREEN, CLEAR = "\x1b[?1049h", "\x1b[?1049l", "\x1b[H\x1b[2J"
ARROWS = {b"A": "up", b"B": "down", b"C": "right", b"D": "left", b"5~": "page up", b"6~": "page down"}
SEQUENCE_SECONDS = 0.05  # within which the rest of an arrow key's bytes arrive


def check_terminal(who: str) -> None:
    if not os.isatty(STDIN):
        raise InputError(
            f"{who} needs a terminal for a person to answer in, and standard input is none. "
            "Start it from a shell, without nohup, a pipe or a batch job."
        )


class Terminal:
    def __init__(self, output: int) -> None:
        self._output = output

    @property
    def size(self) -> tuple[int, int]:
        columns, lines = os.get_terminal_size(self._output)
        return columns or 80, lines or 24

    def write(self, text: str) -> None:
        with open(self._output, "wb", closefd=False) as output:
            output.write(text.encode())

    def show(self, page: str) -> None:
        """Shows a page, and drops the keys that were pressed before it could be seen."""
        termios.tcflush(STDIN, termios.TCIFLUSH)
        self.write(CLEAR + page)

    def read_key(self, timeout: float | None = None) -> str | None:
        """Returns a character or an arrow's name, or None once `timeout` has passed."""
        if (key := _read_byte(timeout)) != b"\x1b":
            return key.decode("latin-1").lower() or None
        sequence = _read_byte(SEQUENCE_SECONDS)
        while (byte := _read_byte(SEQUENCE_SECONDS)) and (sequence := sequence + byte)[-1] < ord("@"):
            continue
        return ARROWS.get(sequence[1:], "")


def _read_byte(timeout: float | None) -> bytes:
    if not select.select([STDIN], [], [], timeout)[0]:
        return b""
    with suppress(OSError):
        if byte := os.read(STDIN, 1):
            return byte
    raise RunError("The terminal has closed. Every label so far is stored.")


@contextmanager
def open_terminal() -> Iterator[Terminal]:
    """Draws on standard input's own terminal, since the output may go to a log. Ctrl-C still works."""
    settings = termios.tcgetattr(STDIN)
    # torchrun starts its workers in sessions of their own, where /dev/tty cannot be opened.
    terminal = Terminal(output := os.open(os.ttyname(STDIN), os.O_WRONLY | os.O_NOCTTY))
    try:
        tty.setcbreak(STDIN)
        *modes, keys = termios.tcgetattr(STDIN)
        # Ctrl-Z and Ctrl-\ would return to a shell whose terminal is still in this mode.
        keys[termios.VSUSP] = keys[termios.VQUIT] = os.fpathconf(STDIN, "PC_VDISABLE")
        termios.tcsetattr(STDIN, termios.TCSANOW, [*modes, keys])
        terminal.write(ENTER_SCREEN)
        yield terminal
    finally:
        with suppress(OSError, termios.error):  # it may have closed
            terminal.write(LEAVE_SCREEN)
            termios.tcsetattr(STDIN, termios.TCSAFLUSH, settings)
        os.close(output)
