import subprocess
import sys

import pytest

FILE = "folder/test_three.py"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], "quick"),
        (["folder"], "quick"),
        (["--tier=slow"], "slow gpu"),
        (["--tier=all"], "quick slow gpu"),
        ([FILE], "quick slow gpu"),
        ([f"{FILE}::test_slow"], "slow"),
        ([FILE, "--tier=quick"], "quick"),
        (["-m", "cuda"], "gpu"),
    ],
)
def test_slow_tests_run_when_they_are_asked_for(pytester, words, expected):
    pytester.makeini("[pytest]\nmarkers =\n slow\n cuda")
    source = """
        import pytest
        def test_quick(): pass
        @pytest.mark.slow
        def test_slow(): pass
        @pytest.mark.slow
        @pytest.mark.cuda
        def test_gpu(): pass
    """
    pytester.makepyfile(**{FILE: source})
    passed, _, _ = pytester.inline_run("-p", "tests.tiers", *words).listoutcomes()
    assert [report.nodeid.partition("::test_")[2] for report in passed] == expected.split()


@pytest.mark.slow
def test_collecting_needs_nothing_of_the_slow_tier_and_imports_no_script(pytestconfig):
    """A fresh clone collects every test before it has ttsem, which a well-used .venv would hide."""
    scripts = {"run_compiled", "compile_for_gpus", "sitecustomize"}
    program = """
import sys, pytest
sys.modules["ttsem"] = None
status = pytest.main(["--collect-only", "-q"])
print(*(name.rpartition(".")[2] for name in sys.modules if name.startswith("tests.")))
sys.exit(status)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:]
    assert "torchtune_judges/judges/base.py::" in done.stdout  # the package's doctests stay
    imported = set(done.stdout.splitlines()[-1].split())
    assert "test_tiers" in imported
    assert not imported & scripts
