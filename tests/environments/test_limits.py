"""An environment cannot hang a run or swamp its machine, and a tool that fails is named."""

import asyncio
import functools
import sqlite3
import threading
import time
from decimal import Decimal

import numpy as np
import pytest

from tests import agents
from tests.runs import assert_same_run, read_jsonl
from tests.support.resuming import crashed_copy
from tests.support.servers import PATCHES, SHAPE, Served
from torchtune_judges import InputError, RewardPairwiseJudge, RunError
from torchtune_judges.environments import calculate
from torchtune_judges.environments.calls import MALFORMED, ONE_AT_A_TIME
from torchtune_judges.environments.tools import Result
from torchtune_judges.reporting.health import ToolFailures

pytestmark = pytest.mark.slow

HERE = "tests.environments.test_limits"
ROWS = [{"prompt": f"Q{i}", "goal": i} for i in range(40)]
REWARDS = {"_component_": "torchtune_judges.RewardPairwiseJudge"}


@pytest.fixture
def tally_run(new_run, agent):
    def run(name="run", factory="tests.agents.Tally", **keys):
        usual = {"model": agent, "rows": ROWS, "judge": REWARDS, "sampling": {"max_new_tokens": 8}}
        return new_run(name, environment={"factory": factory}, **usual | keys)

    return run


def user(messages):
    time.sleep(30)


@pytest.mark.parametrize("name", ["reset", "get_reward", "close", "the user"])
@pytest.mark.parametrize("hang", [lambda: time.sleep(30), lambda: asyncio.sleep(30)], ids=["sync", "async"])
def test_whatever_hangs_is_named_after_the_timeout(tally_run, monkeypatch, name, hang):
    run = tally_run().set("environment.timeout_seconds=0.2")
    recipe = run.set(*[f"environment.user={HERE}.user"] * (name == "the user")).recipe()
    if name != "the user":
        monkeypatch.setattr(agents.Tally, name, lambda self, **row: hang(), raising=False)
    with pytest.raises(RunError, match=rf"row \d+: .*{name} did not return within 0.2 s"):
        recipe.train()


class Counted(agents.Tally):
    lock, now, most = threading.Lock(), 0, 0

    def reset(self, goal):
        with Counted.lock:
            Counted.now += 1
            Counted.most = max(Counted.most, Counted.now)
        return super().reset(goal)

    def close(self):
        with Counted.lock:
            Counted.now -= hasattr(self, "goal")


@pytest.mark.parametrize(
    ("keys", "most"),
    [(["sampling.max_batch_size=4"], 8), (["environment.max_open=6"], 6), (["environment.max_open=1"], 3)],
)
@pytest.mark.parametrize("on_server", [False, True])
def test_only_so_many_environments_are_open_at_once(tally_run, tmp_path, keys, most, on_server):
    model, Counted.most = agents.write_agent(tmp_path / "served", "llama3", **SHAPE), 0
    evaluation = {"num_prompts": 10, "sampling": {"num_samples": 3}}
    run = tally_run(model=model, factory=f"{HERE}.Counted", eval=evaluation, max_steps=1).set(*keys)
    if on_server:
        with Served(model, *PATCHES) as served:
            run.set(f"sampling.server.urls=[{served.url}]").train()
    else:
        run.train()
    assert Counted.now == 0 and 3 <= Counted.most <= most
    assert len(read_jsonl(run.output / "eval/step_000001.jsonl")) == 30


@pytest.mark.parametrize(("act", "warns"), [(lambda n: 1 / 0, True), (lambda n: 1 / (n % 2), False)])
def test_a_tool_whose_calls_all_fail_is_named_at_once(tally_run, monkeypatch, capsys, act, warns):
    """The environment's own tool works meanwhile."""
    monkeypatch.setattr("torchtune_judges.reporting.report.page.draw_charts", lambda runs: [])
    monkeypatch.setattr(agents, "double", agents.tool_that(act))
    run = tally_run(batch_size=16, max_steps=1).set("environment.tools=[tests.agents.double]")
    recipe = run.recipe()
    recipe.train()
    during = capsys.readouterr().err
    recipe.run.finish()
    for text in (during, capsys.readouterr().err, (run.output / "report.html").read_text()):
        assert ("calls of the tool double all failed" in text) == warns
    assert not warns or "times: {'error': 'division by zero'}" in during


def test_a_resume_with_steps_ahead_runs_no_call_again(tally_run, monkeypatch):
    calls, add = [], agents.Tally.add
    noting = functools.wraps(add)(lambda self, number: calls.append(number) or add(self, number))
    monkeypatch.setattr(agents.Tally, "add", noting)
    rewards = {"total": "tests.agents.totals", "count": {"_component_": "tests.fakes.Counting"}}
    keys = {"judge": REWARDS | {"rewards": rewards}, "save_every_n_steps": 1, "keep_last_n_checkpoints": None}
    whole, resumed = (
        tally_run(name, max_steps=4, resume_from_checkpoint=True, **keys).set("sampling.steps_ahead=2")
        for name in "ab"
    )
    assert whole.train() and calls
    calls.clear()
    assert_same_run(crashed_copy(whole, resumed, 2).train(), whole)
    assert not calls


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("reset", np.zeros(3), "reset must return text or None, and returned an array"),
        ("get_reward", np.zeros(3), r"get_reward returned array.*must give a finite number"),
        ("get_reward", 1e308, r"get_reward returned 1e\+308.*within"),
    ],
)
def test_a_value_that_an_environment_may_not_give_is_named(tally_run, monkeypatch, name, value, message):
    monkeypatch.setattr(agents.Tally, name, lambda self, **row: value)
    with pytest.raises(RunError, match=message):
        tally_run().train()


@pytest.mark.parametrize(
    "value", [1e308, -1e200, 10**400, np.ones(2)], ids=lambda value: type(value).__name__
)
def test_so_is_a_reward_that_cannot_be_added_up(value):
    with pytest.raises(InputError, match=r'Reward "r" returned .*within'):
        RewardPairwiseJudge({"r": lambda completions: [value, 0]}).judge("p", ["a", "b"])


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("12345678901234567890.5+1", "12345678901234567891.5"),
        ("0.1234567890123456789*10", "1.234567890123456789"),
        ("1e30+0.5", "1" + "0" * 30 + ".5"),
        ("1/2**30", format(Decimal(2.0**-30), "f")),
        ("1e-400*1e400", None),
        ("1e999999999", None),
        ("10**15/3", "333333333333333.333333"),
    ],
)
def test_the_calculator_is_exact_or_refuses(expression, result):
    if result is None:
        with pytest.raises(ValueError, match="too large"):
            calculate(expression)
    else:
        assert calculate(expression) == result


class Database(agents.Tally):
    def __init__(self):
        self.connection = sqlite3.connect(":memory:")

    def reset(self, goal):
        return super().reset(self.connection.execute("select ?", [goal]).fetchone()[0])

    def get_reward(self):
        return self.connection.execute("select ?", [self.total]).fetchone()[0]

    def close(self):
        self.connection.close()


def test_an_environment_lives_in_one_thread_which_ends_with_it(tally_run):
    before = threading.active_count()
    assert tally_run(factory=f"{HERE}.Database").train().pairs
    time.sleep(0.2)
    assert threading.active_count() <= before + 2


@pytest.mark.parametrize(
    ("cause", "blames_the_tool"),
    [
        ("There is no town here.", True),
        ("There is no token.", True),
        ("There is no tool f.", False),
        (MALFORMED, False),
        (ONE_AT_A_TIME, False),
    ],
)
def test_only_our_own_errors_count_as_the_models_fault(cause, blames_the_tool):
    failures = ToolFailures()
    failures.add([{"role": "tool", "name": "find", "content": Result.error(cause).text}] * 4)
    assert ("the tool find" in failures.active_warnings()[0]) == blames_the_tool
