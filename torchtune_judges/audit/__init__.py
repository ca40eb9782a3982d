"""Tests a judge on labelled pairs, before a run is spent on it."""
