"""Rollouts to judge, and short ways to get a verdict or a reward."""

from dataclasses import replace

from torchtune_judges import LLMPairwiseJudge
from torchtune_judges.judges.adapter import as_judge
from torchtune_judges.records import Completion, Prompt, Rollout

PAIR = Rollout.from_texts("Why?", ["A long answer.", "Short."], {})


def verdict(server, rollout=PAIR, **keys):
    return LLMPairwiseJudge("m", base_url=server.url, **keys).compare([rollout])[0]


def rollout(row=0, reasons=("stop", "stop"), **columns):
    prompt = Prompt("Q", [{"role": "user", "content": "Q"}], columns, origin=f"a.jsonl, row {row}")
    return Rollout(prompt, (Completion("a", [1], reasons[0]), Completion("bb", [2, 3], reasons[1])))


def constant(*values):
    return lambda completions: list(values)


def preferring_finished(judge):
    return replace(as_judge(judge), prefer_finished=True)


def rubric_judge(server, criteria, others=None, **keys):
    """The block of a judge with the reward "rubric", which `server` grades."""
    fn = {"_component_": "torchtune_judges.rewards.get_rubric_reward", "model": "m", "base_url": server.url}
    rewards = {"rubric": {"fn": fn | {"criteria": criteria, **keys}}, **(others or {})}
    return {"_component_": "torchtune_judges.RewardPairwiseJudge", "rewards": rewards}


def llm_judge(server, **keys):
    return {"_component_": "torchtune_judges.LLMPairwiseJudge", "model": "m", "base_url": server.url, **keys}
