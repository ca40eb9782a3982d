"""Compares training methods at equal samples, on a model so small that a run takes seconds."""
