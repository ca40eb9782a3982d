import asyncio
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.judging import constant, preferring_finished, rollout
from torchtune_judges import LengthPairwiseJudge, RewardPairwiseJudge
from torchtune_judges.errors import InputError, RunError

REWARDS = "torchtune_judges.rewards"


@pytest.mark.parametrize(
    ("first", "second", "margin", "outcome", "winner", "scores"),
    [
        ((1, 0), (0, 1), 0, "pair", 0, [1, 0.5]),
        ((1, 0), (0, 4), 0, "pair", 1, [1, 2]),
        ((1, 0), (0, 2), 0, "tie", None, [1, 1]),
        ((1, 0), (0, 1), 0.5, "tie", None, [1, 0.5]),
        ((9, None), (0, 1), 0, "pair", 1, [0, 0.5]),
        ((9, None), (None, 1), 0, "abstain", None, None),
    ],
)
def test_the_higher_weighted_sum_wins(first, second, margin, outcome, winner, scores):
    judge = RewardPairwiseJudge(
        {"a": constant(*first), "b": {"fn": constant(*second), "weight": 0.5}}, margin
    )
    [verdict] = judge.compare([rollout()])
    assert (verdict.outcome, verdict.winner, verdict.scores) == (outcome, winner, scores)
    assert verdict.rewards == {"a": list(first), "b": list(second)}


def test_tensors_and_coroutines_are_accepted():
    async def later(completions, **kwargs):
        return torch.tensor([0.0, 1.0])

    assert RewardPairwiseJudge({"later": later}).judge("Q", ["a", "b"]) == 1


@pytest.mark.parametrize("form", ["trl", "messages"])
def test_an_async_reward_keeps_its_semaphore_from_batch_to_batch_and_thread_to_thread(form):
    semaphore = asyncio.Semaphore(1)

    async def score(completion):
        async with semaphore:
            await asyncio.sleep(0.001)
            return float(len(str(completion)))

    async def reward(completions, **kwargs):
        return await asyncio.gather(*map(score, completions))

    judge = RewardPairwiseJudge({"slow": {"fn": reward, "format": form}})
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: judge.judge("Q", ["a", "bb"]), range(6))) == [1] * 6


@pytest.mark.parametrize(
    "values", [[math.nan, 1.0], torch.tensor([math.nan, 1.0]), [torch.tensor(math.nan), 1]]
)
def test_in_trls_format_nan_is_no_reward(values):
    rewards = {"a": {"fn": lambda completions: values, "format": "trl"}, "b": constant(1, 0)}
    [verdict] = RewardPairwiseJudge(rewards).compare([rollout()])
    assert verdict.rewards["a"] == [None, 1.0] and verdict.winner == 0
    with pytest.raises(InputError, match="returned inf"):
        RewardPairwiseJudge({"a": {"fn": constant(math.inf, 0), "format": "trl"}}).compare([rollout()])


def test_a_direct_call_takes_columns_and_token_ids():
    block = {
        "_component_": f"{REWARDS}.get_soft_overlong_punishment",
        "max_completion_len": 2,
        "soft_punish_cache": 2,
    }
    judge = RewardPairwiseJudge({"correct": f"{REWARDS}.accuracy_reward", "overlong": {"fn": block}})
    assert judge.judge("Q", ["4", "4"], solution=4, completion_ids=[[1, 2], [1]]) == 1
    with pytest.raises(InputError, match='no column "solution", which reward "correct" needs'):
        judge.judge("Q", ["4", "5"])
    with pytest.raises(InputError, match="Pass completion_ids"):
        judge.judge("Q", ["4", "5"], solution=4)


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda completions, n: [1 / x for x in n], RunError, "a.jsonl, row 2: ZeroDivisionError"),
        (lambda completions, n: [x or math.nan for x in n], InputError, "nan for a.jsonl, row 2"),
        (lambda completions, n: [x or "0" for x in n], InputError, "'0' for a.jsonl, row 2"),
        (lambda completions: [1], InputError, "1 values for 4 completions, from a.jsonl, row 1"),
        (lambda completions: None, InputError, "None for 4 completions"),
        (lambda completions, log_extra: log_extra("x", [1]) or [1] * 4, InputError, 'logged as "x" 1 values'),
    ],
)
def test_a_broken_reward_is_named_with_its_row(fn, error, message):
    with pytest.raises(error, match=f'Reward "mine" .*{message}'):
        RewardPairwiseJudge({"mine": fn}).compare([rollout(1, n=1), rollout(2, n=0)])


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        ({}, "at least one"),
        ({"a": {"fn": f"{REWARDS}.accuracy_reward", "wieght": 1}}, 'rewards.a.wieght.*"weight"'),
        ({"a": {"fn": f"{REWARDS}.nothing"}}, "rewards.a.fn: cannot load"),
        ({"a": {"fn": f"{REWARDS}.get_cosine_scaled_reward"}}, "_component_"),
        ({"a": {"fn": constant(), "weight": "1"}}, "rewards.a.weight"),
    ],
)
def test_a_wrong_config_is_refused(rewards, message):
    with pytest.raises(InputError, match=message):
        RewardPairwiseJudge(rewards)


def test_a_finished_completion_can_be_made_to_win():
    reasons = [("length", "stop"), ("length", "length"), ("stop", "stop")]
    verdicts = preferring_finished(LengthPairwiseJudge("shorter")).compare(
        [rollout(reasons=r) for r in reasons]
    )
    assert [verdict.winner for verdict in verdicts] == [1, 0, 0]


def test_trls_reward_works_unchanged():
    trl_rewards = pytest.importorskip("trl.rewards")
    judge = RewardPairwiseJudge({"correct": trl_rewards.accuracy_reward})
    assert judge.judge("Q", [r"\boxed{5}", r"\boxed{4}"], solution=r"\boxed{4}") == 1
