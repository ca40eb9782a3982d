"""Each loss against its paper's formula, written out for one pair in plain floats."""

import math

import pytest
import torch

from torchtune_judges.errors import InputError
from torchtune_judges.losses import ScoredPairs, build_loss

# Per pair: the policy's log-probs of chosen and rejected, the reference's, the lengths, and the confidence.
PAIRS = [(-5.0, -9.0, -6.0, -7.0, 3, 7, 0.8), (-12.0, -2.5, -10.0, -3.0, 9, 2, 0.55)]


def log_sigmoid(x):
    return -math.log1p(math.exp(-x))


def soft(x, label):
    return -label * log_sigmoid(x) - (1 - label) * log_sigmoid(-x)


OURS, TORCHTUNE = "torchtune_judges.losses.", "torchtune.rlhf.loss."
FORMULAS = [
    (
        TORCHTUNE + "DPOLoss",
        {"beta": 0.3},
        lambda w, x, rw, rx, nw, nx, p: -log_sigmoid(0.3 * (w - rw - x + rx)),
    ),
    (
        TORCHTUNE + "RSOLoss",
        {"gamma": 0.5},
        lambda w, x, rw, rx, nw, nx, p: max(0, 1 - 0.5 * (w - rw - x + rx)),
    ),
    (OURS + "DPOLoss", {"beta": 0.3}, lambda w, x, rw, rx, nw, nx, p: -log_sigmoid(0.3 * (w - rw - x + rx))),
    (
        OURS + "DPOLoss",
        {"label_smoothing": 0.2},
        lambda w, x, rw, rx, nw, nx, p: soft(0.1 * (w - rw - x + rx), 0.8),
    ),
    (
        OURS + "DPOLoss",
        {"soft_labels": True},
        lambda w, x, rw, rx, nw, nx, p: soft(0.1 * (w - rw - x + rx), p),
    ),
    (
        OURS + "DPOLoss",
        {"beta": 5, "length_normalized": True},
        lambda w, x, rw, rx, nw, nx, p: -log_sigmoid(5 / nw * (w - rw) - 5 / nx * (x - rx)),
    ),
    (
        OURS + "DPOLoss",
        {"nll_weight": 0.7},
        lambda w, x, rw, rx, nw, nx, p: -log_sigmoid(0.1 * (w - rw - x + rx)) - 0.7 * w / nw,
    ),
    (OURS + "IPOLoss", {"beta": 0.25}, lambda w, x, rw, rx, nw, nx, p: (w - rw - x + rx - 2) ** 2),
    (OURS + "SLiCLoss", {"delta": 2}, lambda w, x, rw, rx, nw, nx, p: max(0, 2 - w + x)),
    (
        OURS + "SimPOLoss",
        {"beta": 2.5, "gamma": 1},
        lambda w, x, rw, rx, nw, nx, p: -log_sigmoid(2.5 * w / nw - 2.5 * x / nx - 1),
    ),
]


@pytest.mark.parametrize(("name", "keys", "formula"), FORMULAS)
def test_a_loss_matches_its_formula(name, keys, formula):
    loss, columns = build_loss({"_component_": name, **keys}), torch.tensor(PAIRS).T
    losses, _ = loss(ScoredPairs(columns[:2], columns[2:4] * loss.needs_reference, columns[4:6], columns[6]))
    assert losses.tolist() == pytest.approx([formula(*pair) for pair in PAIRS], rel=1e-5)


@pytest.mark.parametrize("keys", [{"nll_weight": -1}, {"soft_labels": "yes"}])
def test_a_wrong_value_is_refused(keys):
    with pytest.raises(InputError, match=f"loss: {next(iter(keys))} must be"):
        build_loss({"_component_": OURS + "DPOLoss", **keys})


class Forgetful:
    def __call__(self, pairs):
        return -pairs.margin(), pairs.margin()


@pytest.mark.parametrize("name", [f"{__name__}.Forgetful", "torch.nn.MSELoss"])
def test_a_loss_of_neither_form_is_refused_when_it_is_built(name):
    with pytest.raises(InputError, match="must set needs_reference"):
        build_loss({"_component_": name})
