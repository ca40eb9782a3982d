"""Logistic regression without an intercept, which fits Bradley-Terry scores and the weights of rewards."""

import numpy as np

MAX_ITERATIONS = 100


def sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def fit_logistic(
    features: np.ndarray, targets: np.ndarray, precision: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the likeliest weights, and their covariance, under a normal prior of this `precision`.

    `features` is [examples, weights], and `targets` [examples] holds probabilities.
    """

    def loss(weights: np.ndarray) -> float:
        logits = features @ weights
        return (np.logaddexp(0, logits) - targets * logits).sum() + precision * weights @ weights / 2

    weights = np.zeros(features.shape[1])
    for _ in range(MAX_ITERATIONS):  # Newton's method
        predicted = sigmoid(features @ weights)
        hessian = (features.T * (predicted * (1 - predicted))) @ features + precision * np.eye(len(weights))
        step = np.linalg.solve(hessian, features.T @ (targets - predicted) - precision * weights)
        while loss(weights + step) > loss(weights) + 1e-9:
            step /= 2
        weights += step
        if np.abs(step).max(initial=0) < 1e-10:
            break
    return weights, np.linalg.inv(hessian)
