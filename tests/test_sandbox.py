"""What a program cannot reach or use up. Each flood is finite, so a broken limit only fails its test."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from itertools import pairwise

import psutil
import pytest

from tests import agents
from tests.runs import ENV, assert_same_run
from tests.support.blocks import rewarded
from tests.support.resuming import KEYS, crashed_copy
from tests.support.sandbox import needs_sandbox
from torchtune_judges.environments import get_python_tool
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.rewards import get_code_reward
from torchtune_judges.sandbox import Sandbox

CODE_REWARD = {"fn": {"_component_": "torchtune_judges.rewards.get_code_reward"}}
PYTHON_TOOL = {"_component_": "torchtune_judges.environments.get_python_tool"}


@pytest.fixture(scope="module")
def sandbox():
    return Sandbox(timeout=3, memory_mb=256, packages=[], workers=2)


def sandboxes(parent=None):
    """Finds this process's children that are sandboxes, with all within them."""
    outer = [one for one in psutil.Process(parent).children() if one.name() == "bwrap"]
    return [one for process in outer for one in (process, *process.children(recursive=True))]


def running(processes):
    return [one for one in processes if one.is_running() and one.status() != psutil.STATUS_ZOMBIE]


def wait_for_program(parent=None):
    for _ in range(3000):
        if len(found := sandboxes(parent)) == 3 and found[-1].num_threads() > 1:
            return found
        time.sleep(0.01)
    raise TimeoutError


SLEEPER = "import threading, time\nthreading.Thread(target=time.sleep, args=[20]).start()"


@needs_sandbox
def test_it_sees_no_file_variable_or_server_of_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("OUR_SECRET", "hunter2")
    sandbox = Sandbox(5, 256, [], 1)
    (tmp_path / "secret").write_text("hunter2")
    for path in (tmp_path / "secret", __file__, pytest.__file__, "/etc/passwd", "/proc/1/environ"):
        assert "FileNotFoundError" in sandbox.run(f"open({str(path)!r})").failure
    assert "OUR_SECRET" not in (variables := sandbox.run("import os; print(os.environ)").stdout)
    assert "HOME" in variables
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        assert sandbox.run(f"import socket; socket.create_connection({server.getsockname()}, 1)").failure
        with pytest.raises(BlockingIOError):
            server.accept()


@needs_sandbox
def test_it_writes_only_to_a_tmp_of_its_own(sandbox):
    assert sandbox.run("open('a', 'w').write('x'); print(open('/tmp/a').read())").stdout == "x\n"
    assert sandbox.run("import os; print(os.listdir('/tmp'))").stdout == "[]\n"
    for folder in ("/", "/dev", "/sandbox", os.path.dirname(os.__file__)):
        assert "Read-only" in sandbox.run(f"open({folder!r} + '/written_by_a_test', 'w')").failure


@needs_sandbox
@pytest.mark.parametrize(
    ("program", "failure"),
    [
        ("import time\nend = time.time() + 20\nwhile time.time() < end: pass", "ran for over 3 s"),
        ("import os, time\nos.close(1); os.close(2); time.sleep(20)", "ran for over 3 s"),
        ("for _ in range(20_000): print('x' * 1000)", "printed over"),
        ("import sys\nfor _ in range(20_000): print('x' * 1000, file=sys.stderr)", "printed over"),
        ("x = [bytearray(2**24) for _ in range(32)]", "MemoryError"),
        ("import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "ValueError"),
        ("for n in range(100): open(str(n), 'wb').write(bytes(2**20))", "No space left"),
        ("import ctypes\nassert ctypes.CDLL(None).memfd_create(b'', 0) >= 0", "AssertionError"),
        (
            "import os, time\nfor _ in range(50):\n    if not os.fork(): time.sleep(20); os._exit(0)",
            "PermissionError",
        ),
        ("import subprocess, sys\nsubprocess.run([sys.executable, '-V'])", "PermissionError"),
        (
            "import threading as t, time\nt.stack_size(2**16)\n"
            "for _ in range(200): t.Thread(target=time.sleep, args=[20]).start()",
            "over 64 threads",
        ),
    ],
)
def test_a_flood_ends_at_its_limit_and_leaves_nothing(sandbox, program, failure):
    files = psutil.Process().num_fds()
    outcome = sandbox.run(program)
    assert failure in outcome.failure and len(outcome.stdout) < 2**21
    assert not sandboxes() and psutil.Process().num_fds() == files


@needs_sandbox
def test_threads_asyncio_and_named_packages_work_and_runs_repeat(sandbox):
    threaded = "import asyncio\nprint(asyncio.run(asyncio.to_thread(int, '7')), file=open('/dev/null', 'w'))"
    assert sandbox.run(threaded).failure is None
    draws = "import random; print(random.random(), list({'a', 'b', 'c', 'd', 'e'}))"
    assert sandbox.run(draws).stdout == sandbox.run(draws).stdout != ""
    assert "ModuleNotFoundError" in sandbox.run("import sympy").failure
    assert Sandbox(60, 1024, ["sympy"], 1).run("import sympy; print(sympy.sqrt(8))").stdout == "2*sqrt(2)\n"


@needs_sandbox
def test_a_killed_trainer_takes_its_sandboxes_along():
    script = f"from torchtune_judges.sandbox import Sandbox; Sandbox(30, 256, [], 1).run({SLEEPER!r})"
    with subprocess.Popen([sys.executable, "-c", script], env=ENV) as trainer:
        inside = wait_for_program(trainer.pid)
        trainer.kill()
    psutil.wait_procs(inside, timeout=2)
    assert not running(inside)


@needs_sandbox
def test_a_sandbox_that_is_killed_from_outside_gives_no_reward():
    reward, inside = get_code_reward(timeout=30), []
    killer = threading.Thread(
        target=lambda: inside.extend(wait_for_program()) or inside[0].send_signal(signal.SIGKILL)
    )
    killer.start()
    assert reward([SLEEPER], test_cases=[[{"input": "", "output": "1"}]]) == [None]
    killer.join()
    psutil.wait_procs(inside, timeout=2)
    assert not running(inside)


def fake_bwrap(folder, monkeypatch, script):
    (folder / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))


@needs_sandbox
def test_one_that_stops_starting_gives_no_reward_and_then_ends_the_run(tmp_path, monkeypatch):
    real = subprocess.check_output(["which", "bwrap"], text=True).strip()
    fake_bwrap(tmp_path, monkeypatch, f'exec {real} "$@"')
    reward, logged = get_code_reward(), {}
    fake_bwrap(tmp_path, monkeypatch, "echo 'bwrap: No space left on device' >&2; exit 1")
    assert reward(["f = 1"], test_list=[["assert f"]], log_extra=logged.__setitem__) == [None]
    assert logged == {"code_failure": ["bwrap: No space left on device."], "sandbox_failed": [True]}
    with pytest.raises(RunError, match="sandbox failed on 20 consecutive prompts"):
        reward(["f = 1"] * 20, test_list=[[f"assert f == {n}"] for n in range(20)])


@pytest.mark.parametrize(
    "keys", [{"judge": rewarded(tests=CODE_REWARD)}, {"environment": {"tools": [PYTHON_TOOL]}}]
)
@pytest.mark.parametrize("script", [None, "echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1"])
def test_without_a_sandbox_a_run_is_refused_before_the_model_is_opened(
    new_run, tmp_path, monkeypatch, keys, script
):
    fake_bwrap(tmp_path, monkeypatch, script) if script else monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(
        InputError, match=f"{'uid map' if script else 'not on the PATH'}.*apt install bubblewrap"
    ):
        new_run(model=tmp_path / "no_model", **keys).recipe()


@needs_sandbox
def test_the_tool_returns_what_is_printed_or_why_it_failed():
    run_python = get_python_tool(timeout=1)
    assert run_python("print('a')\nx = 6\nx * 7") == "a\n42"
    assert run_python("x = 1") == "The program printed nothing."
    with pytest.raises(RuntimeError, match=r"^NameError.*'x'.*\nBefore that, it printed:\nb$"):
        run_python("print('b'); x")
    with pytest.raises(RuntimeError, match=r"ran for over 1 s.*\n.*\nc$"):
        run_python(f"print('c')\n{SLEEPER}")
    with pytest.raises(RuntimeError, match=r"^ValueError: a b$"):
        run_python("raise ValueError('a\\nb')")


@needs_sandbox
def test_a_row_without_tests_is_refused_by_its_number(new_run):
    rows = [{"prompt": "a", "test_list": ["assert f()"]}, {"prompt": "b", "test_list": []}]
    with pytest.raises(InputError, match=r"prompts\.jsonl, row 2: the row has no tests"):
        new_run(rows=rows, judge=rewarded(tests=CODE_REWARD)).recipe()


@needs_sandbox
def test_the_tool_and_the_reward_train_on_two_processes_and_resume_exactly(new_run, tmp_path, monkeypatch):
    calls = [agents.call_text("run_python", code=f"{n} ** 2") for n in range(40)]
    monkeypatch.setattr(agents, "CALLS", calls + [f"\nprint(1) # {n}\n" for n in range(60)])
    rows = [{"prompt": f"Q{i}", "test_cases": [{"input": "", "output": "1"}]} for i in range(12)]
    keys = KEYS | {"rows": rows, "judge": rewarded(tests=CODE_REWARD), "batch_size": 2, "epochs": 1}
    keys |= {"environment": {"tools": [PYTHON_TOOL], "patience_seconds": 60}}
    keys |= {
        "model": agents.write_agent(tmp_path / "coder"),
        "sampling": {"num_samples": 16, "max_new_tokens": 5},
    }
    whole = new_run("whole", **keys).warm(processes=2)
    episodes = [messages for line in whole.pairs for messages in line["messages"]]
    results = [
        (eval(turn["tool_calls"][0]["function"]["arguments"]["code"]), int(reply["content"]))
        for messages in episodes
        for turn, reply in pairwise(messages)
        if turn.get("tool_calls")
    ]
    assert results and all(expected == given for expected, given in results)
    assert sum(line["num_pairs"] for line in whole.metrics) > 0
    assert_same_run(crashed_copy(whole, new_run("resumed", **keys), 1).warm(processes=2), whole)
