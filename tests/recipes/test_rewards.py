from statistics import fmean

import pytest

from torchtune_judges.errors import InputError


def reward_judge(**rewards):
    return {"_component_": "torchtune_judges.judges.RewardPairwiseJudge", "rewards": rewards}


def test_rewards_get_clean_completions_and_reach_the_logs(new_run):
    rows = [{"prompt": f"Q{n}", "number": n} for n in range(20)]
    run = new_run(
        rows=rows, judge=reward_judge(size={"fn": "tests.fakes.checked_length"}), eval={"num_prompts": 4}
    )
    run.train()
    for pair in run.pairs:
        assert (
            pair["rewards"]["size"]
            == pair["scores"]
            == pair["tokens"]
            == sorted(pair["tokens"], reverse=True)
        )
        assert pair["extra"]["odd"] == [n % 2 == 1 for n in pair["tokens"]]
    first = [n for pair in run.pairs[:4] for n in pair["tokens"]]
    assert (run.metrics[0]["rewards/size"], run.metrics[0]["judge/odd"]) == (
        fmean(first),
        sum(n % 2 for n in first),
    )
    for prefix in ("eval/", "eval/start/"):
        assert run.metrics[-1][f"{prefix}rewards/size"] == run.metrics[-1][f"{prefix}completion_tokens"]


def test_a_missing_column_is_reported_before_the_model_loads(new_run, monkeypatch):
    monkeypatch.setattr("torchtune_judges.models.files.ModelFiles.weights", lambda _: pytest.fail("read"))
    with pytest.raises(InputError, match=r'row 1: no column "solution", which reward "correct" needs'):
        new_run(judge=reward_judge(correct="torchtune_judges.rewards.accuracy_reward")).recipe()


@pytest.mark.slow
def test_a_run_of_ties_says_what_to_try(new_run, capsys):
    rows = [{"prompt": f"Q{n}", "solution": 123456} for n in range(20)]
    new_run(
        rows=rows, judge=reward_judge(correct="torchtune_judges.rewards.accuracy_reward"), max_steps=5
    ).train()
    assert "In steps 1 to 5, 100% of prompts tied" in capsys.readouterr().err


def test_prefer_finished_overrules_the_judge(new_run):
    run = new_run(prefer_finished=True, batch_size=12).set("judge.objective=longer").train()
    mixed = [pair for pair in run.pairs if len(set(pair["finish_reasons"])) == 2]
    assert mixed and all(pair["finish_reasons"][0] == "stop" and pair["outcome"] == "pair" for pair in mixed)
