"""What hosted models cost, the cap on it, the rate limit and the cache."""

import json
import shutil
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from tests.fake_server import FakeServer, chat, grade, prefer_shorter
from tests.runs import ENV, ROOT, assert_same_run
from tests.soak import wait_until
from tests.support.judging import PAIR, llm_judge, rubric_judge, verdict
from tests.support.preview import preview
from tests.support.resuming import KEYS, crashed_copy
from torchtune_judges import InputError, LLMPairwiseJudge, RunError, train
from torchtune_judges.hosted.meter import Meter
from torchtune_judges.hosted.replies import TokenCounts
from torchtune_judges.hosted.usage import METRICS
from torchtune_judges.storage.ledger import Ledger
from torchtune_judges.storage.run_folder import RunFolder

PRICE = {"input": 0.4, "output": 1.6}
USER = "torchtune_judges.environments.LLMUser"


@pytest.fixture
def paid(server):
    server.counts_tokens = True
    return server


def billed(server):
    """The server's own count."""
    inputs, outputs = map(sum, zip(*server.usage, strict=True))
    return [len(server.usage), inputs, outputs, pytest.approx((0.4 * inputs + 1.6 * outputs) / 1e6, rel=1e-9)]


def logged(run):
    return [sum(line[key] for line in run.metrics) for key in METRICS]


def questions(server):
    return [json.dumps(request["messages"]) for request in server.requests]


def test_the_metrics_count_judges_rubrics_users_and_evaluations(paid, new_run):
    paid.answer = lambda q: (
        grade(q) if "Criterion" in q else prefer_shorter(q) if "Response A" in q else chat("Go on")
    )
    user = {"_component_": USER, "model": "u", "base_url": paid.url, "price": PRICE}
    run = new_run(
        judge=rubric_judge(paid, {"odd": "Is odd"}, price=PRICE),
        environment={"user": user, "max_turns": 2},
        eval={"num_prompts": 2, "every_n_steps": 2, "judge": llm_judge(paid, price=PRICE)},
    ).train()
    assert logged(run) == billed(paid) and all(line["judge/cost"] > 0 for line in run.metrics)
    assert len(set(questions(paid))) == len(paid.requests) and {r["model"] for r in paid.requests} == {
        "m",
        "u",
    }


@pytest.mark.parametrize(
    ("usage", "cost"),
    [
        ({"prompt_tokens": 100, "completion_tokens": 10}, 240),
        ({"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 150}, 400),  # 40 of thinking
        (
            {"prompt_tokens": 100, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 60}},
            150,
        ),
        ({"prompt_tokens": 100, "completion_tokens": None, "prompt_tokens_details": None}, 200),
    ],
)
def test_usage_is_priced(usage, cost):
    meter = Meter({"input": 2, "output": 4, "cached_input": 0.5})
    assert meter.usage(TokenCounts.read({"usage": usage})).cost == cost / 1e6


def test_at_the_cap_a_run_saves_and_a_resume_goes_on_counting(paid, new_run):
    whole = new_run("whole", **KEYS | {"judge": llm_judge(paid, price=PRICE, max_concurrency=2)}).train()
    cap, largest = logged(whole)[3] / 2, max(0.4 * a + 1.6 * b for a, b in paid.usage) / 1e6
    paid.usage.clear()
    run = new_run(**KEYS | {"judge": dict(whole.config.judge, max_cost=cap), "save_every_n_steps": None})
    for _ in range(2):  # the second time, it may ask nothing
        with pytest.raises(RunError, match=r"(?s)max_cost is .*saved as of step [23]\."):
            run.train()
        assert cap <= billed(paid)[3].expected < cap + 2 * largest
    assert_same_run(run.set("judge.max_cost=1").train(), whole)
    assert logged(run) == billed(paid)


def test_answers_in_flight_at_the_cap_are_kept(paid, new_run):
    first = threading.Lock()
    paid.answer = lambda q: time.sleep(0.1 if first.acquire(blocking=False) else 0.8) or prefer_shorter(q)
    run = new_run(judge=llm_judge(paid, price=PRICE, max_cost=1e-9, max_concurrency=4), max_steps=1)
    with pytest.raises(RunError, match="max_cost"):
        run.train()
    assert len(paid.usage) == len(paid.requests) == 4
    run.set("judge.max_cost=1").train()
    assert logged(run) == billed(paid) and len(set(questions(paid))) == len(paid.requests)


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_resume_pays_nothing_again_and_logs_what_its_steps_once_cost(paid, new_run, ahead):
    keys = KEYS | {"judge": llm_judge(paid, price=PRICE)}
    ranking = ("sampling.num_samples=4", "sampling.pairs_per_prompt=3", f"sampling.steps_ahead={ahead}")
    whole = new_run("whole", **keys).set(*ranking, "max_steps=4").train()
    count = len(paid.requests)
    resumed = crashed_copy(whole, new_run(**keys).set(*ranking, "max_steps=4"), 1)
    with (resumed.output / "usage/rank_0.jsonl").open("a") as file:
        file.write('\n{"step": 2, "requ')
    assert_same_run(resumed.train(), whole)
    assert len(paid.requests) == count


def test_overwrite_counts_anew_and_keeps_the_answers(paid, new_run):
    run = new_run(judge=llm_judge(paid, price=PRICE)).train()
    assert logged(run.set("overwrite=true", "judge.max_cost=1e-9").train()) == [0, 0, 0, 0]
    assert list(run.output.glob("set_aside/*/usage_rank_0.jsonl"))


def in_a_closure(**keys):
    inner = LLMPairwiseJudge(**keys)
    return SimpleNamespace(compare=lambda rollouts: inner.compare(rollouts))


def test_a_judge_within_a_users_own_is_counted(paid, new_run):
    run = new_run(judge=llm_judge(paid, price=PRICE) | {"_component_": f"{__name__}.in_a_closure"}).train()
    assert logged(run) == billed(paid)


def test_a_judge_that_is_given_to_train_is_counted_and_still_works_afterwards(paid, new_run):
    inner = LLMPairwiseJudge("m", base_url=paid.url, price=PRICE)
    train((run := new_run(max_steps=1)).config, judge=SimpleNamespace(judges=[inner], compare=inner.compare))
    assert logged(run) == billed(paid) and inner.judge("Why?", PAIR.texts) == 1


def test_blocks_with_one_address_and_model_share_their_price_and_rate(paid, new_run, caplog):
    judges = {"a": llm_judge(paid, rubric="R"), "free": llm_judge(paid, model="n")}
    evaluation = {
        "num_prompts": 2,
        "judge": {"_component_": "torchtune_judges.VotePairwiseJudge", "judges": judges},
    }
    run = new_run(judge=llm_judge(paid, price=PRICE, max_cost=1, requests_per_minute=60), eval=evaluation)
    spending = run.recipe().run.spending
    assert [meter.price for meter in spending.meters] == [PRICE, None, PRICE]
    assert (
        spending.budget.rates == {f"m at {paid.url}": 60}
        and f"takes n at {paid.url} to be free" in caplog.text
    )


def test_a_cap_in_the_baselines_sampling_loses_no_answer(paid, new_run):
    first = threading.Lock()
    paid.answer = lambda q: time.sleep(0.1 if first.acquire(blocking=False) else 0.6) or chat("Go on")
    user = {"_component_": USER, "model": "u", "base_url": paid.url, "price": PRICE, "max_cost": 1e-9}
    run = new_run(environment={"user": user, "max_turns": 3}, eval={"num_prompts": 6}, max_steps=1)
    with pytest.raises(RunError, match=r"^The cost has reached"):
        run.train()
    paid.answer = lambda question: chat("Go on")
    assert logged(run.set("environment.user.max_cost=1").train()) == billed(paid)


def test_a_capped_run_goes_on_once_its_server_reports_usage(server, new_run):
    run = new_run(judge=llm_judge(server, price=PRICE, max_cost=1), max_steps=1)
    with pytest.raises(RunError, match="reports no usage"):
        run.train()
    server.counts_tokens = True
    assert run.train().metrics[0]["num_pairs"] > 0


def test_a_cap_is_refused_where_the_server_reports_no_usage(server, caplog):
    with pytest.raises(RunError, match=r"reports no usage.*max_cost"):
        verdict(server, price=PRICE, max_cost=5)
    assert verdict(server, price=PRICE).winner == 1 and caplog.text.count("reports no usage") == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_cost": 5}, "needs a price"),
        ({"price": {"input": 1}}, "lacks output"),
        ({"price": {"input": 1, "ouput": 2}}, 'Did you mean "output"'),
        ({"price": {"input": "$1", "output": 2}}, "price.input must be"),
        ({"requests_per_minute": 0}, "requests_per_minute must be"),
        ({"cache": 3}, "cache must be a path"),
        ({"cache": "prompts.jsonl"}, "cannot be used: file is not a database"),
    ],
)
def test_bad_keys_are_refused_before_anything_is_paid(server, new_run, monkeypatch, keys, message):
    monkeypatch.chdir((run := new_run(judge=llm_judge(server, **keys))).folder)
    monkeypatch.setattr("torchtune_judges.run.base.load_policy", None)
    with pytest.raises(InputError, match=message):
        run.recipe()
    assert not server.requests and (run.folder / "prompts.jsonl").read_text().startswith("{")


def test_the_cache_goes_by_all_that_decides_an_answer(server, tmp_path, monkeypatch):
    def new_requests(model="m", at=server, **keys):
        before = len(at.requests)
        LLMPairwiseJudge(model, base_url=at.url, cache=tmp_path / "cache.sqlite", **keys).compare([PAIR])
        return len(at.requests) - before

    monkeypatch.setenv("KEY", "sk-hunter2")
    server.answer = lambda question: chat("sk-hunter2 says\nA")
    assert [new_requests(api_key_env="KEY"), new_requests(timeout=5, price=PRICE)] == [2, 0]
    changes = [{"model": "n"}, {"rubric": "R"}, {"reasoning": True}, {"request": {"seed": 1}}]
    assert [new_requests(**keys) for keys in changes] == [2, 2, 2, 2]
    with FakeServer() as other:
        assert new_requests(at=other) == 2
    assert "hunter2" not in str(verdict(server, cache=tmp_path / "cache.sqlite"))


def test_threads_with_the_same_question_pay_once(server, tmp_path):
    server.answer = lambda question: time.sleep(0.05) or chat("A")
    judge = LLMPairwiseJudge("m", base_url=server.url, cache=tmp_path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(judge.compare, [[PAIR]] * 4))
    assert len(server.requests) == 2


@pytest.mark.parametrize(("temperature", "copies"), [(0, 1), (1, 2)])
def test_equal_judges_in_a_vote_share_their_answers_unless_they_sample(server, new_run, temperature, copies):
    one = llm_judge(server, request={"temperature": temperature})
    new_run(
        judge={"_component_": "torchtune_judges.VotePairwiseJudge", "judges": {"a": one, "b": one}}
    ).train()
    assert len(server.requests) == copies * len(set(questions(server)))


def test_the_replies_of_a_broken_server_are_not_kept_once_they_stop_a_run(server, new_run):
    server.answer = lambda question: chat("%%%")
    run = new_run(
        judge=llm_judge(server, max_consecutive_failures=4), max_steps=1, judge_while_sampling=False
    )
    with pytest.raises(RunError, match="consecutive"):
        run.train()
    server.answer = prefer_shorter
    assert run.train().metrics[0]["abstain_rate"] == 0


def test_a_preview_projects_the_runs_cost(paid, new_run, capsys):
    keys = {"max_steps": 8, "eval": {"num_prompts": 4, "every_n_steps": 4}}
    run = new_run(judge=llm_judge(paid, price=PRICE), **keys).set("sampling.num_samples=3")
    first, again = (preview(run, capsys, "--json", "--prompts", "8") for _ in range(2))
    assert first["judge/requests"] == len(paid.requests) and again["judge/requests"] == 0
    assert again["estimated_cost"] == first["estimated_cost"] and "cached" in again["estimate_lacks"]
    limited = preview(run, capsys, "--prompts", "8", "judge.max_cost=0.001", "judge.requests_per_minute=1")
    assert "would stop at max_cost" in limited and "3.5 hours" in limited
    run.train()
    assert first["estimated_cost"] == pytest.approx(billed(paid)[3].expected, rel=0.15)


def test_a_stored_cache_and_ledger_still_open(tmp_path, monkeypatch):
    monkeypatch.setattr("torchtune_judges.hosted.client.post", None)
    shutil.copytree(ROOT / "tests/fixtures/hosted_1", folder := tmp_path / "out")
    [result] = LLMPairwiseJudge("m", base_url="http://judge.invalid/v1", cache=folder).compare([PAIR])
    assert result.winner == 1
    assert list(Ledger(RunFolder(folder), 0).entries()) == [[1, 1, 100, 2, 43_200_000]] * 2


def two_process_run(new_run, server, name="run", **keys):
    judge = llm_judge(server, price=PRICE, max_concurrency=2, **keys)
    return new_run(name, **KEYS | {"judge": judge, "batch_size": 2, "save_every_n_steps": 2})


@pytest.mark.slow
def test_the_cost_is_the_servers_own_over_two_processes_and_a_kill(paid, new_run):
    run, killed = two_process_run(new_run, paid), threading.Event()
    held = []

    def answer(question):
        if len(paid.usage) >= 26 and not killed.is_set():  # these get no answer, and are not billed
            held.append(question)
            killed.wait()
            return None, ""
        return prefer_shorter(question)

    paid.answer = answer
    command = run.command(processes=2)
    launcher = psutil.Popen(command, cwd=run.folder, env=ENV, stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: held, launcher)
        time.sleep(1)
    finally:
        for process in [*launcher.children(), launcher]:
            process.kill()
        killed.set()
    assert logged(run.warm(processes=2)) == billed(paid) and "Resuming from" in run.result.stderr
    assert len(paid.requests) == len(set(questions(paid))) + len(held)
    with sqlite3.connect(run.output / "judge_cache.sqlite") as database:
        assert database.execute("SELECT count(*) FROM responses").fetchone() == (len(paid.usage),)
    assert_same_run(run, two_process_run(new_run, paid, "whole").warm(processes=2))


@pytest.mark.slow
def test_the_cap_and_the_rate_hold_over_two_processes(paid, new_run):
    times = []
    paid.answer = lambda question: times.append(time.monotonic()) or prefer_shorter(question)
    run = two_process_run(new_run, paid, max_cost=0.005, requests_per_minute=300).tune(
        processes=2, check=False
    )
    assert "max_cost is 0.005" in run.result.stderr and "is saved as of step" in run.result.stderr
    largest = max(0.4 * a + 1.6 * b for a, b in paid.usage) / 1e6
    assert 0.005 <= billed(paid)[3].expected < 0.005 + 4 * largest
    # Each rank may send at once, and a request may be late by one more turn.
    assert len(times) > 20 and all(b - a > 0.2 * 4 for a, b in zip(times, times[8:], strict=False))
    assert logged(run.warm("judge.max_cost=1", "judge.requests_per_minute=null", processes=2)) == billed(paid)
