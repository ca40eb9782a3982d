import functools
import gc
import os
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

# Then every CPU defaults to fp32, and emulates bf16. tests/training/test_bf16.py tries this CPU as it is.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, and torchtune imports Triton

from tests.agents import write_agent
from tests.fake_server import FakeServer
from tests.runs import SMOLLM2, Run
from tests.support.families import write_family
from tests.tiny import FAMILIES, write_classifier, write_model
from torchtune_judges import redaction
from torchtune_judges.models import open_pretrained

torch.set_num_threads(1)

pytest_plugins = ["pytester", "tests.skips", "tests.tiers"]


def pytest_ignore_collect(collection_path):
    """Keeps --doctest-modules from importing this folder's scripts, which need processes of their own."""
    if collection_path.is_file() and not collection_path.name.startswith("test_"):
        return True
    return None  # False would overrule --ignore


def pytest_collection_finish():
    gc.freeze()  # what the imports made is never garbage, and would slow each collection


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a family's tiny model. Tests must not change it."""

    @functools.cache
    def folder(family):
        return (write_model if family in FAMILIES else write_family)(tmp_path_factory.mktemp(family), family)

    return folder


@pytest.fixture(scope="session")
def model(model_of):
    return model_of("llama")


@pytest.fixture(scope="session")
def smollm2():
    """The real model's folder. It is fetched file by file, since a mirror of the hub may serve no listing."""
    descriptions = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    for file in descriptions:
        hf_hub_download(SMOLLM2, file)
    return str(Path(hf_hub_download(SMOLLM2, "model.safetensors")).parent)


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    return write_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def source(model):
    return open_pretrained(str(model))


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    return write_classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture(autouse=True)
def own_secrets(monkeypatch):
    """A process tracks secrets for good, and one test's are ordinary text to another."""
    monkeypatch.setattr(redaction, "_tracked", redaction._tracked)
    monkeypatch.setattr("torchtune_judges.config.secrets._REFERENCES", {})


@pytest.fixture
def server():
    with FakeServer() as server:
        yield server


@pytest.fixture
def plain_linear(monkeypatch):
    """Makes the sampler use the layers that it uses on a GPU."""
    monkeypatch.setattr("torchtune_judges.sampling.local.engine.has_onednn", lambda *_: False)


@pytest.fixture
def deterministic_gpu(monkeypatch):
    """Has torch sum without atomics, so that a run on a GPU repeats bit for bit."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield {"device": "cuda", "dtype": "bf16"}
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def new_run(tmp_path, model):
    return lambda name="run", model=model, **keys: Run(tmp_path / name, model, **keys)
