"""The client against llama.cpp's real server, with SmolLM2."""

import shutil
import socket
import subprocess
import sys

import pytest

from tests.runs import ROOT
from tests.support.judging import PAIR
from torchtune_judges import LLMPairwiseJudge
from torchtune_judges.environments import LLMUser
from torchtune_judges.errors import RequestRefused, RunError
from torchtune_judges.records import Rollout

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server"),
]
KEY = "key-of-this-test"
CHAT = [{"role": "user", "content": "I need a berth."}, {"role": "assistant", "content": "For which day?"}]


@pytest.fixture(scope="module")
def url(smollm2, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "m.gguf"
    subprocess.run([sys.executable, ROOT / "examples/smollm2_to_gguf.py", path], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--host", "127.0.0.1", "--port", str(port), "-t", "1", "-c", "512", "-np", "1", "--api-key", KEY]
    with subprocess.Popen(["llama-server", "--model", path, *flags], stderr=subprocess.DEVNULL) as process:
        yield f"http://127.0.0.1:{port}/v1"  # the first client waits for it to load, as in an outage
        process.kill()


@pytest.fixture
def keys(url, monkeypatch):
    monkeypatch.setenv("LLAMA_KEY", KEY)
    return {"base_url": url, "api_key_env": "LLAMA_KEY"}


def test_it_agrees_with_the_same_model_in_this_process(smollm2, keys):
    [served] = LLMPairwiseJudge("m", logprobs=True, **keys).compare([PAIR])
    [local] = LLMPairwiseJudge(smollm2, device="cpu").compare([PAIR])
    assert local.outcome != "abstain"
    assert served.extra["wins_as_first"] == pytest.approx(local.extra["wins_as_first"], abs=0.01)


@pytest.mark.parametrize("text", ["Final verdict: [[B]]", r"{\"winner\": \"B\"}", "<think>A</think>B"])
def test_a_verdict_that_a_grammar_forces_is_read(keys, text):
    [result] = LLMPairwiseJudge("m", request={"grammar": f'root ::= "{text}"'}, **keys).compare([PAIR])
    assert result.extra["wins_as_first"] == [0, 0]


def test_a_question_beyond_its_context_is_an_abstention(keys):
    [result] = LLMPairwiseJudge("m", **keys).compare([Rollout.from_texts("word " * 900, ["a", "b"], {})])
    assert result.outcome == "abstain" and "too large" in result.extra["reply"][0]


def test_a_wrong_key_stops_the_run(keys, monkeypatch):
    monkeypatch.setenv("LLAMA_KEY", "another-key")
    with pytest.raises(RunError, match="API key is wrong"):
        LLMPairwiseJudge("m", **keys).compare([PAIR])


def test_it_plays_a_user_unless_it_is_cut_off(keys):
    assert LLMUser("m", request={"grammar": 'root ::= "Friday."'}, **keys)(CHAT) == "Friday."
    with pytest.raises(RequestRefused, match="cut off"):
        LLMUser("m", request={"max_tokens": 2}, **keys)(CHAT)
