"""A line per judged prompt, and the metrics that a step's lines add up to."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from torchtune_judges.judges import Judgement
from torchtune_judges.reporting.statistics import mean
from torchtune_judges.run_folder import Line

OPTIONAL_KEYS = ("rewards", "extra")


def pair_line(step: int, judgement: Judgement) -> Line:
    """Each list in the line holds the value for `chosen`, then the one for `rejected`."""
    prompt, verdict = judgement.rollout.prompt, judgement.verdict

    def both(values: Sequence[Any]) -> list[Any]:
        return [values[index] for index in judgement.order]

    completions = both(judgement.rollout.completions)
    line = {
        "step": step,
        "row": prompt.row,
        "prompt": prompt.text,
        "outcome": verdict.outcome,
        "chosen": judgement.chosen.text,
        "rejected": judgement.rejected.text,
        "scores": None if verdict.scores is None else [float(score) for score in both(verdict.scores)],
        "confidence": verdict.confidence if verdict.outcome == "pair" else None,
        "tokens": [len(completion.token_ids) for completion in completions],
        "finish_reasons": [completion.finish_reason for completion in completions],
        "conversation": prompt.messages,
    }
    for key in OPTIONAL_KEYS:
        if columns := getattr(verdict, key):
            line[key] = {name: both(values) for name, values in columns.items()}
    for name, value in prompt.columns.items():
        key = name
        while key in line or key in OPTIONAL_KEYS or (key != name and key in prompt.columns):
            key = f"row_{key}"
        line[key] = value
    return line


def judging_metrics(judgements: Sequence[Judgement]) -> dict[str, float | None]:
    """Rates are per prompt or per completion, and null where a step had no prompt."""
    outcomes = [judgement.verdict.outcome for judgement in judgements]
    completions = [completion for judgement in judgements for completion in judgement.rollout.completions]
    rewards: dict[str, list[float]] = defaultdict(list)
    flags: Counter[str] = Counter()
    for judgement in judgements:
        for name, values in judgement.verdict.rewards.items():
            rewards[name] += [value for value in values if value is not None]
        for name, cells in judgement.verdict.extra.items():
            if any(isinstance(cell, bool) for cell in cells):
                flags[name] += sum(cell is True for cell in cells)
    return {
        "num_prompts": len(judgements),
        "num_pairs": outcomes.count("pair"),
        "tie_rate": mean([outcome == "tie" for outcome in outcomes]),
        "abstain_rate": mean([outcome == "abstain" for outcome in outcomes]),
        "identical_rate": mean([len(set(judgement.rollout.texts)) == 1 for judgement in judgements]),
        "completion_tokens": mean([len(completion.token_ids) for completion in completions]),
        "truncated_rate": mean([completion.finish_reason == "length" for completion in completions]),
        **{f"rewards/{name}": mean(values) for name, values in rewards.items()},
        **{f"judge/{name}": count for name, count in flags.items()},
    }
