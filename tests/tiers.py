"""Runs the quick tests, those marked `slow`, or both.

Without --tier, the slow ones are left out, unless their file is named or -m chooses the tests.
"""

import pytest


def pytest_addoption(parser):
    parser.addoption("--tier", choices=["quick", "slow", "all"], help="which tests to run (default: quick)")


def pytest_collection_modifyitems(config, items):
    tier = config.getoption("--tier")
    if tier == "all" or (tier is None and config.getoption("markexpr")):
        return
    paths = {(config.invocation_params.dir / word.partition("::")[0]).resolve() for word in config.args}
    kept, left_out = [], []
    for item in items:
        own_tier = "slow" if item.get_closest_marker("slow") else "quick"
        is_named = tier is None and item.path.resolve() in paths
        (kept if is_named or own_tier == (tier or "quick") else left_out).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


def slow_except(values, *quick):
    """The values of one parameter, for a sweep of which the quick tier takes a sample."""
    assert set(quick) <= set(values)
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]
