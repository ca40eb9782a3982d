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
