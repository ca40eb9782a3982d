"""Compares a model with the one that it started from, on held-out prompts."""
