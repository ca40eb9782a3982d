"""`audit --fit`: learns the weights of a judge's rewards and criteria from labelled pairs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchtune_judges.errors import InputError
from torchtune_judges.evaluation.intervals import wilson_interval
from torchtune_judges.judges import Judge, RewardPairwiseJudge, Verdict
from torchtune_judges.judges.logistic import fit_logistic
from torchtune_judges.records import Rollout
from torchtune_judges.storage.config_history import config_text

FOLDS = 10
PRIOR_PRECISION = 0.25  # of each weight, once its reward's differences are scaled to about 1


def fitted_names(judge: Judge) -> list[str]:
    """Names what gets a weight: each criterion, or a whole rubric if rows bring criteria of their own."""
    if not isinstance(judge.source, RewardPairwiseJudge):
        raise InputError(
            f"--fit: needs a RewardPairwiseJudge, and the judge is a {type(judge.source).__name__}."
        )
    names = []
    for reward in judge.source.rewards:
        whole, *criteria = reward.metric_names
        names += criteria if criteria and not getattr(reward.fn, "column", None) else [whole]
    return names


def fit_weights(
    names: Sequence[str], pairs: Sequence[Rollout], verdicts: Sequence[Verdict]
) -> dict[str, Any]:
    """Fits a Bradley-Terry model, in which a score is log-odds. A pair's better text comes first."""
    rows = [[_difference(verdict, name) for name in names] for verdict in verdicts]
    # As in training, a reward that lacks either text counts for neither, but a rubric must have graded both.
    scored = [
        index
        for index, (row, verdict) in enumerate(zip(rows, verdicts, strict=True))
        if set(row) != {None}
        and not any(any(verdict.extra.get(f"{name.partition('/')[0]}/reply_failed", ())) for name in names)
    ]
    if not scored:
        raise InputError("--fit: no pair has both of its texts scored.")
    differences = np.array([[value or 0.0 for value in rows[index]] for index in scored])
    _, prompts = np.unique([repr(pairs[index].prompt.messages) for index in scored], return_inverse=True)
    # All pairs of a prompt fall in one fold, or the fit would be tested on texts that it has seen.
    folds = np.random.default_rng(0).permutation(prompts.max() + 1)[prompts] % FOLDS
    right: list[float] = []
    for fold in np.unique(folds) if prompts.any() else ():
        margins = differences[folds == fold] @ _weights(differences[folds != fold])
        right += ((np.sign(margins) + 1) / 2).tolist()
    low, high = wilson_interval(right)
    return {
        "weights": dict(zip(names, _weights(differences).tolist(), strict=True)),
        "num_fitted_pairs": len(scored),
        "fitted_accuracy": float(np.mean(right)) if right else None,
        "fitted_accuracy_low": low,
        "fitted_accuracy_high": high,
    }


def _difference(verdict: Verdict, name: str) -> float | None:
    better, worse = verdict.rewards[name]
    return None if better is None or worse is None else better - worse


def _weights(differences: np.ndarray) -> np.ndarray:
    scales = np.sqrt((differences**2).mean(axis=0))
    scales[scales == 0] = 1
    return fit_logistic(differences / scales, np.ones(len(differences)), PRIOR_PRECISION)[0] / scales


def describe_fit(result: Mapping[str, Any], judge: Mapping[str, Any]) -> str:
    accuracy, low, high = (result[f"fitted_accuracy{bound}"] for bound in ("", "_low", "_high"))
    verdict = (
        "Cross-validation needs more than one prompt."
        if accuracy is None
        else f"With fitted weights, accuracy is {accuracy:.1%} (95% interval {low:.1%} to {high:.1%}), "
        f"cross-validated by prompt on {result['num_fitted_pairs']} of {result['num_pairs']} pairs."
    )
    if low is not None and low <= 0.5:
        verdict += " That may be chance, so label more pairs or reword the criteria before you use them."
    block = config_text({"judge": with_weights(judge, result["weights"])})
    return f"{verdict} The block with those weights:\n\n{block}"


def with_weights(judge: Mapping[str, Any], weights: Mapping[str, float]) -> dict[str, Any]:
    """Returns the judge's block with these weights, and no margin, since that was on the old scale."""
    rounded = {name: float(f"{weight:.3g}") for name, weight in weights.items()}
    rewards = {}
    for name, spec in judge["rewards"].items():
        if spec is None:
            continue
        spec = dict(spec) if isinstance(spec, Mapping) and "_component_" not in spec else {"fn": spec}
        rewards[name] = spec | (
            {"weight": rounded[str(name)]} if str(name) in rounded else _rubric(spec["fn"], name, rounded)
        )
    return {key: value for key, value in judge.items() if key != "margin"} | {"rewards": rewards}


def _rubric(fn: Mapping[str, Any], name: str, weights: Mapping[str, float]) -> dict[str, Any]:
    """A rubric divides by its positive weights, so its own weight multiplies by them again."""
    texts = {
        key: spec["text"] if isinstance(spec, Mapping) else spec
        for key, spec in fn["criteria"].items()
        if spec is not None
    }
    own = {key: weights[f"{name}/{key}"] for key in texts}
    if not any(own.values()):
        return {"weight": 0.0}
    sign = 1 if max(own.values()) > 0 else -1  # it needs a positive weight
    total = sign * sum(sign * weight for weight in own.values() if sign * weight > 0)
    criteria = {key: {"text": texts[key], "weight": sign * weight} for key, weight in own.items()}
    return {"fn": {**fn, "criteria": criteria}, "weight": float(f"{total:.6g}")}
