"""What several test files share. No test file imports another."""

import pytest

# So that their assertions show the values when they fail, as a test's do.
pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in ("learning", "loading", "parity")))
