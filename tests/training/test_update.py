import copy
import math

import pytest
import torch

from tests.runs import assert_same_weights
from tests.support.updates import as_ids, hf_weights, random_pairs
from tests.tiny import CPU, load_hf, plain_dpo_loss
from torchtune_judges.errors import RunError
from torchtune_judges.models import linear
from torchtune_judges.training import PairBatch

SGD = {"_component_": "torch.optim.SGD", "lr": 0.5}


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    "override",
    ["batch_size=8", "batch_size=2", "enable_activation_checkpointing=true", "clip_grad_norm=0.05"],
)
def test_loss_and_update_match_a_plain_loop_over_unpadded_pairs(model_of, new_run, family, override):
    folder = model_of(family)
    recipe = new_run(model=folder, optimizer=SGD).set("sampling.temperature=0.7", override).recipe()
    policy, reference = load_hf(folder), load_hf(folder)
    optimizer = torch.optim.SGD(policy.parameters(), lr=SGD["lr"])
    for step in range(3):
        pairs = random_pairs(step, 5)
        metrics = recipe.run.learner.update(pairs, recipe.loss_step).metrics
        loss = plain_dpo_loss(policy, reference, as_ids(pairs), temperature=0.7)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), recipe.cfg.clip_grad_norm or math.inf)
        optimizer.step()
        optimizer.zero_grad()
        assert metrics["loss"] == pytest.approx(math.log(2) if step == 0 else loss.item(), abs=1e-5)
        assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert_same_weights(hf_weights(recipe), dict(policy.named_parameters()), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("override", ["batch_size=2", "enable_activation_checkpointing=true"])
def test_the_update_is_the_same_with_every_product_in_onednn(
    model_of, new_run, monkeypatch, family, override
):
    monkeypatch.setattr(linear, "LARGE_PRODUCT", 0)
    monkeypatch.setattr(linear, "F", None)
    test_loss_and_update_match_a_plain_loop_over_unpadded_pairs(model_of, new_run, family, override)


@pytest.mark.parametrize("seed", range(20))
def test_collation_scores_exactly_the_sampled_ids(seed):
    pairs = random_pairs(seed, 1 + seed % 5)
    batch = PairBatch.collate(pairs, CPU)
    sides = [(p.prompt_ids, p.chosen) for p in pairs] + [(p.prompt_ids, p.rejected) for p in pairs]
    assert batch.scoring.targets.tolist() == [token for _, c in sides for token in c.token_ids]
    before = [token for prompt, c in sides for token in [prompt[-1], *c.token_ids[:-1]]]
    assert batch.scoring.packed.tokens[batch.scoring.sources].tolist() == before
    assert batch.lengths.tolist() == [len(c.token_ids) for _, c in sides]
    expected = [value for _, c in sides for value in c.logprobs]
    assert batch.sampler_logprobs[batch.scoring.mask].tolist() == pytest.approx(expected)


def test_a_step_without_pairs_changes_no_weight_and_no_optimizer_state(new_run):
    schedule = {"_component_": "torchtune.training.get_cosine_schedule_with_warmup", "num_warmup_steps": 0}
    recipe = new_run(lr_scheduler=schedule).recipe()
    recipe.run.learner.update(random_pairs(0, 3), recipe.loss_step)
    weights, state = hf_weights(recipe), copy.deepcopy(recipe.run.learner.optimizer.state_dict())
    assert recipe.run.learner.update([], recipe.loss_step).metrics == {}
    assert_same_weights(hf_weights(recipe), weights)
    assert_same_weights(recipe.run.learner.optimizer.state_dict()["state"], state["state"])
    assert recipe.run.learner.optimizer.state_dict()["param_groups"] == state["param_groups"]


@pytest.mark.parametrize(
    "spoil",
    [lambda loss: loss + torch.inf, lambda loss: (loss - loss.detach()).sqrt()],
    ids=["loss", "gradient"],
)
def test_a_non_finite_value_never_reaches_the_weights(new_run, spoil):
    recipe = new_run().recipe()
    weights = hf_weights(recipe)
    with pytest.raises(RunError, match="not finite"):
        recipe.run.learner.update(
            random_pairs(0, 3), lambda pairs: {"loss": spoil(recipe.loss_step(pairs)["loss"])}
        )
    assert_same_weights(hf_weights(recipe), weights)


def test_bf16_computes_on_fp32_weights_so_tiny_updates_count(new_run):
    recipe, seen = new_run(dtype="bf16").set("optimizer.lr=5e-7").recipe(), set()
    recipe.run.policy.layers[0].qkv.register_forward_hook(lambda module, args, output: seen.add(output.dtype))
    before, pairs = hf_weights(recipe), random_pairs(0, 4)
    assert recipe.run.learner.update(pairs, recipe.loss_step).metrics["loss"] == pytest.approx(math.log(2))
    assert seen == {torch.bfloat16}
    name = "model.layers.0.mlp.down_proj.weight"
    assert (hf_weights(recipe)[name] != before[name]).float().mean() > 0.99
    with torch.no_grad():
        assert recipe.run.reference(PairBatch.collate(pairs, CPU).scoring).dtype == torch.float32
