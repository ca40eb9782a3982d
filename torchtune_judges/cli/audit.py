"""`torchtune-judges audit`: tests a judge on labelled pairs, before a run is spent on it."""

import json
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import Field
from tqdm import tqdm

from torchtune_judges.cli.disagreements import check_replaceable, write_disagreements
from torchtune_judges.cli.fit import describe_fit, fit_weights, fitted_names
from torchtune_judges.config import parse_config
from torchtune_judges.config.components import Block
from torchtune_judges.config.loading import read_config
from torchtune_judges.config.settings import Settings
from torchtune_judges.data.labelled_pairs import PairColumns, read_pairs
from torchtune_judges.errors import InputError, logging_to_stderr, printable
from torchtune_judges.evaluation.intervals import wilson_interval
from torchtune_judges.evaluation.metrics import mean
from torchtune_judges.hosted.cache import FILE_NAME
from torchtune_judges.hosted.meter import sharing
from torchtune_judges.hosted.usage import describe_usage
from torchtune_judges.judges import Judge, Verdict, build_judge
from torchtune_judges.judges.adapter import judge_both_orders
from torchtune_judges.judges.learned import recall_teaching, warn_of_seen_prompts
from torchtune_judges.judges.pairs import share_of_first
from torchtune_judges.judges.state import meters_of
from torchtune_judges.records import Rollout
from torchtune_judges.redaction import redact_all
from torchtune_judges.storage.run_folder import RunFolder

CHUNK = 32


class AuditConfig(PairColumns):
    tokenizer: str | None = None


class _Keys(Settings):
    judge: Block
    output_dir: str | None = None
    audit: AuditConfig = Field(default_factory=AuditConfig)


def judge_pairs(judge: Judge, pairs: Sequence[Rollout]) -> list[tuple[Verdict, Verdict]]:
    """Judges each pair, whose first completion is the better one, in both orders."""
    starts = tqdm(range(0, len(pairs), CHUNK), "Judging", unit="batch", disable=None)
    return [both for start in starts for both in judge_both_orders(judge, pairs[start : start + CHUNK])]


def audit_metrics(pairs: Sequence[Rollout], verdicts: Sequence[tuple[Verdict, Verdict]]) -> dict[str, Any]:
    shares = [share_of_first(*both) for both in verdicts]
    answered = [
        (p, both, share) for p, both, share in zip(pairs, verdicts, shares, strict=True) if share is not None
    ]
    low, high = wilson_interval([share for _, _, share in answered])
    outcomes = [verdict.outcome for both in verdicts for verdict in both]
    longer = [_first_is_longer(pair) for pair in pairs]
    by_length = fmean(0.5 if is_longer is None else is_longer for is_longer in longer)
    return {
        "num_pairs": len(pairs),
        "accuracy": mean(shares),
        "accuracy_low": low,
        "accuracy_high": high,
        "length_baseline_accuracy": max(by_length, 1 - by_length),
        "tie_rate": mean(outcome == "tie" for outcome in outcomes),
        "abstain_rate": mean(outcome == "abstain" for outcome in outcomes),
        "flip_rate": mean(_flips(*both) for _, both, _ in answered),
        "single_order_flip_rate": mean(_flips_inside(both[0]) for _, both, _ in answered),
        "judge_longer_rate": mean(
            (verdict.winner == place) == is_longer
            for both, is_longer in zip(verdicts, longer, strict=True)
            for place, verdict in enumerate(both)
            if verdict.winner is not None and is_longer is not None
        ),
        "label_longer_rate": mean(longer),
    }


def _first_is_longer(pair: Rollout) -> bool | None:
    first, second = map(len, pair.texts)
    return None if first == second else first > second


def _flips(straight: Verdict, swapped: Verdict) -> bool:
    return straight.winner != (None if swapped.winner is None else 1 - swapped.winner)


def _flips_inside(verdict: Verdict) -> bool | None:
    """Whether an LLM judge's model flipped with the order. The judge cancels that bias, but logs it."""
    first, second = verdict.extra.get("wins_as_first", (None, None))
    return None if first is None or second is None else (first - 0.5) * (second - 0.5) > 0


def describe(result: dict[str, Any]) -> str:
    def percent(key: str) -> str:
        return "n/a" if result[key] is None else f"{result[key]:.1%}"

    low, high, by_labels = map(percent, ("accuracy_low", "accuracy_high", "label_longer_rate"))
    side = "shorter" if (result["label_longer_rate"] or 0) < 0.5 else "longer"
    rows = {
        "pairs": f"{result['num_pairs']} ({result['num_skipped']} more prefer neither text)",
        "accuracy": f"{percent('accuracy')} (95% interval {low} to {high})",
        "length alone would score": f"{percent('length_baseline_accuracy')} (the {side} text wins)",
        "ties": percent("tie_rate"),
        "abstentions": percent("abstain_rate"),
        "flips with the order": percent("flip_rate"),
        "its model, asked once, flips": percent("single_order_flip_rate"),
        "the longer text wins": f"{percent('judge_longer_rate')} (by the labels: {by_labels})",
        "pairs per second": f"{result['pairs_per_second']:.1f}",
        "hosted models answered": describe_usage(result) if "judge/requests" in result else "n/a",
    }
    return "\n".join(f"{name:<30}{value}" for name, value in rows.items() if value != "n/a")


def _read_keys(config: str, overrides: list[str]) -> _Keys:
    raw = read_config(["--config", config, *overrides])
    known = {"judge", "audit", "output_dir", *read_config(["--config", config])}
    for override in overrides:
        if (section := override.lstrip("~").split("=")[0].split(".")[0]) not in known:
            raise InputError(f"{section}: unknown key. An audit reads the judge and audit blocks.")
    return parse_config(raw, _Keys, ignore_others=True)


def _with_token_ids(pairs: Sequence[Rollout], name: str) -> list[Rollout]:
    from torchtune_judges.models.tokenizer import HuggingFaceTokenizer  # it loads torch

    encode = HuggingFaceTokenizer(name).encode
    return [
        replace(pair, completions=tuple(replace(one, token_ids=encode(one.text)) for one in pair.completions))
        for pair in pairs
    ]


def run_audit(
    config: str, source: str, overrides: list[str], as_json: bool, disagreements: Path | None, fit: bool
) -> None:
    cfg = _read_keys(config, overrides)
    if disagreements is not None:
        check_replaceable(disagreements)
    with redirect_stdout(sys.stderr), logging_to_stderr():  # a judge's own prints must not spoil the JSON
        judge = build_judge(cfg.judge)
        if "torch" in sys.modules:  # the judge has a model of its own
            from torchtune_judges.processes.cpu import tune_for_cpu

            tune_for_cpu()
        names = fitted_names(judge) if fit else []
        pairs, skipped = read_pairs(source, cfg.audit, "audit", judge.required_columns)
        pairs = _with_token_ids(pairs, cfg.audit.tokenizer) if cfg.audit.tokenizer else pairs
        meters = meters_of(judge)
        folder = Path(cfg.output_dir).expanduser() if cfg.output_dir else Path(config).parent
        recall_teaching([judge], RunFolder(folder).teacher_labels)
        warn_of_seen_prompts([judge], [pair.prompt for pair in pairs], "audited")
        start = time.perf_counter()
        with sharing([meters], folder / FILE_NAME) as budget:
            verdicts = judge_pairs(judge, pairs)
        speed = len(pairs) / (time.perf_counter() - start)
    result = audit_metrics(pairs, verdicts) | {"pairs_per_second": speed, "num_skipped": skipped}
    if meters:
        result |= budget.paid.as_metrics(any(meter.price for meter in meters))
    text = describe(result)
    if disagreements is not None:
        result["num_disagreements"] = wrong = write_disagreements(disagreements, pairs, verdicts)
        text += f"\n\nThe {wrong} pairs that the judge got wrong are in {disagreements}"
    if fit:
        result |= fit_weights(names, pairs, [straight for straight, _ in verdicts])
        text += f"\n\n{describe_fit(result, cfg.judge)}"
    print(json.dumps(redact_all(result), indent=2) if as_json else printable(text))
