import pytest


@pytest.mark.parametrize(("flags", "outcomes"), [([], (4, 0, 0)), (["--forbid-skips"], (1, 1, 2))])
def test_only_a_skip_for_a_gpu_is_allowed_in_ci(pytester, monkeypatch, flags, outcomes):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    pytester.makepyfile(
        test_whole_file="import pytest; pytest.importorskip('no_such_package')",
        test_three="""
            import pytest
            @pytest.mark.cuda
            def test_gpu(): pass
            @pytest.mark.skip
            def test_marked(): pass
            def test_inside(): pytest.skip()
        """,
    )
    result = pytester.runpytest("-p", "tests.skips", "--continue-on-collection-errors", *flags)
    result.assert_outcomes(**dict(zip(("skipped", "failed", "errors"), outcomes, strict=True)))
