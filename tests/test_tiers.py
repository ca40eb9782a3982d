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
    items, _ = pytester.inline_genitems("-p", "tests.tiers", *words)
    assert [item.name.removeprefix("test_") for item in items] == expected.split()
