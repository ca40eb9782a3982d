import pytest

from torchtune_judges.data import prompt_dataset


@pytest.fixture
def load(source, tmp_path):
    def load(name, content=None, /, **keys):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return prompt_dataset(source.tokenizer, str(tmp_path / name), **keys)

    return load
