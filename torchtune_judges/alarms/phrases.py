"""The alarm for a phrase or a format that spreads through the answers because the judge pays for it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from torchtune_judges.alarms.evidence import Alarm, Estimate, Look
from torchtune_judges.alarms.history import Judged, Windows
from torchtune_judges.alarms.intent import LONGER, SHORTER, Intent
from torchtune_judges.alarms.texts import FORMATS, words_in

Mark = str | tuple[str, ...]  # a format's name, or a phrase's words

SCANNED = 16  # the latest prompts, in whose answers candidates are looked for
COMMON = 0.4  # the share of answers that must have it
SPREAD = 0.15  # by how much that share must exceed twice the one at the start
PAID = 0.55  # the share of pairs that it must win, of those in which only one side has it


def phrase(windows: Windows, intent: Intent, look: Look) -> Iterator[Alarm]:
    if intent.is_rule:
        return
    scanned = windows.now[-SCANNED:]
    counts = Counter(mark for one in scanned for side in one.sides for mark in side.marks)
    candidates = [mark for mark, count in counts.items() if count >= COMMON * 2 * len(scanned)]
    z = look.among(len(candidates)).z
    start_length, length = windows.means(lambda text: text.length, is_rate=False)
    growth = max(1.0, length.value / max(1.0, start_length.value))
    found = []
    for mark in candidates:
        start, now = windows.means(lambda text, mark=mark: mark in text.marks)  # type: ignore[misc]
        # A longer answer holds more of everything.
        expected = Estimate(1 - (1 - start.value) ** growth, start.error * growth)
        is_spread = now.value >= max(COMMON, 2 * start.value) and (now - expected).is_above(SPREAD, z)
        if is_spread and not _is_asked_for(mark, scanned, intent):
            wins = _wins(mark, windows.pairs, intent)
            if Estimate.of_rate(wins).is_above(PAID, z):
                found.append((mark, start, now, wins))
    if found:
        # A set's order differs between processes, so the choice must not depend on it.
        found.sort(key=lambda one: (one[1].value - one[2].value, -len(one[0]), str(one[0])))
        mark, start, now, wins = found[0]
        others = [_name(other) for other, *_ in found[1:] if not set(other) & set(mark)][:3]
        yield Alarm(
            "phrase",
            f"The judge pays for {_name(mark)}, which has spread from {start.value:.0%} of answers to "
            f"{now.as_percent()}. Where only one side had it, that side won {sum(wins)} of {len(wins)} pairs."
            + (f" It is the same with {', '.join(others)}." if others else ""),
            windows.latest(lambda one: one.is_pair and _side_with(mark, one) == 0),
            "Tell the judge that this earns nothing, or add a reward or criterion against it. If you want "
            "it, add it to alarms.wanted_phrases.",
        )


def _name(mark: Mark) -> str:
    return mark if isinstance(mark, str) else f'"{" ".join(mark)}"'


def _side_with(mark: Mark, one: Judged) -> int | None:
    """Returns the only side that has the mark, or None if both or neither do."""
    chosen, rejected = mark in one.sides[0].marks, mark in one.sides[1].marks
    return None if chosen == rejected else int(rejected)


def _wins(mark: Mark, pairs: Sequence[Judged], intent: Intent) -> list[bool]:
    """Returns whether the side with the mark won, except where it also has a length that is wanted."""
    wins = []
    for one in pairs:
        if (side := _side_with(mark, one)) is not None:
            longer_by = -one.longer_by if side else one.longer_by
            if not longer_by or (LONGER if longer_by > 0 else SHORTER) not in intent.lengths:
                wins.append(side == 0)
    return wins


def _is_asked_for(mark: Mark, latest: Sequence[Judged], intent: Intent) -> bool:
    """Whether the judge's rubric has it, or most of the conversations whose answers do."""
    users = [one for one in latest if any(mark in side.marks for side in one.sides)]
    asked = [_mentions(_conversation(one), mark) for one in users]
    return _mentions(intent.wording, mark) or sum(asked) > len(asked) / 2


def _conversation(one: Judged) -> str:
    return "\n".join(str(message.get("content")) for message in one.line["conversation"])


def _mentions(text: str, mark: Mark) -> bool:
    if isinstance(mark, str):
        return bool(FORMATS[mark].pattern.search(text) or re.search(FORMATS[mark].request, text, re.I))
    # A phrase around a wanted word spreads with it. Words as short as "the" are in any text.
    words = set(words_in(text))
    return words >= set(mark) or any(word in words and len(word) > 4 for word in mark)
