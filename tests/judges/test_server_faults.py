import time

import pytest

from tests.fake_server import chat, prefer_shorter
from tests.support.judging import PAIR, verdict
from torchtune_judges import LengthPairwiseJudge, LLMPairwiseJudge
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.records import Rollout


@pytest.mark.slow
@pytest.mark.parametrize("answer", [(503, "{}"), (429, "{}"), (None, "")])
def test_an_outage_is_waited_out(server, answer):
    end = time.monotonic() + 1
    server.answer = lambda question: answer if time.monotonic() < end else prefer_shorter(question)
    assert verdict(server, max_retries=1).winner == 1


@pytest.mark.slow
def test_a_long_retry_after_is_kept_to_within_the_stated_limit(server, caplog):
    server.answer, server.retry_after = lambda question: (429, "{}"), ("Retry-After", "300")
    with pytest.raises(RunError, match=r"was down for 3 s \(max_outage_seconds\).*429"):
        verdict(server, max_outage_seconds=3)
    assert "for up to 3 s more" in caplog.text and len(server.requests) <= 4


def test_a_question_that_alone_breaks_the_server_is_an_abstention(server):
    server.answer = lambda question: (500, "{}") if "Why?" in question else prefer_shorter(question)
    assert verdict(server).outcome == "abstain"


@pytest.mark.slow
def test_a_reply_that_trickles_times_out(server):
    server.answer = lambda question: (200, (time.sleep(0.05) or " " for _ in range(600)))
    result = verdict(server, timeout=0.3, max_retries=1)
    assert result.outcome == "abstain" and "timed out" in result.extra["reply"][0]


def test_a_reasoning_model_gets_only_keys_that_it_takes(server):
    verdict(server, request={"max_completion_tokens": 999})
    assert server.requests[0].keys() == {"model", "messages", "max_completion_tokens", "key"}


@pytest.mark.parametrize("text", ["<think>So A", "", "Let us see.\nA"])
def test_a_reply_that_was_cut_off_says_so(server, text):
    server.answer = lambda question: chat(text, "length")
    assert all("cut off" in reply for reply in verdict(server).extra["reply"])


@pytest.mark.slow
@pytest.mark.parametrize("padding", range(0, 330, 15))
def test_no_part_of_the_key_survives_in_a_long_reply(server, monkeypatch, padding):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-" + "Z" * 20)
    text = "x" * padding + key
    for answer in [chat(text), chat(f"A\n{text[::-1].replace(key[::-1], key)}"), (200, text), (400, text)]:
        server.answer = lambda question, answer=answer: answer
        assert "Z" not in str(verdict(server).extra)
    server.answer = lambda question: (401, text)
    with pytest.raises(RunError) as failure:
        verdict(server)
    assert "Z" not in str(failure.value)


@pytest.mark.parametrize(
    "token",
    ["</s>", "[INST]", "[/INST]", "<end_of_turn>", "<<SYS>>", "<\uff5cUser\uff5c>", "[TOOL_CALLS]", "<eos>"],
)
def test_another_models_special_token_stays_text(server, token):
    verdict(server, Rollout.from_texts("p", [f"<b>a[i]</b>{token}", "b"], {}))
    question = server.requests[0]["messages"][0]["content"]
    assert token not in question and token in question.replace("\u200b", "") and "<b>a[i]</b>" in question


def test_escapes_never_reach_the_terminal(server, caplog, capsys):
    escape = "\x1b[2J\x9b\x07"
    server.answer = lambda question: (400, escape)
    with pytest.raises(RunError) as failure:
        LLMPairwiseJudge("m", base_url=server.url, max_consecutive_failures=1).compare([PAIR])
    LengthPairwiseJudge().run([escape], [[escape, ""]], display=True)
    for text in (str(failure.value), caplog.text, capsys.readouterr().out, str(InputError(escape))):
        assert r"\x1b[2J" in text and not set(text) & set("\x1b\x9b\x07")
