"""Skips the tests that depend on a GPU. With --forbid-skips, any other skip is a failure."""

import pytest
import torch

NO_GPU, HAS_GPU = "needs a GPU", "a GPU runs the kernels instead"


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail on a skip, unless it is for a GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip(NO_GPU)
    if item.get_closest_marker("interpreter") and torch.cuda.is_available():
        pytest.skip(HAS_GPU)


def checked(report, config):
    is_forbidden = config.getoption("--forbid-skips") and report.skipped
    if is_forbidden and not report.longrepr[2].endswith((NO_GPU, HAS_GPU)):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]} (--forbid-skips)"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return checked((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return checked((yield), collector.config)
