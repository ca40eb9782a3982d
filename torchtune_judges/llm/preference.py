"""Reads which of two responses a model prefers, from its reply. An unclear reply gives no verdict."""

import re

from torchtune_judges.llm.prose import (
    DOUBT,
    LIST_ITEM,
    LONGEST_STATEMENT,
    PLAIN,
    RETRACTION,
    SENTENCE_END,
    json_values,
    own_lines,
    without_code,
    words,
)

FIRST_WINS = {"a": 1.0, "b": 0.0, "tie": 0.5}

# These patterns match a sentence once it is reduced to its lower-case words.
LABEL = r"(?:(?:response|assistant|option|candidate) )?(?P<label>a|b|tie)"
KEY = r"(?:verdict|winner|choice|decision|preference|judge?ment|conclusion|preferred|better|best)"
KEYS = rf"(?:(?:here is|the|my|final|overall|{KEY}) )*{KEY}(?: (?:one|response|answer))?"
LEAD_IN = r"(?:so|thus|hence|therefore|overall|ultimately|on balance|in (?:conclusion|summary))"
I_THINK = r"i (?:would |d )?(?:think|believe|say)(?: that)?"
PICKS = r"i (?:would |d |will |ll )?(?:prefer|choose|pick|select|recommend|say|go with)"
BETTER = r"(?:better|best|winner|preferred|superior|stronger|more (?:accurate|correct|helpful)(?: and \w+)?)"
WINS = (
    rf"(?:wins|(?:is|as) (?:the |clear |clearly |slightly |much )*{BETTER}"
    r"(?: one| response| choice| answer| option)?(?: than (?:response )?[ab])?)"
)
BARE = re.compile(LABEL)
CHOSEN = re.compile(
    rf"(?:{LEAD_IN} )*(?:{KEYS}(?: is)?|{PICKS}|{I_THINK}|it i?s|{LEAD_IN}) "
    rf"(?:a (?=tie))?{LABEL}(?: {WINS})?(?: overall)?"
)
PRAISED = re.compile(rf"{LABEL} {WINS}(?: overall)?")
# This may be about a multiple-choice prompt, so it must have its line to itself.
ANSWERED = re.compile(rf"(?:{LEAD_IN} )*(?:the |my )?(?:final )?answer(?: is)? {LABEL}")
BEFORE_MARK = re.compile(rf"\b(?:{LEAD_IN}|(?:{KEYS}|answer)(?: is)?|{PICKS}|{WINS})$")
# Too loose to give a verdict, but enough to cast doubt on one
LEANING = re.compile(
    rf"\b(?P<label>a|b) (?:wins|(?:is|was|seems|should) (?:(?!not )\w+ ){{0,3}}?"
    rf"(?:win|right|correct|{BETTER}))\b"
    r"|\b(?:prefer|choose|pick|go with|winner|verdict|goes to) (?:is )?(?:response )?(?P<named>a|b)\b"
)

MARKED = re.compile(
    r"(?:\[\[|\\boxed\{(?:\\text\w*\{)?|<(?:answer|verdict|winner|choice)>)"
    r"\s*(?:response )?(a|b|tie)(?:>+[ab])?\s*"
    r"(?:\]\]|\}+|</\w+>)",
    re.IGNORECASE,
)
REASON = re.compile(
    r"(?:,? (?:because|since|as it|due to)|, as)\b(?!.*\b(?:but|however|yet|although)\b).*", re.IGNORECASE
)
GROUNDS = re.compile(
    r"^\W*(?:based on|given|considering|after|since|because|while|although)\b.*,|^.*, (?=so\b)", re.IGNORECASE
)
NAMES_A_LOSER = re.compile(r"\b(?:worse|worst|loser|weaker|rejected|inferior)\W*$", re.IGNORECASE)
FIRST_SENTENCE_END = re.compile(rf"{SENTENCE_END.pattern}|(?<=^[AB]\))\s|(?<=^[AB]) [-(]")


def read_preference(answer: str, is_truncated: bool = False) -> float | None:
    """Returns 1 for A, 0 for B and 0.5 for a tie. All the statements that count as a verdict must agree.

    >>> read_preference("**Response A:**\\nFine.\\n**Response B:**\\nBetter.\\nOverall, I prefer B.")
    0.0
    """
    verdicts = _verdicts(answer, is_truncated)
    return FIRST_WINS[verdicts.pop()] if len(verdicts) == 1 else None


def _verdicts(answer: str, is_truncated: bool) -> set[str]:
    """Returns each label that the reply gives as its verdict, or leans towards without a clear last word."""
    prose = without_code(answer)
    prose = MARKED.sub(lambda marked: f"[[{marked[1]}]]", prose)  # tags may span lines
    if in_json := _in_json(prose):
        return set(in_json)
    lines = _lines(prose)
    is_retracted = RETRACTION.search(prose) is not None
    if is_truncated:
        lines = lines[:-1] or lines  # the "A" at the end may be the start of "A good answer"
    if not lines:
        return set()
    stated = {_opening(lines, is_truncated), *map(_headed_as_final, lines)}
    last_word, closing = (None, None) if is_truncated else _closing(lines)
    if last_word and len(lines) > 1 and _label(lines[-1], BARE):
        stated.add(_label(lines[0], BARE))  # two lone labels are headings, or a change of mind
    labels = {label for label in (*stated, last_word, closing) if label}
    if last_word is None and is_retracted:
        return set()
    if last_word is None and labels:
        sentences = (words(one) for line in lines for one in SENTENCE_END.split(line))
        labels |= {found["label"] or found["named"] for one in sentences for found in LEANING.finditer(one)}
    return labels


def _lines(prose: str) -> list[str]:
    """Returns the lines that are no block quotes. One below "Verdict" or "Worse" is joined to it."""
    lines: list[str] = []
    for line in own_lines(prose):
        above = lines[-1] if lines and len(lines[-1]) < LONGEST_STATEMENT else ""
        if re.fullmatch(f"{KEYS}(?: is)?", words(above)) or NAMES_A_LOSER.search(above):
            line = f"{lines.pop()} {line}"
        lines.append(line)
    return lines


def _opening(lines: list[str], is_truncated: bool) -> str | None:
    """Reads a verdict that comes before its reasons. A lone label may instead be a heading."""
    sentence = FIRST_SENTENCE_END.split(lines[0])[0]
    if (label := _label(sentence, BARE)) is None:
        return _label(sentence, CHOSEN, PRAISED) or _label(lines[0], ANSWERED)
    is_alone, is_named = sentence == lines[0], len(words(sentence).split()) == 2
    other = "B" if label == "a" else "A"
    second_heading = rf"^\W*\w+ {other}\b" if is_named else rf"^\W*{other}(?:\**[.:)]|\** [-(]|\W*$)"
    is_heading = (
        ":" in sentence or sentence.startswith("#") or any(re.match(second_heading, one) for one in lines[1:])
    )
    return None if is_heading or (is_truncated and (is_named or not is_alone)) else label


def _headed_as_final(line: str) -> str | None:
    """Reads a line such as "Verdict: A" anywhere. "Winner: A" may be about one criterion."""
    sentence = SENTENCE_END.split(line)[0]
    is_final = re.match(r"\W*(?:my )?(?:final|overall \w+\W*:|verdict)", sentence, re.IGNORECASE)
    return _label(sentence, CHOSEN) if is_final else None


def _closing(lines: list[str]) -> tuple[str | None, str | None]:
    """Reads the last sentence: as a last word that outweighs the analysis, and as a mere claim."""
    *earlier, line = lines
    sentence = SENTENCE_END.split(line)[-1]
    ends_a_list = earlier and (LIST_ITEM.match(line) or (_label(earlier[-1], BARE) and _label(line, BARE)))
    if (ends_a_list and not _headed_as_final(line)) or sentence.rstrip("* ").endswith(":"):
        return None, None
    chosen = _label(sentence, CHOSEN)
    is_partial = re.match(r"\W*winner", sentence, re.IGNORECASE)
    last_word = _label(line, BARE) or _marked(sentence) or (None if is_partial else chosen)
    return last_word, chosen or _label(sentence, PRAISED) or _label(line, ANSWERED)


def _marked(sentence: str) -> str | None:
    """Reads the end of "B leaves out a step, so my verdict is [[A]]"."""
    before, *rest = MARKED.split(sentence[-LONGEST_STATEMENT:])
    is_at_end = len(rest) == 2 and not rest[1].strip(" .!*$")
    is_own = not words(before) or (BEFORE_MARK.search(words(before)) and not DOUBT.search(before))
    return rest[0].lower() if is_at_end and is_own and PLAIN.fullmatch(before[-9:]) else None


def _in_json(prose: str) -> list[str]:
    """Reads an object that ends the reply, such as {"reason": "...", "winner": "A"}."""
    texts = (value for value in json_values(prose, f"{KEYS}|answer") if isinstance(value, str))
    return [label for text in texts if (label := _label(text, BARE, PRAISED))]


def _label(sentence: str, *patterns: re.Pattern[str]) -> str | None:
    """Matches a whole sentence, less a clause that gives its grounds or its reason."""
    claim = REASON.sub("", sentence[: 3 * LONGEST_STATEMENT])
    claim = claim if DOUBT.search(claim) else GROUNDS.sub("", claim)
    if len(claim) > LONGEST_STATEMENT or not PLAIN.fullmatch(claim):
        return None
    matches = (pattern.fullmatch(words(claim)) for pattern in patterns)
    return next((match["label"] for match in matches if match), None)
