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
