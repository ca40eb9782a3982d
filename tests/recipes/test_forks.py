"""The example forks: what they compute, and that they keep in step with the recipe."""

import ast
import difflib
import re
import shutil

import pytest
import torch
from omegaconf import OmegaConf

from examples import grpo, rejection_sampling
from tests.recipes.test_training import assert_learns_to_be_brief, learning_run
from tests.runs import ROOT, assert_same_weights
from tests.tiny import load_hf, plain_logprobs
from torchtune_judges import train
from torchtune_judges.errors import InputError

RECIPE = (ROOT / "recipes/online_dpo_distributed.py").read_text()
SGD = {"_component_": "torch.optim.SGD", "lr": 0.1}


def methods(source):
    functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    return {function.name: ast.unparse(function) for function in functions}


def test_the_recipe_imports_at_most_15_of_our_names():
    imports = [node for node in ast.walk(ast.parse(RECIPE)) if isinstance(node, ast.ImportFrom)]
    assert 0 < sum(len(node.names) for node in imports if node.module.startswith("torchtune_judges")) <= 15


@pytest.mark.parametrize("name", ["grpo", "rejection_sampling"])
def test_a_fork_differs_in_under_40_lines_and_only_where_the_manual_says(name):
    fork = (ROOT / f"examples/{name}.py").read_text()
    lines = difflib.ndiff(RECIPE.splitlines(), fork.splitlines())
    assert sum(line[0] in "+-" for line in lines) < 40
    changed = {key for key, text in methods(RECIPE).items() if methods(fork)[key] != text}
    assert changed - {"main"} == {"__init__", "examples", "loss_step"}
    assert not re.search(r"[. ]_[a-z]", fork)


def test_the_walk_through_shows_the_forks_own_code():
    fork = (ROOT / "examples/grpo.py").read_text()
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/forking.md").read_text(), re.S)
    assert len(blocks) >= 3 and all(line.strip() in fork for block in blocks for line in block.splitlines())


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


def test_rejection_samplings_loss_and_gradient_match_a_plain_loop(new_run, model):
    def losses(policy, reference, rollout):
        best = min(rollout.completions, key=lambda completion: len(completion.token_ids))
        yield -plain_logprobs(policy, rollout.prompt.token_ids, best.token_ids).mean()

    assert_follows(
        new_run(optimizer=SGD).set("sampling.num_samples=3"), model, rejection_sampling.Recipe, losses
    )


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


def test_grpo_says_what_it_needs_of_a_judge(new_run):
    with pytest.raises(InputError, match="scores each completion"):
        train(new_run(judge={"_component_": "tests.fakes.ByColumn"}).config, recipe=grpo.Recipe)
