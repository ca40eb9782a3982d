"""Verdicts that would otherwise train on noise, or hide why they did not."""

import itertools
import threading
import time
from dataclasses import replace

import pytest
import torch

from tests.fakes import Coin, Counting
from tests.support.judging import constant, preferring_finished, rollout
from torchtune_judges import LLMPairwiseJudge, PriorityPairwiseJudge, RewardPairwiseJudge
from torchtune_judges.errors import RunError
from torchtune_judges.judges import as_judge, judge_rollouts, judge_stream
from torchtune_judges.judges.adapter import judge_both_orders
from torchtune_judges.judges.state import copy_state, load_state
from torchtune_judges.records import Prompt, Rollout
from torchtune_judges.reporting.pair_log import judging_metrics, pair_line


def texts(*candidates):
    return Rollout.from_texts("p", candidates, {})


def test_equal_texts_are_never_a_pair():
    judge = RewardPairwiseJudge({"n": constant(0, 9, 3)})
    assert judge_rollouts(judge, [texts("a", "a", "b")])[0].rejected.text == "b"
    assert RewardPairwiseJudge({"n": constant(0, 9)}).compare([texts("a", "a")])[0].outcome == "tie"
    assert judge_rollouts(Coin(), [texts("a", "a")])[0].verdict.outcome == "tie"


def test_a_reward_that_is_only_logged_makes_no_tie():
    judge = RewardPairwiseJudge({"logged": {"fn": constant(1, 2), "weight": 0}, "real": constant(None, None)})
    assert judge.compare([rollout()])[0].outcome == "abstain"


def test_a_group_without_a_winner_still_logs_its_failures(server):
    server.answer = lambda question: (400, "{}")
    judgements = judge_rollouts(LLMPairwiseJudge("m", base_url=server.url), [texts(*"abcd")])
    assert judging_metrics(judgements)["judge/reply_failed"] == 4
    assert "400" in pair_line(1, judgements[0])["extra"]["reply"][0]


def test_a_group_that_ties_still_logs_its_rewards():
    judge = PriorityPairwiseJudge(
        {"first": RewardPairwiseJudge({"one": lambda completions: [1] * len(completions)})}
    )
    assert judging_metrics(judge_rollouts(judge, [texts(*"abcd")]))["rewards/first/one"] == 1


@pytest.mark.parametrize("overlap", [None, True])
def test_a_judge_that_is_not_thread_safe_gets_one_call_at_a_time(overlap):
    class Alone:
        thread_safe, busy = False, threading.Lock()

        def judge(self, prompt, candidates):
            assert self.busy.acquire(blocking=False)
            time.sleep(0.005)
            self.busy.release()
            return 1

    judgements = judge_stream(as_judge(Alone()), [[texts("a", "b")] * 4] * 4, overlap)
    assert [judgement.verdict.winner for judgement in judgements] == [1] * 16


def test_both_orders_score_each_completion_once():
    reward = Counting()
    judge_both_orders(PriorityPairwiseJudge({"only": RewardPairwiseJudge({"n": reward})}), [rollout()])
    assert reward.seen == 2


def test_state_is_found_inside_other_judges_and_leaves_a_modules_weights_out():
    class Scaled(torch.nn.BatchNorm1d):
        def forward(self, completions):
            return [0.0] * len(completions)

    def judge(*rewards):
        inner = RewardPairwiseJudge(dict(zip("ab", rewards, strict=True)))
        return preferring_finished(PriorityPairwiseJudge({"first": inner}))

    old, new = (Counting(), Scaled(1)), (Counting(), Scaled(1))
    old[0].seen, old[1].running_mean[0] = 7, 3
    load_state(judge(*new), state := copy_state(judge(*old)))
    assert (new[0].seen, new[1].running_mean.item()) == (7, 3) and "weight" not in state["first/b/Scaled"]


@pytest.mark.parametrize("scores", sorted(set(itertools.permutations([0, 0, 1, 5]))))
def test_with_prefer_finished_every_finished_completion_scores_higher(scores):
    both = rollout(reasons=("stop", "length")).completions + rollout(reasons=("length", "stop")).completions
    judge = preferring_finished(RewardPairwiseJudge({"n": constant(*scores)}))
    completions = tuple(replace(completion, text=str(i)) for i, completion in enumerate(both))
    [verdict] = judge.compare([Rollout(rollout().prompt, completions)])
    assert min(verdict.scores[0], verdict.scores[3]) > max(verdict.scores[1:3])
    assert verdict.scores[0] - verdict.scores[3] == scores[0] - scores[3]


@pytest.mark.parametrize("score", [lambda c: "+" in c, len, lambda c: c == "1+1", lambda c: c.count("+")])
def test_a_reward_written_for_text_gets_a_hint_or_trls_form(caplog, score):
    def reward(completions):
        return [float(score(completion)) for completion in completions]

    assert RewardPairwiseJudge({"r": {"fn": reward, "format": "trl"}}).judge("p", ["2", "1+1"]) == 1
    assert not caplog.text
    judge = RewardPairwiseJudge({"r": reward})
    assert [judge.judge("p", ["2", "1+1"]) for _ in range(2)] == [0, 0]
    assert caplog.text.count("format: trl") == 1


def test_a_reward_for_messages_gets_no_hint_and_one_that_fails_on_them_does(caplog):
    chat = [{"role": "user", "content": "p"}]
    reward = {"fn": lambda completions: [len(c) * len(c[0]["content"]) for c in completions], "format": "trl"}
    [verdict] = RewardPairwiseJudge({"r": reward}).compare(
        [Rollout(Prompt(chat, chat), rollout().completions)]
    )
    assert verdict.winner == 1 and not caplog.text
    with pytest.raises(RunError, match="format: trl"):
        RewardPairwiseJudge({"r": lambda completions: [c.strip() for c in completions]}).compare([rollout()])
