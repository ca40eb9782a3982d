"""Asks a person about pairs, one at a time, and hands on each answer as it is given."""

import secrets
from collections.abc import Callable, Sequence

from torchtune_judges.data.answer_cells import as_completion
from torchtune_judges.data.labelled_pairs import LabelledPair, Outcome
from torchtune_judges.labelling.screen import draw_page, draw_pair, page_room
from torchtune_judges.labelling.terminal import Terminal, open_terminal

SIDES = {"1": 0, "a": 0, "left": 0, "2": 1, "b": 1, "right": 1}
NO_WINNER: dict[str, Outcome] = {"t": "tie", "s": "abstain"}
UNDO, QUIT = ("u", "\x7f"), ("q", "\x04")  # also Backspace and Ctrl-D
SECONDS_TO_UNDO = 2.0  # the last answer


def ask_person(
    pairs: Sequence[LabelledPair],
    keep: Callable[[int, Outcome, int | None], None],
    undo: Callable[[], None],
    title: Callable[[int], str],
) -> bool:
    """Returns whether the person got to the end. `keep` gets a pair's index, its outcome and its winner."""
    on_the_left = [secrets.randbelow(2) for _ in pairs]
    index = 0
    with open_terminal() as terminal:
        while True:
            if index == len(pairs):
                terminal.show("That was the last pair. Press u now to undo it.")
                if (key := terminal.read_key(SECONDS_TO_UNDO)) not in UNDO:
                    return key not in QUIT
            else:
                key = _answer_to(terminal, pairs[index], on_the_left[index], title(index), index > 0)
            if key in QUIT:
                return False
            if key in UNDO:
                undo()
            elif key in SIDES:
                keep(index, "pair", SIDES[key] ^ on_the_left[index])
            else:
                keep(index, NO_WINNER[str(key)], None)
            index += -1 if key in UNDO else 1


def _answer_to(terminal: Terminal, pair: LabelledPair, on_the_left: int, title: str, can_undo: bool) -> str:
    """Shows a pair until a key that does more than scroll is pressed, and returns that key."""
    left, right = (as_completion(pair.answers[side]).answer for side in (on_the_left, 1 - on_the_left))
    top = 0
    while True:
        width, height = size = terminal.size
        lines, room = draw_pair(pair.conversation or pair.prompt, left, right, width), page_room(height)
        top = max(0, min(top, len(lines) - room))
        terminal.show(draw_page(title, lines, top, size))
        key = str(terminal.read_key())
        if key in (*SIDES, *NO_WINNER, *QUIT) or (key in UNDO and can_undo):
            return key
        top += {"up": -1, "down": 1, " ": room, "page down": room, "page up": -room}.get(key, 0)
