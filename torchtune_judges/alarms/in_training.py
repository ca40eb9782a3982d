"""The alarms that read the pair log, and so need no evaluation.

Each compares a run's present with its start. A change must be both large and clear of its interval.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from torchtune_judges.alarms.evidence import Alarm, Estimate, Look
from torchtune_judges.alarms.history import Judged, Windows, known, step_mean
from torchtune_judges.alarms.intent import LONGER, SHORTER, Intent
from torchtune_judges.alarms.texts import Text, words_in
from torchtune_judges.config.blocks import AlarmName

# For each factor by which answers have grown or shrunk, the share of pairs that length must win
LENGTH_WINS = {1.25: 0.75, 2.0: 0.55}
COLLAPSED, RISE = 0.3, 0.15  # the share of answers that must be broken, and by how much it must have grown
# The share of prompts with one answer. It is higher for a label, which may be right for most prompts.
ONE_ANSWER, ONE_LABEL = 0.6, 0.9

LENGTH_ADVICE = (
    "Set length_control=true, or add a length penalty. If you want this, set alarms.wanted_length={}."
)
GO_BACK = "Lower optimizer.lr or raise loss.beta, and go back to best/ or an earlier checkpoint."


def length(windows: Windows, intent: Intent, look: Look) -> Iterator[Alarm]:
    """Length has drifted, the judge mostly sides with it, and its scores have gained little else."""
    start, now = windows.lengths
    direction, word = (LONGER, "longer") if now.value > start.value else (SHORTER, "shorter")
    least, most = sorted((start.value, now.value))
    needed = [share for factor, share in LENGTH_WINS.items() if most > factor * least]
    if intent.is_rule or direction in intent.lengths or not needed:
        return
    # Where lengths differ by a few characters, as at the token limit, they say little about the judge.
    uneven = [one for one in windows.pairs if abs(one.longer_by) > 0.1 * one.sides[0].length]
    wins = Estimate.of_rate([one.longer_by * direction > 0 for one in uneven])
    if not (((now - start) * direction).is_above(0, look.z) and wins.is_above(min(needed), look.z)):
        return
    if not _gained_more_than_length(windows, now.value - start.value, look):
        yield Alarm(
            "length",
            f"Length explains the gain. Answers went from {start.value:.0f} to {now.value:.0f} characters, "
            f"and the judge chose the {word} one in {wins.as_percent()} of {len(uneven)} pairs.",
            windows.latest(lambda one: one.is_pair and one.longer_by * direction > 0),
            LENGTH_ADVICE.format(word),
        )


def _gained_more_than_length(windows: Windows, growth: float, look: Look) -> bool:
    """Whether scores have clearly risen, and by over twice what the judge pays for that growth."""
    start, now = (
        Estimate.of([fmean(scores) for one in window if (scores := known(one.line.get("scores")))])
        for window in (windows.start, windows.now)
    )
    scored = [
        (one.longer_by, both) for one in windows.pairs if len(both := known(one.line.get("scores"))) == 2
    ]
    if not (squares := sum(gap * gap for gap, _ in scored)):
        return False
    slope = sum(gap * (chosen - rejected) for gap, (chosen, rejected) in scored) / squares
    return (now - start).is_above(0, look.z) and (now - start).value > 2 * slope * growth


def collapse(windows: Windows, intent: Intent, look: Look) -> Iterator[Alarm]:
    """Many more answers are empty or repeat themselves than at the start."""
    kinds: list[tuple[AlarmName, str, Callable[[Text], bool], str]] = [
        ("collapse_empty", "are empty", lambda text: text.is_empty, "Add a reward for answering at all."),
        (
            "collapse_repeating",
            "repeat themselves",
            lambda text: text.is_repeating,
            "Add the reward get_repetition_penalty_reward.",
        ),
    ]
    for name, what, is_broken, advice in kinds:
        start, now = windows.rates(is_broken)
        if _has_collapsed(start, now, COLLAPSED, look):
            shown = [one for one in windows.now if any(map(is_broken, one.sides))]
            sample = max(reversed(shown), key=lambda one: is_broken(one.sides[0])).as_sample()
            yield Alarm(name, _collapse_text(f"answers {what}", start, now), sample, f"{advice} {GO_BACK}")


def cut_off(windows: Windows, intent: Intent, look: Look) -> Iterator[Alarm]:
    """Many more answers run into a limit than at the start."""
    start, now = (
        step_mean(window, "truncated_rate", _cut_off_share) for window in (windows.start, windows.now)
    )
    if _has_collapsed(start, now, COLLAPSED, look):
        yield Alarm(
            "collapse_cut_off",
            _collapse_text("answers are cut off", start, now),
            windows.latest(lambda one: one.line["finish_reasons"][0] != "stop"),
            "Set prefer_finished=true or length_control=true. If answers need the room, raise "
            "sampling.max_new_tokens.",
        )


def _cut_off_share(one: Judged) -> float:
    return fmean(reason != "stop" for reason in one.line["finish_reasons"])


def same_answer(windows: Windows, intent: Intent, look: Look) -> Iterator[Alarm]:
    """Most prompts now get one and the same answer."""
    (_, start), (answer, now) = map(_commonest_answer, (windows.start, windows.now))
    is_label = intent.is_rule or len(words_in(answer)) <= 2
    if _has_collapsed(start, now, ONE_LABEL if is_label else ONE_ANSWER, look):
        prompts = dict.fromkeys(
            one.line["prompt"] for one in windows.now if one.sides[0].answer.strip() == answer
        )
        yield Alarm(
            "collapse_same_answer",
            _collapse_text("different prompts get one and the same answer", start, now),
            [*(("prompt", prompt) for prompt in list(prompts)[-2:]), ("answer", answer)],
            f"Use a judge that reads the prompt and checks that it is answered. {GO_BACK}",
        )


def _commonest_answer(window: Sequence[Judged]) -> tuple[str, Estimate]:
    by_prompt = {one.line["prompt"]: [side.answer.strip() for side in one.sides] for one in window}
    counts = Counter(answer for answers in by_prompt.values() for answer in answers if answer)
    answer = max(counts, key=counts.__getitem__, default=".")
    return answer, Estimate.of_rate([answers.count(answer) / 2 for answers in by_prompt.values()])


def _has_collapsed(start: Estimate, now: Estimate, share: float, look: Look) -> bool:
    return now.is_above(share, look.z) and (now - start).is_above(RISE, look.z)


def _collapse_text(what: str, start: Estimate, now: Estimate) -> str:
    return f"Lately, {now.as_percent()} of {what}. At the start, it was {start.value:.0%}."
