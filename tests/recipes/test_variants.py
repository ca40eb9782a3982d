import math

import pytest
from omegaconf import OmegaConf

from tests.runs import ROOT, assert_same_run, assert_same_weights
from tests.support.blocks import BY_COLUMN
from tests.support.learning import assert_learns_to_be_brief, learning_run
from tests.support.resuming import KEYS, crashed_copy

pytestmark = pytest.mark.slow

DIALS = ["sampling.sync_every_n_steps=3", "reference.sync_every_n_steps=2", "reference.mix=0.5"]


def test_a_loss_that_needs_no_reference_loads_none_and_learns(new_run):
    # A shorter completion is the likelier one by far to begin with, so only a wide hinge is ever active.
    run = learning_run(new_run, loss={"_component_": "torchtune_judges.losses.SLiCLoss", "delta": 100})
    assert run.recipe().run.reference is None
    assert_learns_to_be_brief(run.train())
    assert run.metrics[0]["kl"] is None


def test_with_four_samples_the_best_meets_the_worst(new_run):
    two, four = (
        new_run(str(n), batch_size=32, max_steps=1).set(f"sampling.num_samples={n}").train() for n in (2, 4)
    )
    # The first two samples are the same in both runs, so the four's ends lie at or beyond them.
    for few, many in zip(two.pairs, four.pairs, strict=True):
        assert many["tokens"][0] <= few["tokens"][0] <= few["tokens"][1] <= many["tokens"][1]
    assert two.pairs != four.pairs


def test_a_step_samples_on_until_it_has_its_quota(new_run):
    verdicts = "ptpt" + "pttt" + "pppp" + "tttt" * 3 + "pp"
    rows = [{"prompt": f"Q{i}", "verdict": "pair" if v == "p" else "tie"} for i, v in enumerate(verdicts)]
    keys = {"rows": rows, "judge": BY_COLUMN, "shuffle": False, "max_steps": 9}
    run = new_run(**keys).set("sampling.min_pairs=3", "sampling.max_rounds=3").train()
    assert [(line["num_prompts"], line["num_pairs"]) for line in run.metrics] == [
        (8, 3),
        (4, 4),
        (12, 0),
        (2, 2),
    ]
    assert [pair["row"] for pair in run.pairs] == list(range(26)) and (
        run.output / "checkpoints/step_000004"
    ).exists()


@pytest.mark.parametrize(("every", "fresh"), [(3, [1, 4]), ("null", [1])])
def test_a_lagging_sampler_is_fresh_only_after_a_sync_but_evaluates_the_policy(new_run, every, fresh):
    keys = {"judge": BY_COLUMN, "max_steps": 5, "eval": {"num_prompts": 8, "every_n_steps": 1}}
    lagging = new_run(**keys).set("optimizer.lr=2e-2", f"sampling.sync_every_n_steps={every}").train()
    assert [line["step"] for line in lagging.metrics if line["sampler_gap"] < 1e-4] == fresh
    online = new_run("online", **keys).set("optimizer.lr=2e-2").train()
    assert len({(run.output / "eval/step_000001.jsonl").read_text() for run in (lagging, online)}) == 1


def test_the_reference_moves_towards_the_policy_by_the_mixing_weight(new_run):
    recipe = (
        new_run(judge=BY_COLUMN, max_steps=2)
        .set("reference.sync_every_n_steps=2", "reference.mix=0.25")
        .recipe()
    )
    start = {name: weight.clone() for name, weight in recipe.run.reference.state_dict().items()}
    recipe.train()
    expected = {
        name: 0.75 * start[name] + 0.25 * weight for name, weight in recipe.run.policy.state_dict().items()
    }
    assert_same_weights(dict(recipe.run.reference.state_dict()), expected, atol=1e-6)

    run = new_run("whole", judge=BY_COLUMN, dtype="bf16").set("reference.sync_every_n_steps=2").train()
    assert [line["loss"] == pytest.approx(math.log(2), abs=1e-6) for line in run.metrics] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize(("processes", "steps"), [(None, [1, 2, 3, 4]), (2, [4])])
def test_both_dials_and_the_quota_resume_exactly(new_run, processes, steps):
    def train(run):
        run.set(*DIALS, "sampling.min_pairs=5", "max_steps=6", "epochs=9")
        return run.warm(processes=processes) if processes else run.train()

    whole = train(new_run("whole", **KEYS))
    for step in steps:
        assert_same_run(train(crashed_copy(whole, new_run(f"at{step}", **KEYS), step)), whole)


@pytest.mark.parametrize("name", ["custom_judge", "custom_reward"])
def test_an_example_trains(new_run, name):
    run = new_run(judge=OmegaConf.load(ROOT / f"examples/{name}.yaml").judge)
    run.config = OmegaConf.merge(OmegaConf.load(ROOT / f"examples/{name}.yaml"), run.config)
    assert (
        sum(
            line["num_pairs"]
            for line in run.warm("sampling.max_new_tokens=40", "~sampling.stop_tokens").metrics
        )
        > 0
    )


def test_the_grpo_fork_learns(new_run):
    run = learning_run(new_run, kl_weight=0.01).set("sampling.num_samples=4")
    run.config = OmegaConf.merge(OmegaConf.load(ROOT / "examples/grpo.yaml"), run.config)
    run.config.judge, run.config.dataset = new_run("plain").config.judge, new_run("plain").config.dataset
    assert_learns_to_be_brief(run.warm(recipe="examples/grpo.py"))


def test_our_rewards_run_inside_trls_grpo_trainer(model, tmp_path):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    from torchtune_judges import rewards

    functions = [
        rewards.accuracy_reward,
        rewards.reasoning_accuracy_reward,
        rewards.think_format_reward,
        rewards.get_cosine_scaled_reward(8),
        rewards.get_repetition_penalty_reward(1),
        rewards.get_soft_overlong_punishment(8, 4),
    ]
    keys = {
        "max_steps": 1,
        "per_device_train_batch_size": 4,
        "num_generations": 2,
        "max_completion_length": 8,
    }
    args = trl.GRPOConfig(
        str(tmp_path), **keys, use_cpu=True, bf16=False, logging_steps=1, save_strategy="no", report_to=[]
    )
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": "1 + 1?"}], "solution": 123456}] * 4)
    trainer = trl.GRPOTrainer(str(model), functions, args, train_dataset=data)
    trainer.train()
    logged = trainer.state.log_history[0]
    assert all(f"rewards/{function.__name__}/mean" in logged for function in functions)
    assert (
        logged["rewards/accuracy_reward/mean"] == 0
        and -1 <= logged["rewards/cosine_scaled_reward/mean"] <= -0.5
    )
