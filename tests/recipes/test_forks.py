"""The example forks: what they compute, and that the manual shows their code."""

import re
import shutil

import pytest
import torch
from omegaconf import OmegaConf

from examples import distillation, grpo, rejection_sampling
from tests.runs import ROOT, assert_same_run, assert_same_weights
from tests.support.learning import assert_learns_to_be_brief, learning_run
from tests.support.resuming import KEYS, crashed_copy
from tests.tiny import load_hf, plain_logprobs
from torchtune_judges import train
from torchtune_judges.errors import InputError

SGD = {"_component_": "torch.optim.SGD", "lr": 0.1}


def test_the_walk_through_shows_the_forks_own_code():
    fork = (ROOT / "examples/grpo.py").read_text()
    walk_through, _ = (ROOT / "docs/forking.md").read_text().split("## Sampling your own way")
    blocks = re.findall(r"```python\n(.*?)```", walk_through, re.S)
    assert len(blocks) >= 3 and all(line.strip() in fork for block in blocks for line in block.splitlines())


@pytest.mark.slow
@pytest.mark.parametrize("processes", [None, 2])
def test_a_copy_of_the_recipe_trains_as_the_shipped_one_does(new_run, processes):
    keys = {"max_steps": 2, "eval": {"num_prompts": 2}}
    keys |= {"dtype": "bf16", "export_dtype": "fp32"} if processes else {}
    copy = new_run("copy", **keys)
    assert copy.warm(recipe=copy.copy_recipe(), processes=processes).metrics[0]["grad_norm"] > 0
    assert_same_run(copy, new_run("shipped", **keys).warm(processes=processes))


def recording(fork, seen):
    class Recording(fork):
        def examples(self, preferences):
            seen.append([judgement.rollout for judgement in preferences.judgements])
            return super().examples(preferences)

    return Recording


def assert_follows(run, model, fork, plain_losses):
    """`plain_losses` gives a loss for each example of a rollout, from transformers' policy and reference."""
    seen = []
    train(run.config, recipe=recording(fork, seen))
    policy, reference = load_hf(model), load_hf(model).requires_grad_(False)
    optimizer = torch.optim.SGD(policy.parameters(), lr=SGD["lr"])
    for rollouts, line in zip(seen, run.metrics, strict=True):
        told_apart = [r for r in rollouts if len({len(c.token_ids) for c in r.completions}) > 1]
        loss = torch.stack([one for r in told_apart for one in plain_losses(policy, reference, r)]).mean()
        loss.backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in policy.parameters()])
        assert (line["loss"], line["grad_norm"]) == pytest.approx(
            (loss.item(), norm.item()), rel=1e-4, abs=1e-5
        )
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(run.weights, dict(policy.named_parameters()), atol=1e-4)


def test_grpos_loss_and_gradient_match_a_plain_loop(new_run, model):
    clipped = []

    def losses(policy, reference, rollout):
        scores = torch.tensor([-float(len(c.token_ids)) for c in rollout.completions])
        for completion, advantage in zip(
            rollout.completions, (scores - scores.mean()) / scores.std(), strict=True
        ):
            new, frozen = (
                plain_logprobs(m, rollout.prompt.token_ids, completion.token_ids) for m in (policy, reference)
            )
            ratio = (new - torch.tensor(completion.logprobs)).exp()
            bounded = ratio.clamp(max=1.1) if advantage > 0 else ratio.clamp(min=0.9)
            clipped.append(bool((bounded != ratio).any()))
            yield (-bounded * advantage + 0.3 * ((frozen - new).exp() - (frozen - new) - 1)).mean()

    # A sampler that lags makes the ratio leave 1, and the clip count.
    run = new_run(optimizer=SGD, clip=0.1, kl_weight=0.3)
    assert_follows(
        run.set("sampling.num_samples=3", "sampling.sync_every_n_steps=null"), model, grpo.Recipe, losses
    )
    assert any(clipped)


@pytest.mark.slow
def test_rejection_samplings_loss_and_gradient_match_a_plain_loop(new_run, model):
    def losses(policy, reference, rollout):
        best = min(rollout.completions, key=lambda completion: len(completion.token_ids))
        yield -plain_logprobs(policy, rollout.prompt.token_ids, best.token_ids).mean()

    assert_follows(
        new_run(optimizer=SGD).set("sampling.num_samples=3"), model, rejection_sampling.Recipe, losses
    )


@pytest.mark.slow
def test_rejection_sampling_learns_on_two_processes_and_is_evaluated_from_its_config(new_run):
    run = learning_run(new_run, eval={"num_prompts": 4}).set("batch_size=8", "sampling.num_samples=4")
    shutil.copy(ROOT / "examples/rejection_sampling.py", run.folder / "fork.py")
    assert_learns_to_be_brief(run.tune(recipe="fork.py", processes=2))
    run.warm("clip=0.2", recipe="torchtune_judges/recipes/evaluate")
    assert "play no part here: clip" in run.result.stderr and "On 4 held-out" in run.result.stdout


@pytest.mark.parametrize(
    ("name", "fork"), [("grpo", grpo.Recipe), ("rejection_sampling", rejection_sampling.Recipe)]
)
def test_a_forks_own_config_is_sound_and_dpos_loss_is_refused(name, fork):
    with pytest.raises(InputError, match=r"^loss: it means nothing here"):
        train(OmegaConf.load(ROOT / f"examples/{name}.yaml"), "loss.beta=0.1", recipe=fork)


@pytest.mark.parametrize("processes", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_distillation_needs_no_judge_and_follows_a_plain_loop(new_run, model, model_of, processes, capsys):
    teacher, seen = model_of("llama3"), []
    runs = [new_run(name, judge=None, teacher=str(teacher), optimizer=SGD, max_steps=6) for name in "ab"]
    run, other = (one.set("sampling.num_samples=1") for one in runs)
    train(run.config, recipe=recording(distillation.Recipe, seen))
    assert "Warning" not in capsys.readouterr().err
    policy, frozen = load_hf(model), load_hf(teacher).requires_grad_(False)
    optimizer = torch.optim.SGD(policy.parameters(), lr=SGD["lr"])
    for rollouts in seen:
        for rollout in rollouts:
            ids = rollout.prompt.token_ids, rollout.completions[0].token_ids
            own = plain_logprobs(policy, *ids)
            reward = plain_logprobs(frozen, *ids) - own.detach()
            (-(reward * own).mean() / len(rollouts)).backward()  # the policy gradient of each token's reward
        optimizer.step()
        optimizer.zero_grad()
    if processes:
        shutil.copy(ROOT / "examples/distillation.py", other.folder / "fork.py")
        run = other.warm("batch_size=2", recipe="fork.py", processes=2)
    assert_same_weights(run.weights, dict(policy.named_parameters()), atol=1e-3)


@pytest.mark.slow
def test_distillation_resumes_with_lora_steps_ahead_and_a_judge_to_evaluate(new_run, model_of):
    keys = KEYS | {"judge": None, "teacher": str(model_of("gemma2")), "lora": {"rank": 2}}
    own = ["sampling.steps_ahead=1", "eval.judge._component_=torchtune_judges.judges.LengthPairwiseJudge"]
    whole = new_run("whole", **keys).set(*own).train(distillation.Recipe, report=True)
    assert "eval/win_rate" in whole.metrics[-1] and whole.metrics[0]["kl_to_teacher"] > 0
    resumed = crashed_copy(whole, new_run("resumed", **keys).set(*own), 3)
    assert_same_run(resumed.train(distillation.Recipe), whole)


def test_a_teacher_with_other_tokens_is_refused(new_run, agent, model):
    with pytest.raises(InputError, match=r"teacher: .* must have all the tokens"):
        train(new_run(model=agent, judge=None, teacher=str(model)).config, recipe=distillation.Recipe)


@pytest.mark.parametrize("recipe", [None, grpo.Recipe])
def test_a_recipe_that_trains_on_verdicts_still_needs_a_judge(new_run, recipe):
    with pytest.raises(InputError, match="judge: this key is required"):
        train(new_run().config, "~judge", recipe=recipe)


def test_grpo_says_what_it_needs_of_a_judge(new_run):
    with pytest.raises(InputError, match="scores each completion"):
        train(new_run(judge={"_component_": "tests.fakes.ByColumn"}).config, recipe=grpo.Recipe)
