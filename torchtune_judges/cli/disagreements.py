"""`audit --disagreements`: writes the labelled pairs that a judge got wrong, with its reasons."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path

from torchtune_judges.errors import InputError
from torchtune_judges.judges import Verdict
from torchtune_judges.judges.pairs import share_of_first
from torchtune_judges.records import Rollout
from torchtune_judges.storage.run_folder import Line, as_stored, with_columns, write_lines

CHECKSUM = "checksum"  # tells our own lines from those that the user has edited


def check_replaceable(path: Path) -> None:
    """Refuses to replace anything but an earlier audit's file as it was written."""
    try:
        lines = map(json.loads, path.read_bytes().splitlines() if path.exists() else [])
        is_own = all(line.pop(CHECKSUM) == _checksum(line) for line in lines)
    except (ValueError, LookupError, TypeError, AttributeError, OSError):
        is_own = False
    if not is_own:
        raise InputError(
            f"--disagreements: {path} is not as an audit wrote it. Move it, or name another file."
        )


def write_disagreements(
    path: Path, pairs: Sequence[Rollout], verdicts: Sequence[tuple[Verdict, Verdict]]
) -> int:
    """Writes the judge's surest mistakes first, and returns how many there are. `chosen` is the label's."""
    wrong = [
        _line(pair, both[0])
        for pair, both in zip(pairs, verdicts, strict=True)
        if (share := share_of_first(*both)) is not None and share < 0.5
    ]
    wrong.sort(key=lambda line: line["scores"][0] - line["scores"][1] if line["scores"] else 0)
    check_replaceable(path)
    write_lines(path, [line | {CHECKSUM: _checksum(line)} for line in wrong], mode="w")
    return len(wrong)


def _line(pair: Rollout, verdict: Verdict) -> Line:
    line = {
        "origin": pair.prompt.origin,
        "prompt": pair.prompt.content,
        "chosen": pair.texts[0],
        "rejected": pair.texts[1],
        "scores": verdict.scores,
        "rewards": dict(verdict.rewards),
        "extra": dict(verdict.extra),
    }
    return json.loads(as_stored(with_columns(line, pair.prompt.columns, reserved=(CHECKSUM,))))


def _checksum(line: Line) -> str:
    return f"{zlib.crc32(json.dumps(line).encode()):08x}"
