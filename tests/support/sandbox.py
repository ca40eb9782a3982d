"""Marks the tests that need bubblewrap."""

import shutil

import pytest

NEEDS_SANDBOX = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")]


def needs_sandbox(test):
    for mark in NEEDS_SANDBOX:
        test = mark(test)
    return test
