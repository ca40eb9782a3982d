"""No secret's value reaches a file, a log, a message, a logger or a model's context."""

import json
import random
import string
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import quote_plus

import pytest
from omegaconf import OmegaConf

from tests.agents import tool_that
from tests.fake_server import chat
from torchtune_judges import InputError, LLMPairwiseJudge, RunError, train
from torchtune_judges.cli import main
from torchtune_judges.config import Config, parse_config, public_config
from torchtune_judges.config.blocks import ServerConfig
from torchtune_judges.data import prompt_dataset
from torchtune_judges.environments import LLMUser
from torchtune_judges.hosted.connection import connect
from torchtune_judges.models.tokenizer import HuggingFaceTokenizer
from torchtune_judges.redaction import redact
from torchtune_judges.sampling.vllm.server import Server

HERE = "tests.test_secrets"
LOGGED = []


def spellings(secret):
    return f"{secret} {quote_plus(secret)} {json.dumps(secret)} {secret!r}"


class Careless:
    """Any kind of component. It repeats its secret wherever it can, and raises it if it `fails`."""

    def __init__(self, fails=False, **given):
        [value] = given.values()
        self._text, self._fails = spellings(value), fails

    def _say(self):
        if self._fails:
            raise ConnectionError(f"refused for url: /search?q={self._text}")
        return self._text


class Reward(Careless):
    def __call__(self, completion_ids, log_extra, **columns):
        log_extra("note", [self._say()] * len(completion_ids))
        log_extra("error", [KeyError(self._text)] * len(completion_ids))
        return list(map(len, completion_ids))


class Sandbox(Careless):
    def reset(self, **row):
        return self._say()[:100].rpartition(" ")[0]


class User(Careless):
    def __call__(self, messages):
        return self._say()


class Logger(Careless):
    def log_config(self, config):
        LOGGED.append(OmegaConf.to_yaml(config, resolve=True))

    def log_dict(self, values, step):
        LOGGED.append(repr(values))
        self._say()

    def close(self):
        pass


def tool(**given):
    careless = Careless(**given)
    return tool_that(
        lambda number: careless._say() if number % 2 else Careless(True, it=careless._text)._say()
    )


def dataset(tokenizer, source, **given):
    Careless(**given)._say()
    return prompt_dataset(tokenizer, source)


KINDS = ("judge", "tool", "factory", "user", "metric_logger", "dataset", "server")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_planted_secret_is_found_nowhere(new_run, agent, server, monkeypatch, capfd, seed):
    """Each seed but the last has one kind of component fail."""
    rng, cores, fails = random.Random(seed), [], [*KINDS, None][seed]

    def new_secret():
        cores.append("".join(rng.choices(string.ascii_letters, k=6)) + str(rng.randrange(10**5, 10**6)))
        return rng.choice(["", "sk-", "a/b+"]) + cores[-1] + rng.choice(["", "==", '"\\'])

    def block(name, kind):
        secret, key = new_secret(), rng.choice(["api_key", "accessToken", "serper_key", "passwd", "anything"])
        if key == "anything" or rng.random() < 0.3:
            monkeypatch.setenv(f"V{len(cores)}", secret)
            secret = f"${{oc.env:V{len(cores)}}}"
        return {"_component_": f"{HERE}.{name}", key: secret, "fails": kind == fails}

    monkeypatch.setenv("JUDGE", key := new_secret())
    refusal = 401, json.dumps({"error": {"message": f"Incorrect key: {key}"}})
    server.answer = lambda text: refusal if fails == "server" else chat(f"{key}\nA")
    llm = {"_component_": "torchtune_judges.LLMPairwiseJudge", "model": "m", "base_url": server.url}
    run = new_run(
        model=agent,
        judge={
            "_component_": "torchtune_judges.RewardPairwiseJudge",
            "rewards": {"r": block("Reward", "judge")},
        },
        eval={"num_prompts": 2, "judge": llm | {"api_key_env": "JUDGE", "max_consecutive_failures": 1}},
        environment={
            "tools": [block("tool", "tool")],
            "factory": block("Sandbox", "factory"),
            "user": block("User", "user"),
            "max_added_tokens": 900,
        },
        metric_logger=block("Logger", "metric_logger"),
        sampling={"max_new_tokens": 10, "steps_ahead": seed % 2},
        save_every_n_steps=1,
        max_steps=2,
    )
    run.config.dataset = block("dataset", "dataset") | {"source": run.config.dataset.source}
    seen, render = [], HuggingFaceTokenizer.render
    monkeypatch.setattr(
        HuggingFaceTokenizer, "render", lambda self, *args: seen.append(repr(args)) or render(self, *args)
    )
    monkeypatch.setattr("torchtune_judges.reporting.report.page.draw_charts", lambda runs: [])
    try:
        train(run.config)
        assert fails in (None, "tool")
    except (InputError, RunError) as error:
        seen += [*traceback.format_exception(error), repr(error)]
        assert fails and ("refused for url" in str(error) or "Incorrect key" in str(error))

    seen += [*LOGGED, *capfd.readouterr(), *(repr(request["messages"]) for request in server.requests)]
    seen += [path.read_bytes().decode("latin-1") for path in run.output.rglob("*") if path.is_file()]
    assert any("<secret>" in text or "<$V" in text for text in seen)
    assert not [
        text[max(0, at - 80) : at + 80] for core in cores for text in seen if (at := text.find(core)) >= 0
    ]


@pytest.mark.parametrize(
    "setting",
    [
        *[
            {name: "S3cr3t"}
            for name in ("github_token", "GEMINI_KEY", "accessToken", "passwd", "credentials")
        ],
        *[{"api_keys": ["S3cr3t"]}, {"auth": ["me", "S3cr3t"]}, {"auth": {"user": "me", "pw": "S3cr3t"}}],
        *[{"headers": {"Cookie": "S3cr3t"}}, {"headers": {"X-Api-Key": "S3cr3t"}}, {"password": 1600016}],
        *[{name: "https://h/services/T1/S3cr3t"} for name in ("webhook", "slack_webhook_url", "webHookUrl")],
        *[{"url": "https://h/v1?a=1&api_key=S3cr3t"}, {"dsn": "postgres://me:p@S3cr3t@h/db"}],
    ],
)
def test_a_literal_credential_is_masked(setting):
    assert "<secret>" in (shown := repr(public_config(setting))) and "S3cr3t" not in shown


def test_what_only_sounds_like_one_is_kept():
    block = {"answer_key": "solution", "stop_token": "</think>", "eos_token": 2, "max_tokens": 1234567}
    block |= {"url": "https://h/v1?api-version=2024-10-21", "api_key_env": "KEY_2", "author": "Ann"}
    assert public_config(block) == block


@pytest.mark.parametrize(
    "override",
    [
        "eval.judge={component: x.Y, api_key: KEY}",
        "metric_logger={note: KEY}",
        "sampling.server.urls=['http://me:KEY@127.0.0.1:9']",
        "sampling.server=[{api_key: KEY}]",
        "judge={_component_: torchtune_judges.LLMPairwiseJudge, model: m, base_url: 'me:KEY@127.0.0.1'}",
        "batch_size=KEY",
    ],
)
def test_a_mistake_in_the_config_does_not_quote_a_secret(new_run, monkeypatch, override):
    monkeypatch.setenv("MY", secret := f"hunter{len(override)}")
    with pytest.raises(InputError) as refusal:
        train(new_run().config, override.replace("KEY", "${oc.env:MY}"))
    assert secret not in "".join(traceback.format_exception(refusal.value))


def test_a_key_that_a_tool_reads_from_the_environment_itself_is_removed(new_run, agent, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "abc123def456")
    monkeypatch.setattr("tests.agents.double", tool_that(lambda number: "x" * 20 + "abc123def456"))
    environment = {"tools": ["tests.agents.double"], "max_result_characters": 28}
    run = new_run(model=agent, environment=environment, sampling={"max_new_tokens": 10}).train()
    assert "x<secret>" in repr(run.pairs) and "abc123" not in repr(run.pairs)


def test_preview_shows_no_secret(new_run, capsys):
    rewards = {"r": {"_component_": f"{HERE}.Reward", "api_key": "pre123view"}}
    run = new_run(judge={"_component_": "torchtune_judges.RewardPairwiseJudge", "rewards": rewards})
    run.command()
    main(["preview", "--config", str(run.folder / "config.yaml"), "--json", "--prompts", "2"])
    assert "<secret>" in (printed := capsys.readouterr().out) and "pre123view" not in printed


def test_a_system_prompt_from_the_environment_is_not_stored_but_still_checked(new_run, monkeypatch):
    monkeypatch.setenv("SYSTEM", "The word is plover.")
    run = (
        new_run(resume_from_checkpoint=True, max_steps=1)
        .set("dataset.system_prompt=${oc.env:SYSTEM}")
        .train()
    )
    run.set("max_steps=2").train()
    assert not [path for path in run.output.rglob("*") if path.is_file() and b"plover" in path.read_bytes()]
    monkeypatch.setenv("SYSTEM", "The word is xyzzy.")
    with pytest.raises(InputError, match=r"What changed: dataset\.system_prompt"):
        run.train()


def test_a_path_from_the_environment_is_no_secret(new_run, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    new_run(output_dir="${oc.env:SCRATCH}/run", max_steps=1).train()
    assert f"{tmp_path}/scratch/run/final" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("setting", [{"key": "answer"}, {"auth": ["a", "b"]}, {"url": "http://me:pw@h/"}])
def test_a_masked_value_is_never_used_as_a_value(new_run, setting):
    run = new_run(judge={"_component_": "tests.fakes.TakesAnything", **setting}, max_steps=1).train()
    [(name, value)], stored = setting.items(), run.output / "config.yaml"
    with pytest.raises(InputError, match=f"judge.{name}: holds <secret>"):
        train(stored, "resume_from_checkpoint=true", "max_steps=2")
    assert (
        len(train(stored, "resume_from_checkpoint=true", "max_steps=2", f"judge.{name}={value}").metrics) == 2
    )


@pytest.mark.parametrize(
    ("url", "variable", "is_sent"),
    [
        ("https://api.openai.com/v1", None, True),
        ("https://eu.api.openai.com/v1", None, True),
        ("http://api.openai.com/v1", None, False),
        ("https://api.openai.com.example/v1", None, False),
        ("https://api.openai.com@example/v1", None, False),
        ("http://127.0.0.1:1/v1", "OPENAI_API_KEY", True),
    ],
)
def test_openais_key_is_for_openai_unless_it_is_named(monkeypatch, url, variable, is_sent):
    """A client that is only made connects to nothing."""
    monkeypatch.setenv("OPENAI_API_KEY", "sk-abc123456")
    assert (connect(url, variable, 1).api_key == "sk-abc123456") == is_sent


def test_a_server_that_wants_a_key_gets_none_and_the_message_says_so(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-abc123456")
    server.answer = lambda question: (401, "{}")
    with pytest.raises(RunError, match="name its variable in api_key_env"):
        LLMPairwiseJudge("m", base_url=server.url, max_consecutive_failures=1).judge("p", ["a", "b"])
    with pytest.raises(RunError, match="name its variable in api_key_env"):
        LLMUser("m", server.url)([{"role": "assistant", "content": "Hi"}])
    assert {request["key"] for request in server.requests} == {"Bearer none"}


def test_a_sampling_servers_key_does_not_follow_a_redirect():
    keys = {}

    class Redirects(BaseHTTPRequestHandler):
        def do_GET(self):
            keys[self.path] = self.headers["Authorization"]
            self.send_response(302 if self.path == "/first" else 200)
            self.send_header("Location", "/second")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Redirects) as http:
        threading.Thread(target=lambda: [http.handle_request() for _ in range(2)], daemon=True).start()
        url = f"http://127.0.0.1:{http.server_port}"
        Server(url, ServerConfig(urls=[url], api_key="k")).get("/first")
    assert keys == {"/first": "Bearer k", "/second": None}


def test_the_printed_and_the_shipped_server_commands_name_their_address():
    root = Path(__file__).parent.parent
    for path in (root / "docs/scaling.md", root / "examples/slurm_servers.sh"):
        [command] = [line for line in path.read_text().splitlines() if " serve " in line]
        assert "--host" in command


@pytest.mark.parametrize(
    "setting",
    [
        {"headers": ["Authorization: Bearer VALUE"]},
        {"dsn": "host=db password=VALUE"},
        {"command": ["grader", "--api-key", "VALUE"]},
        {"api_key_2": "VALUE"},
        {"url": "https://h/run?code=VALUE"},
        {"hf": "hf_VALUE"},
    ],
)
def test_a_credential_within_a_text_is_masked(new_run, setting):
    secret = f"abcdefghij0123456789{next(iter(setting))}"
    block = json.loads(json.dumps(setting).replace("VALUE", secret))
    cfg = parse_config(new_run(judge={"_component_": "x.Y", **block}).config, Config)
    assert secret not in repr(public_config(cfg))


def test_ordinary_values_from_the_environment_damage_nothing(new_run, monkeypatch):
    variables = {"SEED": "1", "METRIC": "eval/win_rate", "WORD": "completion_tok", "DB_PASSWORD": "postgres"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    judge = {"_component_": "tests.fakes.TakesAnything", "a": "${root}/p1", "b": "${oc.env:WORD}-1"}
    keys = {"seed": "${oc.decode:${oc.env:SEED}}", "root": "v1", "judge": judge, "max_steps": 1}
    run = new_run(eval={"num_prompts": 1, "keep_best": "${oc.env:METRIC}"}, **keys).train()
    assert {"eval/win_rate", "completion_tokens"} <= run.metrics[0].keys() and redact(
        "postgres"
    ) == "postgres"
    stored = OmegaConf.to_container(OmegaConf.load(run.output / "config.yaml"))["judge"]
    assert (stored["a"], stored["b"]) == ("v1/p1", "${oc.env:WORD}-1")
