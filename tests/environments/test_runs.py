"""Whole runs with episodes."""

import json
import random
import threading
from statistics import fmean

import pytest
import torch
from datasets import Dataset

from examples import grpo
from tests import agents
from tests.fake_server import chat
from tests.runs import assert_same_run, assert_same_weights, read_jsonl
from tests.soak import kill_once
from tests.support.evaluations import evaluated
from tests.support.judging import llm_judge
from tests.support.preview import preview
from tests.support.resuming import KEYS, crashed_copy
from tests.support.servers import PATCHES, SHAPE, Served
from tests.tiny import load_hf
from torchtune_judges import RewardPairwiseJudge, train
from torchtune_judges.cli import main
from torchtune_judges.errors import InputError

ROWS = [{"prompt": f"Q{i}", "goal": 30 + i} for i in range(12)]
REWARDS = "torchtune_judges.judges.RewardPairwiseJudge"
TOTALS = {"_component_": REWARDS, "rewards": {"totals": "tests.agents.totals"}}
ENVIRONMENT = {
    "tools": [{"_component_": "tests.agents.jittery", "seconds": 0.01}],
    "factory": "tests.agents.Tally",
    "patience_seconds": 30,  # for a busy machine
    "max_added_tokens": 300,
}


@pytest.fixture
def agent_run(new_run, agent):
    usual = {"model": agent, "rows": ROWS, "judge": TOTALS, "environment": ENVIRONMENT}
    return lambda name="run", **keys: new_run(name, **usual | {"sampling": {"max_new_tokens": 16}} | keys)


def assert_in_step(run):
    assert max(line.get("sampler_gap", 0) for line in run.metrics) < 1e-4
    assert fmean(line["turns"] for line in run.metrics) > 1.2 and abs(run.metrics[-1]["kl"]) > 0.01


@pytest.mark.slow
def test_it_learns_from_the_environments_reward_alone(agent_run):
    keys = {"batch_size": 12, "max_steps": 10, "epochs": 10, "rows": [row | {"goal": 500} for row in ROWS]}
    run = agent_run(judge={"_component_": REWARDS}, environment={"factory": "tests.agents.Tally"}, **keys)
    totals = [500 + line["rewards/Tally"] for line in run.set("optimizer.lr=1e-2").train().metrics]
    assert fmean(totals[-2:]) > 2 * fmean(totals[:2])
    assert_in_step(run)


def test_the_logs_the_report_evaluation_and_preview_show_the_turns(agent_run, capsys):
    run = agent_run(eval={"num_prompts": 4, "keep_best": "eval/rewards/Tally"})
    shown = preview(run, capsys, "--json", "--prompts", "4")["examples"]
    main(["preview", "--config", str(run.folder / "config.yaml")])
    assert "\n              tool: " in capsys.readouterr().out
    run.train(report=True)
    assert [one["messages"] for prompt in shown for one in prompt["samples"] if one["role"] == "chosen"]
    episodes = [messages for pair in run.pairs[:4] for messages in pair["messages"]]
    assert sorted(map(json.dumps, episodes)) == sorted(
        json.dumps(s["messages"]) for p in shown for s in p["samples"]
    )
    messages = [message for episode in episodes for message in episode]
    assert {key: run.metrics[0][key] for key in ("turns", "tool_calls", "tool_errors")} == {
        "turns": sum(m["role"] == "assistant" for m in messages) / 8,
        "tool_calls": sum(len(m.get("tool_calls", ())) for m in messages) / 8,
        "tool_errors": sum(m["role"] == "tool" and "error" in m["content"] for m in messages) / 8,
    }
    assert "assistant calls: add({&#34;number" in (run.output / "report.html").read_text()
    again = read_jsonl(evaluated(run)[1] / "metrics.jsonl")[0]
    assert all(
        again[key] == run.metrics[-1][key] for key in ("eval/turns", "eval/rewards/Tally", "eval/win_rate")
    )
    assert (run.output / "best/config.json").exists()


@pytest.mark.slow
def test_each_kind_of_judge_sees_the_episode(agent_run, server):
    seen = {}

    def reward(prompts, completions, completion_ids, environments, **kwargs):
        seen["rewards"] = list(zip(prompts, completions, environments, strict=True))
        return list(map(len, completion_ids))

    class Reader:
        def judge(self, prompt, candidates):
            seen.setdefault("texts", []).extend(candidates)
            return 0

    config = agent_run(max_steps=1, overwrite=True).config
    for judge in (RewardPairwiseJudge({"any": reward}), Reader()):
        train(config, judge=judge)
    assert all(prompt.endswith(f" Reach {environment.goal}.") for prompt, _, environment in seen["rewards"])
    result = next(m for _, messages, _ in seen["rewards"] for m in messages if m["role"] == "tool")
    assert result.keys() == {"role", "name", "content"}
    assert any(f"\ntool: {result['content']}\n" in text for text in seen["texts"])
    server.answer = lambda _: chat("A")
    agent_run(
        "llm",
        judge={"_component_": "torchtune_judges.LLMPairwiseJudge", "model": "m", "base_url": server.url},
        max_steps=1,
    ).train()
    assert any(f"\ntool: {result['content']}\n" in one["messages"][0]["content"] for one in server.requests)


@pytest.mark.slow
@pytest.mark.parametrize("ahead", [0, 2])
def test_it_resumes_exactly(agent_run, ahead):
    keys = KEYS | {"rows": ROWS, "judge": TOTALS}
    whole, resumed = (agent_run(name, **keys).set(f"sampling.steps_ahead={ahead}") for name in "ab")
    assert_same_run(crashed_copy(whole.train(), resumed, 3).train(), whole)


@pytest.mark.slow
def test_everything_at_once_on_two_processes_is_killed_and_resumes_exactly(agent_run, tmp_path):
    """LoRA, a hybrid family, a mixture whose parts have their own environments, and sampling ahead."""
    model = agents.write_agent(tmp_path / "hybrid", "lfm2")
    parts = {}
    for name in ("plain", "tracked"):
        (path := tmp_path / f"{name}.jsonl").write_text(
            "".join(
                json.dumps(row | {"environment": name, "prompt": name + row["prompt"]}) + "\n" for row in ROWS
            )
        )
        parts[name] = {"source": str(path)}
    factories = {"plain": "tests.agents.Tally", "tracked": "tests.agents.Tally"}
    keys = KEYS | {
        "model": model,
        "judge": TOTALS,
        "dataset": {"_component_": "torchtune_judges.data.mixture", "parts": parts},
        "environment": ENVIRONMENT | {"factory": factories},
        "lora": {"rank": 4},
        "batch_size": 2,
        "epochs": 4,
        "max_steps": 10,
        "max_steps_per_epoch": 3,
    }
    more = ["sampling.num_samples=3", "sampling.pairs_per_prompt=2", "sampling.skip_tied=true"]
    whole, killed = (
        agent_run(name, **keys).set("sampling.steps_ahead=1", "optimizer.lr=1e-2", *more) for name in "ab"
    )
    kill_once(killed, random.Random(0), during_save=False, after_step=3)
    assert len(killed.metrics) < 10
    assert_same_run(killed.warm(processes=2), whole.warm(processes=2))
    assert "Resuming from" in killed.result.stderr
    assert whole.metrics[0]["sampler_gap"] < 1e-4 < whole.metrics[-1]["sampler_gap"]
    assert sum(line["plain/tool_calls"] for line in whole.metrics) > 0


@pytest.mark.slow
def test_episodes_run_on_a_server(agent_run, tmp_path):
    model = agents.write_agent(tmp_path / "served", "llama3", **SHAPE)
    with Served(model, *PATCHES) as served:
        plain, ahead = (
            agent_run(name, model=model, eval={"num_prompts": 2})
            .set(f"sampling.server.urls=[{served.url}]", f"sampling.steps_ahead={steps}", "optimizer.lr=1e-4")
            .train()
            for name, steps in [("a", 0), ("b", 1)]
        )
    assert_in_step(plain)
    assert ahead.pairs[:4] == plain.pairs[:4] and ahead.metrics[-1]["lag"] == 1


@pytest.mark.slow
def test_a_run_on_a_server_that_ends_closes_the_environments_in_play(agent_run, tmp_path, monkeypatch):
    model, release = agents.write_agent(tmp_path / "served", "llama3", **SHAPE), threading.Event()
    monkeypatch.setattr(agents.Tracked, "made", [])
    with Served(model, *PATCHES) as served:
        run = agent_run(model=model, environment=ENVIRONMENT | {"factory": "tests.agents.Tracked"})
        recipe = run.set(f"sampling.server.urls=[{served.url}]").recipe()
        earlier, waiting = len(agents.Tracked.made), threading.Semaphore(0)
        monkeypatch.setattr(recipe.run.sampler.pool, "sample", lambda *_: waiting.release() or release.wait())
        with pytest.raises(KeyError), recipe.run.saving_on_stop():
            recipe.run.sampler._submit(next(next(iter(recipe.run.loader))[1]), (0, 1), 2)
            assert all(waiting.acquire(timeout=30) for _ in range(8))
            raise KeyError
        closings = [environment.closings for environment in agents.Tracked.made[earlier:]]
        release.set()
    assert closings == [1] * 8


@pytest.mark.slow
def test_a_fork_and_a_user_on_a_server_need_no_change(agent_run, server):
    server.answer = lambda _: chat("Go on.")
    user = {"_component_": "torchtune_judges.environments.LLMUser", "model": "m", "base_url": server.url}
    run = agent_run(environment={"user": user | {"instructions": "Want {goal}."}, "max_turns": 2})
    run.config.judge = {"_component_": "torchtune_judges.LengthPairwiseJudge"}
    train(run.config, recipe=grpo.Recipe)
    assert all(line["sampler_gap"] < 1e-4 and line["out_of_turns_rate"] > 0.5 for line in run.metrics)
    for pair in run.pairs:
        own = [
            sum(len(m["content"]) for m in messages if m["role"] == "assistant")
            for messages in pair["messages"]
        ]
        assert pair["scores"] == [-length for length in own]


@pytest.mark.parametrize(
    ("keys", "overrides", "message"),
    [
        ({"rows": [{"prompt": "Q"}]}, [], 'no column "goal", which environment.factory\'s reset needs'),
        ({}, ["dataset.rendered=true"], "environment cannot go with dataset.rendered"),
        (
            {"environment": None, "judge": {"_component_": REWARDS}},
            [],
            "unless the environment has get_reward",
        ),
        (
            {
                "environment": {"factory": {"a": "tests.agents.Tally"}},
                "rows": [{"prompt": "Q", "environment": "b"}],
            },
            [],
            'row 1: no factory is called "b"',
        ),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(agent_run, monkeypatch, keys, overrides, message):
    monkeypatch.setattr("torchtune_judges.run.base.load_policy", None)
    with pytest.raises(InputError, match=message):
        agent_run(**keys).set(*overrides).recipe()


@pytest.mark.slow
def test_the_same_environment_runs_in_trls_grpo_trainer(agent, tmp_path, monkeypatch):
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    tokenizer = AutoTokenizer.from_pretrained(agent, padding_side="left")
    calls = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
    calls |= {
        "content_args": {"allow_non_json": True},
        "transform": {"type": "function", "function": "{content}"},
    }
    tokenizer.response_template = {
        "defaults": {"role": "assistant"},
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {"tool_calls": calls, "content": {}},
    }
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS]
    sizes = {
        "per_device_train_batch_size": 8,
        "num_generations": 2,
        "max_completion_length": 80,
        "max_steps": 1,
    }
    args = GRPOConfig(
        str(tmp_path), use_cpu=True, bf16=False, report_to=[], save_strategy="no", logging_steps=1, **sizes
    )
    torch.manual_seed(0)
    trainer = GRPOTrainer(
        load_hf(agent),
        args=args,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        environment_factory=agents.Tally,
    )
    trainer.train()
    assert "rewards/Tally/mean" in trainer.state.log_history[0]
    assert any(environment.total for environment in trainer.environments)


@pytest.mark.slow
def test_group_ranking_resumes_exactly_with_tools_steps_ahead_and_two_processes(agent_run, server):
    keys = {key: KEYS[key] for key in ("resume_from_checkpoint", "save_every_n_steps")}
    keys |= {"judge": llm_judge(server), "batch_size": 2, "epochs": 3, "max_steps": 8}
    ranking = ["sampling.num_samples=5", "sampling.pairs_per_prompt=3", "sampling.steps_ahead=1"]
    whole, killed = (agent_run(name, **keys).set(*ranking) for name in "ab")
    kill_once(killed, random.Random(0), during_save=False, after_step=2)
    assert len(killed.metrics) < 8
    killed.warm(processes=2), whole.warm(processes=2)
    assert "Resuming from" in killed.result.stderr and killed.pairs == whole.pairs
    assert_same_weights(killed.weights, whole.weights)
    assert all(line["num_pairs"] > line["num_prompts"] and line["tool_calls"] for line in whole.metrics[:2])
