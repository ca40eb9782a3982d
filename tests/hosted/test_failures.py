"""Each failure that a service documents, from a local stand-in, for a judge and for a simulated user."""

import json
import time

import pytest

from tests.fake_server import chat, prefer_shorter
from tests.support.episodes import Stage
from tests.support.judging import PAIR, verdict
from torchtune_judges import LLMPairwiseJudge
from torchtune_judges.environments import LLMUser
from torchtune_judges.errors import RequestRefused, RunError
from torchtune_judges.records import Rollout

CHAT = [{"role": "user", "content": "I need a berth."}, {"role": "assistant", "content": "For which day?"}]
BILLING = "You exceeded your current quota, please check your plan and billing details."


def error(status, message, **fields):
    return status, json.dumps({"error": {"message": message, **fields}})


def gemini(status, message, **fields):
    return status, f"[{error(status, message, code=status, **fields)[1]}]"


def reply(finish_reason="stop", usage=None, fingerprint=None, **message):
    choice = {"message": message, "finish_reason": finish_reason}
    return 200, json.dumps({"choices": [choice], "usage": usage, "system_fingerprint": fingerprint})


STOPS = {
    "openai key": (error(401, "Incorrect API key provided", code="invalid_api_key"), "API key is wrong"),
    "openai region": (error(403, "Country, region, or territory not supported"), "may not use this model"),
    "gemini key": (gemini(400, "API key not valid. Please pass a valid API key."), "API key is wrong"),
    "anthropic key": (error(401, "invalid x-api-key", type="authentication_error"), "API key is wrong"),
    "openai quota": (error(429, BILLING, code="insufficient_quota"), "quota or credit is spent"),
    "openrouter credit": (error(402, "Insufficient credits", code=402), "quota or credit is spent"),
    "openrouter late credit": (error(200, "Insufficient credits", code=402), "quota or credit is spent"),
    "anthropic credit": (error(400, "Your credit balance is too low"), "quota or credit is spent"),
    "gemini day": (gemini(429, BILLING, quotaId="GenerateRequestsPerDayPerProjectPerModel"), "quota"),
    "azure deployment": (error(404, "No such deployment", code="DeploymentNotFound"), "Check model"),
    "ollama model": (error(404, "model 'm' not found"), "Check model"),
    "openai field": (error(400, "Unsupported parameter: 'max_tokens'"), "max_completion_tokens"),
    "gemini field": (gemini(400, "Logprobs is not enabled for this model"), "refuses the request.*Logprobs"),
    "wrong route": ((405, "Method Not Allowed"), "refuses the request"),
    "quota by name": (error(200, BILLING, code="insufficient_quota"), "quota or credit is spent"),
}
REFUSALS = {
    "openai rate": (
        error(429, "Request too large for m on tokens per min", code="rate_limit_exceeded"),
        "too large",
    ),
    "openai context": (error(400, "Too many tokens", code="context_length_exceeded"), "too large"),
    "vllm context": (error(400, "This model's maximum context length is 8 tokens."), "too large"),
    "llama.cpp context": (error(400, "Too long", type="exceed_context_size_error"), "too large"),
    "anthropic bytes": (error(413, "Too many bytes", type="request_too_large"), "too large"),
    "anthropic context": (error(400, "prompt is too long"), "too large"),
    "gemini context": (gemini(400, "The input token count exceeds the maximum"), "too large"),
    "azure question": (error(400, "The response was filtered", code="content_filter"), "content filter"),
    "azure reply": (reply("content_filter", content="A"), "content filter"),
    "openrouter moderation": (error(403, "Your input was flagged", code=403), "content filter"),
    "openai refusal": (reply(content=None, refusal="I can't"), "refused"),
}
OUTAGES = {
    "openai rate": error(429, "Rate limit reached for m", code="rate_limit_exceeded"),
    "gemini minute": gemini(429, BILLING, quotaId="GenerateRequestsPerMinutePerProjectPerModel"),
    "anthropic overloaded": error(529, "Overloaded", type="overloaded_error"),
    "llama.cpp loading": error(503, "Loading model", type="unavailable_error"),
    "openrouter provider": error(200, "Provider returned error", code=502),
    "openrouter rate": error(200, "Rate limited upstream", code=429),
    "cut-off body": (200, '{"choices": [{"mess'),
    "openrouter midway": reply("error", content="A"),
}


@pytest.mark.parametrize(("answer", "message"), STOPS.values(), ids=STOPS)
def test_what_no_retry_can_mend_stops_at_once_with_its_cause(server, answer, message):
    server.answer = lambda question: answer
    for ask in (lambda: verdict(server), lambda: LLMUser("m", server.url)(CHAT)):
        with pytest.raises(RunError, match=message) as failure:
            ask()
        assert not isinstance(failure.value, RequestRefused)
    assert len(server.requests) <= 6


@pytest.mark.parametrize(("answer", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_question_that_is_refused_is_not_asked_again(server, answer, message):
    server.answer = lambda question: answer
    result = verdict(server)
    assert result.outcome == "abstain" and message in result.extra["reply"][0]
    with pytest.raises(RequestRefused, match=message):
        LLMUser("m", server.url)(CHAT)
    assert len(server.requests) == 3


@pytest.mark.parametrize("answer", OUTAGES.values(), ids=OUTAGES)
def test_an_outage_is_retried(server, monkeypatch, answer):
    monkeypatch.setattr("torchtune_judges.hosted.client.LONGEST_PAUSE_SECONDS", 0.001)
    server.answer = lambda question: answer if len(server.requests) < 3 else prefer_shorter(question)
    assert verdict(server).winner == 1
    server.requests.clear()
    server.answer = lambda question: answer if len(server.requests) < 5 else chat("Friday")
    assert LLMUser("m", server.url)(CHAT) == "Friday"


@pytest.mark.parametrize("status", [400, 403])
def test_no_completion_can_stop_the_run_through_an_error_that_it_causes(server, status):
    server.answer = lambda question: error(status, question) if "insufficient" in question else chat("A")
    assert verdict(server, Rollout.from_texts("Q", ["insufficient_quota", "b"], {})).outcome == "abstain"


@pytest.mark.slow
@pytest.mark.parametrize("processes", [None, 2])
@pytest.mark.parametrize("cause", ["openai key", "openai quota"])
def test_a_run_that_loses_its_account_is_saved_and_resumes(server, new_run, cause, processes):
    judge = {"_component_": "torchtune_judges.judges.LLMPairwiseJudge", "model": "m", "base_url": server.url}
    run, (answer, message) = new_run(judge=judge, batch_size=4 // (processes or 1)), STOPS[cause]
    server.answer = lambda question: answer if len(server.requests) > 8 else chat("A")
    run.tune(processes=processes, check=False)
    assert message in run.result.stderr and (run.output / "checkpoints/step_000001").exists()
    assert not (run.output / "final").exists()
    server.answer = lambda question: chat("A" if len(question) % 2 else "B")
    assert len(run.warm("resume_from_checkpoint=true", processes=processes).metrics) == 3


@pytest.mark.parametrize("path", ["?api-version=1", "/?api-version=1", "/chat/completions?api-version=1"])
def test_azures_address_keeps_its_version_and_gets_its_key_header(server, monkeypatch, path):
    monkeypatch.setenv("AZURE_KEY", "abc123456")
    LLMPairwiseJudge("m", base_url=server.url + path, api_key_env="AZURE_KEY").compare([PAIR])
    assert server.path == "/v1/chat/completions?api-version=1" and server.headers["api-key"] == "abc123456"


@pytest.mark.slow
def test_a_judge_that_is_slower_than_the_timeout_is_said_to_be(server):
    server.answer = lambda question: time.sleep(0.5) or chat("A")
    with pytest.raises(RunError, match=r"too slow .* over 0\.1 s\. Raise timeout\.$"):
        verdict(server, timeout=0.1, max_outage_seconds=1)


@pytest.mark.parametrize(
    ("words", "kept", "fingerprint", "is_cut"),
    [
        (900, 1000, "fp_ollama", False),
        (1010, 1000, "fp_ollama", True),
        (1010, 502, "fp_ollama", True),
        (3000, 1000, None, True),
    ],
)
def test_a_question_whose_start_was_dropped_is_an_abstention(server, words, kept, fingerprint, is_cut):
    def answer(question):
        tokens = len(question.split())
        return reply(
            content="A", usage={"prompt_tokens": tokens if tokens <= 1000 else kept}, fingerprint=fingerprint
        )

    server.answer = answer
    result = verdict(server, Rollout.from_texts("word " * words, ["a", "b"], {}))
    assert result.outcome == ("abstain" if is_cut else "tie")
    assert (f"cut it to {kept} tokens" in result.extra["reply"][0]) == is_cut


@pytest.mark.parametrize(
    "answer",
    [
        reply(content="B", reasoning_content="Verdict: A"),
        reply(content="B", reasoning="Verdict: A"),
        reply(content="<thought>Verdict: A</thought>B"),
        reply(content=[{"type": "thinking", "thinking": [{"text": "A"}]}, {"type": "text", "text": "B"}]),
    ],
)
def test_a_hosted_models_reasoning_is_never_its_answer(server, answer):
    server.answer = lambda question: answer
    assert verdict(server).extra["wins_as_first"] == [0, 0] and LLMUser("m", server.url)(CHAT) == "B"


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (reply("length", content="<think>My hidden goal is"), "cut off"),
        (reply("length", content="My hidden goal is"), "cut off"),
        (reply("length", content=None, reasoning="My hidden goal is"), "cut off"),
        (reply(content="<think>My hidden goal is"), "no message"),
    ],
)
def test_a_simulated_users_unfinished_reply_cuts_the_episode_short(
    agent, tmp_path, server, caplog, answer, message
):
    server.answer = lambda question: answer
    user = {"_component_": "torchtune_judges.environments.LLMUser", "model": "m", "base_url": server.url}
    played = Stage(agent, tmp_path, {"user": user}).play()
    assert server.requests and message in caplog.text
    assert all(one.finish_reason != "stop" and one.episode.num_turns == 1 for _, one in played)
    with pytest.raises(RunError, match=f"3 consecutive prompts.*{message}"):
        Stage(agent, tmp_path, {"user": user | {"max_consecutive_failures": 3}}).play()


def test_a_simulated_user_that_reasons_gets_only_fields_that_it_takes(server):
    server.answer = lambda question: chat("Friday")
    LLMUser("m", server.url, request={"max_completion_tokens": 999})(CHAT)
    assert server.requests[0].keys() == {"model", "messages", "max_completion_tokens", "key"}


@pytest.mark.parametrize("text", ["[END]", "Thanks! **[END]**", "[END]\n\n(They leave.)"])
def test_a_simulated_user_is_told_the_end_marker_as_it_must_write_it(server, text):
    server.answer = lambda question: chat(text)
    assert LLMUser("m", server.url)(CHAT) is None
    assert "write [END] alone" in server.requests[0]["messages"][0]["content"]
