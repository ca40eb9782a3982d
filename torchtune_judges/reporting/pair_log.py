"""Builds the pair log's line for each judged prompt, and a step's metrics from its judgements."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from torchtune_judges.evaluation.metrics import EPISODE_MEASURES, mean
from torchtune_judges.judges import Judgement
from torchtune_judges.judges.protocol import Unjudged
from torchtune_judges.records import Completion
from torchtune_judges.storage.run_folder import Line, with_columns

OPTIONAL_KEYS = ("rewards", "extra")


def pair_line(step: int, judgement: Judgement) -> Line:
    """Builds a pair log line. Each list in it holds the value for `chosen`, then the one for `rejected`."""
    prompt, verdict = judgement.rollout.prompt, judgement.verdict

    def both(values: Sequence[Any]) -> list[Any]:
        return [values[index % len(values)] for index in verdict.order]  # a fork may take one sample

    completions = both(judgement.rollout.completions)
    line = {
        "step": step,
        "row": prompt.row,
        "prompt": prompt.text,
        "outcome": verdict.outcome,
        "chosen": completions[0].text,
        "rejected": completions[1].text,
        "scores": None
        if verdict.scores is None
        else [score and float(score) for score in both(verdict.scores)],
        "confidence": verdict.confidence if verdict.outcome == "pair" else None,
        "tokens": [len(completion.token_ids) for completion in completions],
        "finish_reasons": [completion.finish_reason for completion in completions],
        "conversation": prompt.messages,
    }
    if prompt.preamble:
        line["preamble"] = prompt.preamble
    if episodes := [completion.episode for completion in completions if completion.episode]:
        line["messages"] = [episode.messages for episode in episodes]
    elif prompt.open_thought:
        line["open_thought"] = prompt.open_thought
    for key in OPTIONAL_KEYS:
        if columns := getattr(verdict, key):
            line[key] = {name: both(values) for name, values in columns.items()}
    return with_columns(line, prompt.columns, (*OPTIONAL_KEYS, "open_thought", "preamble"))


def by_part(judgements: Sequence[Judgement]) -> dict[str, Sequence[Judgement]]:
    """Groups judgements by their part of a dataset mixture. Without a mixture, the result is empty."""
    parts = sorted({part for judgement in judgements if (part := judgement.rollout.prompt.part)})
    return {part: [j for j in judgements if j.rollout.prompt.part == part] for part in parts}


def step_metrics(judgements: Sequence[Judgement]) -> dict[str, float | None]:
    metrics = judging_metrics(judgements)
    for part, own in by_part(judgements).items():
        metrics |= {f"{part}/{key}": value for key, value in judging_metrics(own).items()}
    return metrics


def judging_metrics(judgements: Sequence[Judgement]) -> dict[str, float | None]:
    """Computes metrics of the verdicts and completions. Rates are None if there are no prompts."""
    judged = [judgement for judgement in judgements if not isinstance(judgement.verdict, Unjudged)]
    outcomes = [judgement.verdict.outcome for judgement in judged]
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
        "num_pairs": sum(len(judgement.pairs) for judgement in judgements),
        "tie_rate": mean([outcome == "tie" for outcome in outcomes]),
        "abstain_rate": mean([outcome == "abstain" for outcome in outcomes]),
        "identical_rate": mean([len(set(judgement.rollout.texts)) == 1 for judgement in judged]),
        "completion_tokens": mean([len(completion.token_ids) for completion in completions]),
        # A sampled token's negative log-prob is an unbiased estimate of the entropy at its position.
        "entropy": mean([-logprob for completion in completions for logprob in completion.logprobs]),
        "truncated_rate": mean([completion.finish_reason != "stop" for completion in completions]),
        **(_episode_metrics(episodes) if (episodes := [one for one in completions if one.episode]) else {}),
        **{f"rewards/{name}": mean(values) for name, values in rewards.items()},
        **{f"judge/{name}": count for name, count in flags.items()},
    }


def _episode_metrics(completions: Sequence[Completion]) -> dict[str, float | None]:
    metrics = {name: mean(map(measure, completions)) for name, measure in EPISODE_MEASURES.items()}
    for reason in ("turns", "context"):
        metrics[f"out_of_{reason}_rate"] = mean(one.finish_reason == reason for one in completions)
    return metrics
