import threading

import pytest

from torchtune_judges import RewardPairwiseJudge
from torchtune_judges.judges import as_judge, judge_stream
from torchtune_judges.records import Completion, Prompt, Rollout


def wave(*rows):
    prompts = [Prompt("", [{"role": "user", "content": str(row)}], row=row) for row in rows]
    return [Rollout(prompt, (Completion("a"), Completion("b"))) for prompt in prompts]


def test_a_judge_works_on_one_wave_while_the_next_is_sampled():
    asked = threading.Event()

    class Judge:
        thread_safe = True

        def judge(self, prompt, candidates):
            asked.set()
            return int(prompt) % 2

    def finished_rollouts():
        yield wave(3, 0)
        assert asked.wait(10)
        yield wave(1)

    judgements = judge_stream(as_judge(Judge()), finished_rollouts())
    assert [(j.rollout.prompt.row, j.verdict.winner) for j in judgements] == [(0, 0), (1, 1), (3, 1)]


def test_a_users_reward_gets_the_whole_batch_in_this_thread():
    calls = []

    def reward(completions):
        calls.append((len(completions), threading.current_thread()))
        return [0.0] * len(completions)

    judge_stream(RewardPairwiseJudge({"mine": reward}), [wave(0), wave(1)])
    assert calls == [(4, threading.current_thread())]
    assert RewardPairwiseJudge({"ours": "torchtune_judges.rewards.accuracy_reward"}).thread_safe


def test_an_error_does_not_wait_for_a_call_that_hangs():
    release = threading.Event()

    class Judge:
        def judge(self, prompt, candidates):
            return int(release.wait(60)) if prompt == "0" else 1 // 0

    with pytest.raises(ZeroDivisionError):
        judge_stream(as_judge(Judge()), [wave(0), wave(1)])
    release.set()
