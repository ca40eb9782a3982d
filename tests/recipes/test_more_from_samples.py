"""Several pairs a prompt, drawing tied prompts less, the entropy, and a schedule that counts steps."""

import random
from collections import Counter
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from torchtune_judges.recipes.online_dpo_distributed import Recipe

from tests.fakes import IS_SHORT
from tests.runs import assert_same_run, assert_same_weights, write_jsonl
from tests.support.blocks import BY_COLUMN
from tests.support.judging import preferring_finished
from tests.support.learning import learning_run
from tests.support.resuming import KEYS, crashed_copy
from tests.tiny import load_hf, plain_dpo_loss
from torchtune_judges import RewardPairwiseJudge
from torchtune_judges.judges import judge_rollouts
from torchtune_judges.judges.adapter import as_judge
from torchtune_judges.records import Rollout

SEVERAL = ("sampling.num_samples=5", "sampling.pairs_per_prompt=6")
SGD = {"_component_": "torch.optim.SGD", "lr": 0.1}
MOSTLY_TIES = [{"prompt": f"Q{i}", "verdict": "tie" if i % 4 else "pair"} for i in range(16)]


def with_pairs(judge, count):
    return replace(as_judge(judge), pairs_per_prompt=count)


def test_each_pair_has_a_real_gap_and_the_samples_are_used_evenly():
    rng = random.Random(0)
    for _ in range(200):
        scores, count = [rng.randint(0, 4) for _ in range(rng.randint(3, 8))], rng.randint(2, 30)
        inner = RewardPairwiseJudge({"given": lambda completions, scores=scores: scores}, margin=1)
        rollout = Rollout.from_texts("Q", list("abcdefgh"[: len(scores)]), {})
        [judgement] = judge_rollouts(with_pairs(inner, count), [rollout])
        possible = {(a, b) for a, x in enumerate(scores) for b, y in enumerate(scores) if x - y > 1}
        assert set(judgement.pairs) <= possible
        assert len(judgement.pairs) == len(set(judgement.pairs)) == min(count, len(possible))
    inner = RewardPairwiseJudge({"given": lambda completions: [0, 1, 1, 0, 1, 0]})
    [judgement] = judge_rollouts(with_pairs(inner, 3), [Rollout.from_texts("Q", list("abcdef"), {})])
    assert sorted(index for pair in judgement.pairs for index in pair) == list(range(6))


def test_the_update_is_that_of_a_plain_loop_and_no_completion_is_scored_twice(new_run, model):
    seen, scored = [], []

    class Recording(Recipe):
        def loss_step(self, pairs):
            seen.extend(pairs)
            with self.run.policy.register_forward_pre_hook(
                lambda _, args: scored.append(len(args[0].targets))
            ):
                return super().loss_step(pairs)

    run = new_run(optimizer=SGD, max_steps=1, micro_batch_tokens=40).set(*SEVERAL).train(Recording)
    assert len(seen) == run.metrics[0]["num_pairs"] > 16 and len(scored) == 4
    distinct = {(tuple(p.prompt_ids), tuple(c.token_ids)) for p in seen for c in (p.chosen, p.rejected)}
    assert sum(scored) == sum(len(ids) for _, ids in distinct)
    plain = load_hf(model)
    plain_dpo_loss(
        plain, load_hf(model), [(p.prompt_ids, p.chosen.token_ids, p.rejected.token_ids) for p in seen]
    ).backward()
    assert_same_weights(
        run.weights, {name: p - 0.1 * p.grad for name, p in plain.named_parameters()}, atol=1e-5
    )


def test_scores_within_the_margin_make_no_pair_beside_a_cut_off_completion():
    inner = RewardPairwiseJudge({"given": lambda completions: [1.0, 1.01, 1.02, 1.0]}, margin=0.05)
    rollout = Rollout.from_texts("Q", list("abcd"), {})
    *finished, last = rollout.completions
    rollout = replace(rollout, completions=(*finished, replace(last, finish_reason="length")))
    [judgement] = judge_rollouts(with_pairs(preferring_finished(inner), 6), [rollout])
    assert {loser for _, loser in judgement.pairs} == {3}


@pytest.mark.slow
def test_overlong_prompts_of_a_large_data_set_are_drawn_less_too(new_run, monkeypatch):
    monkeypatch.setattr("torchtune_judges.data.splits.MAX_SCREENED_ROWS", 0)
    rows = [
        {"prompt": f"Q{i}" + "?" * 99 * (i < 4), "verdict": "tie" if i < 15 else "pair"} for i in range(16)
    ]
    run = new_run(rows=rows, judge=BY_COLUMN, batch_size=16, epochs=5, max_steps=None, shuffle=False)
    metrics = run.set("sampling.skip_tied=true", "dataset.max_prompt_tokens=60").train().metrics
    assert metrics[0]["dropped_prompts"] == 4 and metrics[-1]["dropped_prompts"] in (2, 3)


@pytest.mark.slow
def test_tied_prompts_are_drawn_less_but_not_never_and_a_mixture_keeps_its_shares(new_run, tmp_path):
    parts = {
        name: {"source": write_jsonl(tmp_path / f"{name}.jsonl", rows)}
        for name, rows in [("a", MOSTLY_TIES), ("b", MOSTLY_TIES[1:4])]
    }
    dataset = {"_component_": "torchtune_judges.data.mixture", "parts": parts}
    run = new_run(dataset=dataset, judge=BY_COLUMN, batch_size=19, epochs=24, max_steps=None)
    late = [
        pair
        for pair in run.set("sampling.skip_tied=true", "sampling.max_new_tokens=2").train().pairs
        if pair["step"] > 8
    ]
    assert Counter(pair["dataset"] for pair in late) == {"a": 152, "b": 152}
    draws = Counter(pair["verdict"] for pair in late if pair["dataset"] == "a")
    assert draws["tie"] / draws["pair"] == pytest.approx(12 / 8 / 4, rel=0.35)
    assert len({pair["row"] for pair in late}) > 16


@pytest.mark.slow
@pytest.mark.parametrize("ahead", [0, 2])
@pytest.mark.parametrize("step", [3, 4, 6])
def test_skipping_resumes_exactly(new_run, ahead, step):
    keys = KEYS | {"rows": MOSTLY_TIES, "judge": BY_COLUMN, "epochs": 3, "lr_scheduler_counts": "steps"}
    whole, resumed = (
        new_run(name, **keys).set("sampling.skip_tied=true", f"sampling.steps_ahead={ahead}") for name in "ab"
    )
    assert_same_run(crashed_copy(whole.train(), resumed, step).train(), whole)
    assert max(Counter(pair["row"] for pair in whole.pairs).values()) > 3


def test_two_processes_draw_and_train_as_one_does(new_run):
    keys = KEYS | {"judge": IS_SHORT, "epochs": 3, "optimizer": SGD}
    one, two = (
        new_run(name, batch_size=size, **keys).set(
            "sampling.skip_tied=true", "sampling.num_samples=3", "sampling.pairs_per_prompt=2"
        )
        for name, size in [("a", 4), ("b", 2)]
    )
    assert two.warm(processes=2).pairs == one.train().pairs
    assert max(Counter(pair["row"] for pair in one.pairs).values()) > 3
    assert_same_weights(two.weights, one.weights, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("counts", "last"), [("updates", 1 - 1 / 8), ("steps", 1 - 4 / 8)])
def test_a_schedule_may_count_the_steps_that_tie(new_run, counts, last):
    schedule = {
        "_component_": "torch.optim.lr_scheduler.LinearLR",
        "start_factor": 1,
        "end_factor": 0,
        "total_iters": 8,
    }
    keys = {"rows": MOSTLY_TIES, "judge": BY_COLUMN, "batch_size": 1, "shuffle": False, "max_steps": 5}
    metrics = new_run(lr_scheduler=schedule, lr_scheduler_counts=counts, **keys).train().metrics
    assert [line.get("lr") for line in metrics] == [1e-3, None, None, None, pytest.approx(1e-3 * last)]
    resumed = new_run(lr_scheduler=schedule, lr_scheduler_counts="steps", **keys)
    optimizer = (
        resumed.set("resume_from_checkpoint=true", "max_steps=6", "epochs=2").recipe().run.learner.optimizer
    )
    assert optimizer.param_groups[0]["lr"] == pytest.approx(1e-3 * 3 / 8)


def test_the_entropy_is_that_of_the_policy(new_run, model):
    recipe = (
        new_run(batch_size=8, max_steps=1)
        .set("sampling.num_samples=200", "sampling.max_new_tokens=1")
        .recipe()
    )
    recipe.train()
    prompts = [recipe.run.loader.split.dataset[pair["row"]].token_ids for pair in new_run().pairs]
    plain = load_hf(model)
    exact = fmean(
        torch.distributions.Categorical(logits=plain(torch.tensor([ids])).logits[0, -1]).entropy().item()
        for ids in prompts
    )
    assert new_run().metrics[0]["entropy"] == pytest.approx(exact, abs=0.1)


@pytest.mark.slow
def test_a_run_warns_once_when_its_entropy_collapses(new_run, capsys):
    run = learning_run(new_run).set(
        "optimizer.lr=0.05",
        "loss.beta=0.001",
        "loss._component_=torchtune_judges.losses.DPOLoss",
        "loss.nll_weight=1",
    )
    run.train(report=True)
    assert capsys.readouterr().err.count("Entropy has collapsed") == 1
    assert "Entropy has collapsed" in (run.output / "report.html").read_text()
