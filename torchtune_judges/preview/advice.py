"""What to change, going by a few judged prompts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from torchtune_judges.judges import Judgement
from torchtune_judges.reporting.pair_log import by_part, judging_metrics
from torchtune_judges.reporting.ties import likely_cause, mean_rates

MANY_TIES, MANY_CUT_OFF = 0.7, 0.3


def advise(judgements: Sequence[Judgement]) -> list[str]:
    """For each part of a mixture, since one part's ties may hide behind another's pairs."""
    parts = by_part(judgements) or {"": judgements}
    return [f"{part}: {text}" if part else text for part, own in parts.items() for text in _advice(own)]


def _advice(judgements: Sequence[Judgement]) -> Iterator[str]:
    rate = mean_rates([judging_metrics(judgements)])
    constant = list(_constant_rewards(judgements))
    if (lost := rate["tie"] + rate["abstain"]) >= MANY_TIES:
        share = "All prompts" if lost == 1 else f"{lost:.0%} of prompts"
        fate = (
            "tie" if not rate["abstain"] else "get no verdict" if not rate["tie"] else "tie or get no verdict"
        )
        outcome = "nothing would be trained" if lost == 1 else "most samples would be wasted"
        yield f"{share} {fate}, so {outcome}. {' '.join(constant) or likely_cause(rate)}"
    else:
        yield from constant
    if rate["truncated"] >= MANY_CUT_OFF:
        yield (
            f"{rate['truncated']:.0%} of the samples are cut off. Raise sampling.max_new_tokens, ask for "
            "shorter answers, or set sampling.stop_strings."
        )


def _constant_rewards(judgements: Sequence[Judgement]) -> Iterator[str]:
    values: dict[str, set[float | None]] = defaultdict(set)
    for judgement in judgements:
        for name, own in judgement.verdict.rewards.items():
            values[name].update(own)
    answers = [
        answer for judgement in judgements for answer in judgement.verdict.extra.get("answer_parsed", ())
    ]
    for name, (value, *others) in values.items():
        if others:
            continue
        finding = f'The reward "{name}" gave {value} to every sample'
        if value is None:
            yield f"{finding}. Check the columns that it reads."
        elif value > 0:
            yield f"{finding}. Harder prompts would give it a say."
        elif answers and answers.count(None) > len(answers) / 2:
            yield (
                f"{finding}: {answers.count(None)} of {len(answers)} have no final answer that it can read, "
                r"such as \boxed{12}. Show the model a worked example in dataset.examples."
            )
        else:
            yield (
                f"{finding}. If that is a fail, show the model a worked example in dataset.examples, use "
                "easier prompts, or reward partial success."
            )
