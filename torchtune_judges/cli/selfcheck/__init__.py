"""Tests a machine before a run: the checks of the `selfcheck` recipe, and the work that they time."""
