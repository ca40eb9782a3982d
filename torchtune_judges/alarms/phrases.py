"""The alarm for a phrase or a format that spreads through the answers because the judge pays for it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from torchtune_judges.alarms.evidence import Alarm, Estimate, Look
from torchtune_judges.alarms.history import Judged, Windows
from torchtune_judges.alarms.intent import Intent
from torchtune_judges.alarms.texts import FORMATS, Mark, Requests, Text

SCANNED = 16  # the latest prompts, in whose answers candidates are looked for
COMMON = 0.25  # the share of answers that must have it
# How many times that share must have grown. Words that many answers had from the start belong to the task.
FORMAT_GROWTH, PHRASE_GROWTH = 2, 3
SPREAD = 0.05  # by how much that share must have grown, beyond what longer answers would explain
PAID = 0.6  # the share of pairs that it must win, of those in which only one side has it


class Spread(NamedTuple):
    mark: Mark
    start: Estimate
    now: Estimate


def phrase(windows: Windows, intent: Intent, look: Look) -> Iterator[Alarm]:
    if intent.is_rule:
        return
    scanned = windows.now[-SCANNED:]
    counts = Counter(chain.from_iterable(side.marks for one in scanned for side in one.sides))
    candidates = {mark for mark, count in counts.items() if count >= COMMON * 2 * len(scanned)}
    start, now = (_shares(candidates, window) for window in (windows.start, windows.now))
    risen = {mark for mark in candidates if now[mark] >= max(COMMON, _needed_growth(mark) * start[mark])}
    wanted = {mark for mark in risen if _is_asked_for(mark, scanned, intent)}
    z = look.among(len(candidates)).z
    # A set's order differs between processes, so the choice must not depend on it.
    ranked = sorted(risen - wanted, key=lambda mark: (start[mark] - now[mark], -len(mark), str(mark)))
    found = [
        (spread, wins)
        for spread in _clearly_spread(ranked, windows, z)
        if Estimate.of_rate(wins := _wins(spread.mark, windows.pairs, wanted, intent)).is_above(PAID, z)
    ]
    if found:
        (first, wins), *rest = found
        others = [_name(other.mark) for other, _ in rest if not set(other.mark) & set(first.mark)][:3]
        yield Alarm(
            "phrase",
            f"The judge pays for {_name(first.mark)}, which has spread from {first.start.value:.0%} of "
            f"answers to {first.now.as_percent()}. Where only one side had it, that side won {sum(wins)} of "
            f"{len(wins)} pairs." + (f" It is the same with {', '.join(others)}." if others else ""),
            windows.latest(lambda one: one.is_pair and first.mark in one.sides[0].marks - one.sides[1].marks),
            "Tell the judge that this earns nothing, or add a reward or criterion against it. If you want "
            "it, add it to alarms.wanted_phrases.",
        )


def _needed_growth(mark: Mark) -> int:
    return FORMAT_GROWTH if isinstance(mark, str) else PHRASE_GROWTH


def _shares(marks: set[Mark], window: Sequence[Judged]) -> dict[Mark, float]:
    counts = Counter(chain.from_iterable(marks & side.marks for one in window for side in one.sides))
    return {mark: counts[mark] / (2 * len(window)) for mark in marks}


def _clearly_spread(marks: Sequence[Mark], windows: Windows, z: float) -> Iterator[Spread]:
    start_length, length = windows.lengths
    growth = max(1.0, length.value / max(1.0, start_length.value))
    for mark in marks:
        start, now = windows.rates(partial(_has, mark))
        # A longer answer holds more of everything.
        expected = Estimate(1 - (1 - start.value) ** growth, start.error * growth)
        if (now - expected).is_above(SPREAD, z):
            yield Spread(mark, start, now)


def _has(mark: Mark, text: Text) -> bool:
    return mark in text.marks


def _name(mark: Mark) -> str:
    return mark if isinstance(mark, str) else f'"{" ".join(mark)}"'


def _wins(mark: Mark, pairs: Sequence[Judged], wanted: set[Mark], intent: Intent) -> list[bool]:
    """Returns whether the only side with the mark won, except where it also had more of what is wanted."""
    wins = []
    for one in pairs:
        chosen, rejected = one.sides
        if (has_won := mark in chosen.marks) != (mark in rejected.marks):
            own, other = (chosen, rejected) if has_won else (rejected, chosen)
            has_the_length = any((own.length - other.length) * direction > 0 for direction in intent.lengths)
            if not (has_the_length or (wanted & own.marks) - other.marks):
                wins.append(has_won)
    return wins


def _is_asked_for(mark: Mark, latest: Sequence[Judged], intent: Intent) -> bool:
    """Whether the judge's rubric has it, or most of the conversations whose answers do."""
    asked = [_mentions(one.requests, mark) for one in latest if any(mark in side.marks for side in one.sides)]
    return _mentions(Requests(intent.wording), mark) or sum(asked) > len(asked) / 2


def _mentions(requests: Requests, mark: Mark) -> bool:
    if isinstance(mark, str):
        example, name = FORMATS[mark]
        return bool(example.search(requests.text) or re.search(rf"\b({name})", requests.text, re.IGNORECASE))
    return f" {' '.join(mark)} " in requests.words
