"""Sampling and judging ahead, with the built-in sampler."""

import re
import threading
from dataclasses import replace

import pytest
import torch
from torchtune_judges.recipes.online_dpo_distributed import Recipe

from examples import grpo
from tests.runs import ROOT, assert_same_run, assert_same_weights
from tests.support.blocks import BY_COLUMN, COUNTING
from tests.support.learning import assert_learns_to_be_brief, learning_run
from tests.support.resuming import KEYS, crashed_copy
from tests.tiny import load_hf, plain_logprobs
from torchtune_judges import train
from torchtune_judges.data.loader import PromptBatch
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.judges import Verdict, judge_rollouts
from torchtune_judges.judges.adapter import judge_stream
from torchtune_judges.judges.base import LengthPairwiseJudge
from torchtune_judges.sampling.local.sampler import LocalSampler
from torchtune_judges.training import Preferences
from torchtune_judges.training.export import export_model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ahead", "every", "versions"), [(1, 1, [0, 0, 1, 2, 3, 4]), (2, 2, [0, 0, 0, 0, 2, 2])]
)
def test_each_step_is_sampled_by_the_weights_that_its_number_says(new_run, model, ahead, every, versions):
    models, judged = [load_hf(model)], []

    class Recording(Recipe):
        def examples(self, preferences):
            judged.append(preferences.judgements)
            return super().examples(preferences)

        def train_step(self, step, batches):
            super().train_step(step, batches)
            folder = self.run.folder.path / f"after_{step}"
            export_model(self.run.policy, self.run.source, folder, self.run.world)
            models.append(load_hf(folder))

    run = new_run(judge=BY_COLUMN, max_steps=6, eval={"num_prompts": 2, "every_n_steps": 1})
    run.set(
        f"sampling.steps_ahead={ahead}", f"sampling.sync_every_n_steps={every}", "optimizer.lr=1e-2"
    ).train(Recording)
    for judgements, version in zip(judged, versions, strict=True):
        for one in judgements:
            with torch.no_grad():
                expected = plain_logprobs(models[version], one.rollout.prompt.token_ids, one.chosen.token_ids)
            assert one.chosen.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert [line["lag"] for line in run.metrics] == [step - version for step, version in enumerate(versions)]
    plain = new_run("plain", judge=BY_COLUMN, max_steps=6, eval={"num_prompts": 2}).train()
    assert [pair["row"] for pair in run.pairs] == [pair["row"] for pair in plain.pairs]


def test_the_next_step_is_judged_while_this_one_trains_and_each_prompt_once(new_run):
    training, judging, seen = [threading.Event() for _ in range(5)], [threading.Event() for _ in range(5)], []

    class Meeting:
        def compare(self, rollouts):
            step = rollouts[0].prompt.trainer_state.global_step + 1
            seen.extend(rollout.prompt.row for rollout in rollouts)
            judging[step].set()
            assert step == 1 or training[step - 1].wait(20)
            return [Verdict("pair", 0) for _ in rollouts]

    class Waiting(Recipe):
        def loss_step(self, pairs):
            training[step := self.run.loader.position.step].set()
            assert step == 3 or judging[step + 1].wait(20)
            return super().loss_step(pairs)

    result = train(new_run().config, "sampling.steps_ahead=1", judge=Meeting(), recipe=Waiting)
    assert len(seen) == len(set(seen)) == 12
    assert all(
        0 <= line[f"{side}_idle_seconds"] <= line["step_seconds"]
        for line in result.metrics
        for side in ("trainer", "sampler")
    )


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"judge": COUNTING, "lora": {"rank": 2}}])
@pytest.mark.parametrize("step", [1, 2, 5])
def test_it_resumes_exactly(new_run, keys, step):
    whole, resumed = (
        new_run(name, **KEYS | keys).set("sampling.steps_ahead=2", "optimizer.lr=1e-2") for name in "ab"
    )
    assert_same_run(crashed_copy(whole.train(), resumed, step).train(), whole)


@pytest.mark.slow
def test_a_judge_that_fails_on_a_later_step_costs_no_step_and_no_prompt(new_run):
    whole, failing = (
        new_run(name, **KEYS | {"judge": COUNTING}).set("sampling.steps_ahead=2") for name in "ab"
    )
    with pytest.raises(RunError, match="saved as of step 3"):
        failing.set("judge.rewards.count.fn.fail_at_step=4", "save_every_n_steps=null").train()
    assert_same_run(failing.set("judge.rewards.count.fn.fail_at_step=null").train(), whole.train())


@pytest.mark.slow
def test_two_processes_match_one_and_either_resumes_the_other(new_run):
    keys = KEYS | {"judge": BY_COLUMN, "optimizer": {"_component_": "torch.optim.SGD", "lr": 0.3}}
    one, two, moved = (
        new_run(name, batch_size=size, **keys).set("sampling.steps_ahead=1")
        for name, size in [("a", 4), ("b", 2), ("c", 2)]
    )
    two.warm(processes=2)
    crashed_copy(one.train(), moved, 2).warm(processes=2)
    for run in (two, moved):
        assert run.pairs == one.pairs
        assert_same_weights(run.weights, one.weights, atol=1e-5)


@pytest.mark.slow
def test_it_learns_and_a_fork_gets_it_unchanged(new_run):
    assert_learns_to_be_brief(learning_run(new_run).set("sampling.steps_ahead=1").train())
    metrics = train(
        new_run("fork").config, "sampling.steps_ahead=1", "optimizer.lr=1e-2", recipe=grpo.Recipe
    ).metrics
    assert [line["sampler_gap"] > 1e-3 for line in metrics] == [False, True, True]


def more_samples(run, batch, step):
    return judge_stream(run.judge, run.sampler.stream(batch, (0, step), num_samples=3))


def another_seed(run, batch, step):
    return judge_rollouts(run.judge, run.sampler.sample(batch, (0, step, 1)))


def some_prompts_in_a_generator(run, batch, step):
    def stream():
        yield from run.sampler.stream(PromptBatch.collate(batch.prompts[1:], 0), (0, step))

    return judge_stream(run.judge, stream())


def a_second_try(run, batch, step):
    """It reads verdicts, and then samples some of the same prompts again."""
    first = judge_stream(run.judge, run.sampler.stream(batch, (0, step)))
    again = PromptBatch.collate([one.rollout.prompt for one in first[:2]], 0)
    return first + judge_stream(run.judge, run.sampler.stream(again, (1, step)))


FORKS = [more_samples, another_seed, some_prompts_in_a_generator, a_second_try]


def fork_with(sample_and_judge):
    class Fork(Recipe):
        def prompts_to_preferences(self, batch, step):
            return Preferences(sample_and_judge(self.run, batch, step))

    return Fork


@pytest.mark.parametrize(
    ("method", "per_step"), list(zip(FORKS, [(4, 3), (4, 2), (3, 2), (6, 2)], strict=True))
)
def test_a_forks_own_sampling_runs_ahead_and_nothing_is_sampled_or_judged_twice(
    new_run, model, monkeypatch, method, per_step
):
    calls, sampled, judged = [], [], []
    generate, compare = LocalSampler._generate, LengthPairwiseJudge.compare

    def noting_generate(self, batch, seed, samples):
        sampled.extend((tuple(seed), prompt.row) for prompt in batch.prompts)
        return generate(self, batch, seed, samples)

    def noting_method(run, batch, step):
        calls.append((step, run.learner.num_updates))
        return method(run, batch, step)

    monkeypatch.setattr(LocalSampler, "_generate", noting_generate)
    monkeypatch.setattr(
        LengthPairwiseJudge, "compare", lambda *args: judged.extend(args[1]) or compare(*args)
    )
    run = new_run(max_steps=4).set("sampling.steps_ahead=2").train(fork_with(noting_method))

    prompts, samples = per_step
    assert calls == [(1, 0), (2, 0), (3, 0), (4, 1)]
    assert len(sampled) == len(set(sampled)) == len(judged) == len(run.pairs) == 4 * prompts
    assert {len(rollout.completions) for rollout in judged} == {samples}
    start = load_hf(model)
    for rollout in judged:  # the starting model sampled the first three steps, and only those
        one = max(rollout.completions, key=lambda one: len(one.token_ids))
        with torch.no_grad():
            expected = plain_logprobs(start, rollout.prompt.token_ids, one.token_ids).tolist()
        is_early = rollout.prompt.trainer_state.global_step < 3
        assert (one.logprobs == pytest.approx(expected, abs=1e-4)) == is_early


@pytest.mark.parametrize("method", FORKS)
def test_a_fork_that_samples_ahead_resumes_exactly(new_run, method):
    whole, resumed = (
        new_run(name, **KEYS | {"judge": COUNTING}).set("sampling.steps_ahead=2", "optimizer.lr=1e-2")
        for name in "ab"
    )
    fork = fork_with(method)
    assert_same_run(crashed_copy(whole.train(fork), resumed, 2).train(fork), whole)


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_stream_keeps_its_settings_when_it_is_read_after_the_block(new_run, ahead):
    lengths = {"short": set(), "usual": set()}

    def short_then_usual(run, batch, step):
        with run.sampler.using(run.sampler.cfg.model_copy(update={"max_new_tokens": 2})):
            short = run.sampler.stream(batch, (0, step))
        for name, stream in {"short": short, "usual": run.sampler.stream(batch, (1, step))}.items():
            judged = judge_stream(run.judge, stream)
            lengths[name] |= {len(c.token_ids) for one in judged for c in one.rollout.completions}
        return judged

    new_run(max_steps=2).set(f"sampling.steps_ahead={ahead}").train(fork_with(short_then_usual))
    assert max(lengths["short"]) == 2 < max(lengths["usual"])


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_forks_changed_copy_of_the_judge_is_the_one_that_judges(new_run, ahead):
    def more_pairs(run, batch, step):
        return judge_stream(replace(run.judge, pairs_per_prompt=3), run.sampler.stream(batch, (0, step), 6))

    run = new_run(max_steps=1).set(f"sampling.steps_ahead={ahead}").train(fork_with(more_pairs))
    assert run.metrics[0]["num_pairs"] > run.metrics[0]["num_prompts"]


def test_a_judge_with_state_is_refused_outside_the_method(new_run):
    class Fork(Recipe):
        def examples(self, preferences):
            judge_rollouts(self.run.judge, [one.rollout for one in preferences.judgements])
            return preferences.pairs

    assert len(new_run("stateless", max_steps=2).set("sampling.steps_ahead=1").train(Fork).metrics) == 2
    with pytest.raises(InputError, match="Call the judge only from prompts_to_preferences"):
        new_run(judge=COUNTING).set("sampling.steps_ahead=1").train(Fork)


@pytest.mark.parametrize("ahead", [0, 1])
def test_the_guides_fork_gives_tied_prompts_a_second_try(new_run, ahead):
    guide = (ROOT / "docs/forking.md").read_text()
    scope = {"PromptBatch": PromptBatch, "Preferences": Preferences, "judge_stream": judge_stream}
    exec(re.search(r"```python\n(def prompts_to_preferences.*?)```", guide, re.S)[1], scope)
    fork = type("Fork", (Recipe,), {"prompts_to_preferences": scope["prompts_to_preferences"]})
    plain, retried = (
        new_run(name, max_steps=1, batch_size=16)
        .set(f"sampling.steps_ahead={ahead}")
        .train(recipe)
        .metrics[0]
        for name, recipe in (("plain", Recipe), ("retried", fork))
    )
    assert plain["num_prompts"] == retried["num_prompts"]
    assert plain["num_pairs"] < retried["num_pairs"]


def test_a_recipe_that_does_not_prefetch_trains_on_policy_and_is_told(new_run, caplog, monkeypatch):
    plain = new_run("plain", **KEYS).train()
    monkeypatch.setattr("torchtune_judges.run.Run.prefetched", lambda _, method, *args: method(*args))
    run = new_run(**KEYS).set("sampling.steps_ahead=1").train()
    assert caplog.text.count("sampling.steps_ahead has no effect") == 1
    assert_same_weights(run.weights, plain.weights)


def test_a_batch_that_was_changed_outside_the_method_is_refused(new_run):
    class Fork(Recipe):
        def train_step(self, step, batches):
            super().train_step(step, (PromptBatch.collate(batch.prompts[1:], 0) for batch in batches))

    with pytest.raises(InputError, match="do that within prompts_to_preferences"):
        new_run().set("sampling.steps_ahead=1").train(Fork)
