import pytest

from tests.support.stored import StoredRun


@pytest.fixture
def stored_run(tmp_path, model):
    return lambda kind, name="run", model=model, **keys: StoredRun(tmp_path / name, model, kind, **keys)
