"""`torchtune-judges audit`: the figures, and their two printed forms."""

import json
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from torchtune_judges.audit.pairs import AuditConfig, read_pairs
from torchtune_judges.components import Block
from torchtune_judges.config import parse_config
from torchtune_judges.config.reading import read_config
from torchtune_judges.errors import InputError
from torchtune_judges.judges import BatchJudge, Verdict, build_judge, required_columns
from torchtune_judges.judges.both_orders import judge_both_orders, share_of_first
from torchtune_judges.records import Rollout
from torchtune_judges.reporting.statistics import mean, wilson_interval
from torchtune_judges.terminal import logging_to_stderr

CHUNK = 32


@dataclass(frozen=True, kw_only=True)
class _Keys:
    judge: Block
    audit: AuditConfig = field(default_factory=AuditConfig)


def audit(judge: BatchJudge, pairs: Sequence[Rollout]) -> dict[str, Any]:
    """Judges each pair, whose first completion is the better one, in both orders."""
    start, verdicts = time.perf_counter(), []
    for first in tqdm(range(0, len(pairs), CHUNK), "Judging", unit="batch", disable=None):
        verdicts += judge_both_orders(judge, pairs[first : first + CHUNK])
    seconds = time.perf_counter() - start

    shares = [share_of_first(*both) for both in verdicts]
    answered = [
        (p, both, share) for p, both, share in zip(pairs, verdicts, shares, strict=True) if share is not None
    ]
    low, high = wilson_interval([share for _, _, share in answered])
    outcomes = [verdict.outcome for both in verdicts for verdict in both]
    longer = [_first_is_longer(pair) for pair in pairs]
    return {
        "num_pairs": len(pairs),
        "accuracy": mean(shares),
        "accuracy_low": low,
        "accuracy_high": high,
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
        "pairs_per_second": len(pairs) / seconds,
    }


def _first_is_longer(pair: Rollout) -> bool | None:
    first, second = map(len, pair.texts)
    return None if first == second else first > second


def _flips(straight: Verdict, swapped: Verdict) -> bool:
    return straight.winner != (None if swapped.winner is None else 1 - swapped.winner)


def _flips_inside(verdict: Verdict) -> bool | None:
    """An LLM judge cancels its model's position bias, but logs what the model said in each order."""
    first, second = verdict.extra.get("wins_as_first", (None, None))
    return None if first is None or second is None else (first - 0.5) * (second - 0.5) > 0


def describe(result: dict[str, Any]) -> str:
    def share(key: str) -> str:
        return "n/a" if result[key] is None else f"{result[key]:.1%}"

    rows = {
        "pairs": f"{result['num_pairs']} ({result['num_skipped']} more prefer neither text)",
        "accuracy": f"{share('accuracy')} (95% interval {share('accuracy_low')} to {share('accuracy_high')})",
        "ties": share("tie_rate"),
        "abstentions": share("abstain_rate"),
        "flips with the order": share("flip_rate"),
        "its model, asked once, flips": share("single_order_flip_rate"),
        "the longer text wins": f"{share('judge_longer_rate')} (by the labels: {share('label_longer_rate')})",
        "pairs per second": f"{result['pairs_per_second']:.1f}",
    }
    return "\n".join(f"{name:<30}{value}" for name, value in rows.items() if value != "n/a")


def run_audit(config: str, source: str, overrides: list[str], as_json: bool) -> None:
    raw = read_config(["--config", config, *overrides])
    known = {"judge", "audit", *read_config(["--config", config])}
    for override in overrides:
        if (section := override.lstrip("~").split("=")[0].split(".")[0]) not in known:
            raise InputError(f"{section}: unknown key. An audit reads the judge and audit blocks.")
    cfg = parse_config(raw, _Keys, ignore_others=True)
    if cfg.audit.labels and len(set(cfg.audit.labels)) != 2:
        raise InputError(
            f"audit.labels: expected two labels, the first's and the second's, got {cfg.audit.labels}."
        )
    with redirect_stdout(sys.stderr), logging_to_stderr():  # a judge's own prints must not spoil the JSON
        judge = build_judge(cfg.judge)
        pairs, skipped = read_pairs(source, cfg.audit, required_columns(judge))
        result = audit(judge, pairs) | {"num_skipped": skipped}
    print(json.dumps(result, indent=2) if as_json else describe(result))
