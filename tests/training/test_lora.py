"""LoRA, against PEFT."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader
from torchtune_judges.recipes import evaluate

from examples import grpo
from tests.runs import assert_same_run, assert_same_weights
from tests.support.blocks import BY_COLUMN, SMALL
from tests.support.learning import assert_learns_to_be_brief, learning_run
from tests.support.parity import assert_same_logits
from tests.support.resuming import KEYS, crashed_copy
from tests.support.updates import as_ids, random_pairs
from tests.tiny import load_hf, plain_dpo_loss
from torchtune_judges import train
from torchtune_judges.cli import main
from torchtune_judges.config import parse_config
from torchtune_judges.errors import InputError
from torchtune_judges.kernels import REFERENCE_KERNELS
from torchtune_judges.models.lora import FrozenLinear, count_parameters, split_adapters
from torchtune_judges.models.weights import full_weights
from torchtune_judges.processes import World

LORA = {"rank": 4, "alpha": 12}
SGD = {"_component_": "torch.optim.SGD", "lr": 0.5}
IDS = torch.arange(3, 60)[None]


def adapter_of(run):
    return load_file(run.output / "adapter/adapter_model.safetensors")


def peft_names(recipe):
    parts = split_adapters(dict(full_weights(recipe.run.policy, torch.float32)), recipe.run.source.arch)
    return {f"base_model.model.{name}": tensor for name, tensor in parts}


@pytest.mark.parametrize("family", ["llama-biased", "qwen2", "qwen3"])
@pytest.mark.parametrize("override", ["batch_size=2", "enable_activation_checkpointing=true"])
def test_loss_and_update_match_peft_in_a_plain_loop(new_run, model_of, family, override):
    recipe = new_run(model=model_of(family), lora=LORA, optimizer=SGD).set(override).recipe()
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear")
    policy, reference = peft.get_peft_model(load_hf(model_of(family)), config), load_hf(model_of(family))
    peft.set_peft_model_state_dict(policy, peft_names(recipe))
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.5)
    for step in range(3):
        pairs = random_pairs(step, 5)
        loss = plain_dpo_loss(policy, reference, as_ids(pairs))
        assert recipe.run.learner.update(pairs, recipe.loss_step).metrics["loss"] == pytest.approx(
            loss.item(), abs=1e-5
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(peft_names(recipe), peft.get_peft_model_state_dict(policy), atol=2e-5)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_adapter_loads_in_peft_with_the_logits_of_final(new_run, model_of, tmp_path, dtype):
    folder = shutil.copytree(model_of("qwen2"), tmp_path / "model")
    load_hf(folder, torch.bfloat16).save_pretrained(folder)
    run = new_run(model=folder, lora=LORA, judge=BY_COLUMN, dtype=dtype).set("optimizer.lr=1e-2").train()
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run.output / "adapter", dtype=torch.float32)
    merged = load_hf(run.output / "final", "auto")
    torch.testing.assert_close(adapted(IDS).logits, merged(IDS).logits, atol=1e-4, rtol=0)
    assert (merged(IDS).logits - load_hf(folder)(IDS).logits).abs().max() > 0.1
    assert max(line["sampler_gap"] for line in run.metrics) < (1e-5 if dtype == "fp32" else 0.02)

    main(["export", str(run.output / "checkpoints/step_000003"), str(tmp_path / "exported")])
    assert_same_weights(load_file(tmp_path / "exported/adapter_model.safetensors"), adapter_of(run))


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"quantize_base": True}])
def test_it_learns(new_run, keys):
    run = learning_run(new_run, lora=LORA | keys).train()
    assert_learns_to_be_brief(run)
    assert max(line.get("sampler_gap") or 0 for line in run.metrics) < 1e-4


@pytest.mark.slow
def test_a_quantized_runs_final_is_the_model_that_was_sampled(new_run, model):
    run = new_run(lora=LORA | {"quantize_base": True}, judge=BY_COLUMN)
    recipe = run.recipe()
    recipe.train()
    recipe.run.finish()
    assert_same_logits(recipe.run.policy, load_hf(run.output / "final"))
    matrix = recipe.run.reference.layers[0].down.weight
    assert matrix.quantized_data.nbytes == matrix.numel() / 2


def test_one_base_serves_all_three_and_a_checkpoint_holds_the_adapters_alone(new_run):
    run = new_run(lora=LORA)
    recipe = run.recipe()
    models = (recipe.run.policy, recipe.run.sampler.engine.model)
    assert all(
        model.layers[1].qkv.base.weight is recipe.run.reference.layers[1].qkv.weight for model in models
    )
    assert all(model.output_weight is recipe.run.reference.output_weight for model in models)
    assert sum(p.numel() for p in recipe.run.policy.parameters()) == count_parameters(
        recipe.run.source.arch, 4
    )
    recipe.train()
    stored = FileSystemReader(run.output / "checkpoints/step_000003").read_metadata().state_dict_metadata
    assert all(".lora_" in name for name in stored)


def test_in_bf16_an_update_far_below_the_outputs_rounding_still_counts():
    torch.manual_seed(0)
    layer, x = FrozenLinear(REFERENCE_KERNELS), torch.randn(400, 64).bfloat16()
    layer.weight = torch.randn(64, 64).bfloat16()
    moved = layer(x, torch.full((400, 64), 1e-3).bfloat16()).float() - layer(x).float()
    assert moved.mean() == pytest.approx(1e-3, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"dtype": "bf16", "lora": LORA | {"quantize_base": True}}])
def test_with_a_moving_reference_and_a_lagging_sampler_it_resumes_exactly(new_run, keys):
    keys = KEYS | {"lora": LORA, "reference": {"sync_every_n_steps": 2, "mix": 0.5}} | keys
    whole = new_run("whole", **keys).set("sampling.sync_every_n_steps=3", "optimizer.lr=1e-2").train()
    resumed = new_run("resumed", **keys).set("sampling.sync_every_n_steps=3", "optimizer.lr=1e-2")
    assert_same_run(crashed_copy(whole, resumed, 4).train(), whole)
    assert whole.metrics[5]["sampler_gap"] > 1e-2


def test_a_reference_that_follows_wholly_is_the_policy(new_run):
    run = (
        new_run(lora=LORA, judge=BY_COLUMN, reference={"sync_every_n_steps": 2})
        .set("optimizer.lr=1e-2")
        .train()
    )
    assert [line["kl"] == 0 for line in run.metrics] == [True, False, True]


@pytest.mark.slow
def test_two_processes_match_one_and_resume_exactly(new_run):
    keys = KEYS | {
        "lora": LORA,
        "judge": BY_COLUMN,
        "optimizer": SGD,
        "enable_activation_checkpointing": True,
    }
    keys |= {"reference": {"sync_every_n_steps": 2, "mix": 0.5}}
    two = new_run("two", batch_size=2, **keys).warm(processes=2)
    assert_same_weights(adapter_of(two), adapter_of(new_run("one", **keys).train()), atol=1e-5)
    assert_same_run(crashed_copy(two, new_run("resumed", batch_size=2, **keys), 3).warm(processes=2), two)


@pytest.mark.slow
@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.cuda)],
)
def test_it_is_the_same_with_triton(new_run, model_of, device):
    keys = SMALL | {"model": model_of("qwen3"), "lora": LORA, "device": device}
    fast, plain = (new_run(kernels, kernels=kernels, **keys).train() for kernels in ("triton", "torch"))
    assert_same_weights(adapter_of(fast), adapter_of(plain), atol=1e-5)


@pytest.mark.slow
def test_a_run_goes_on_from_an_adapter_which_is_then_its_reference(new_run, model):
    first = new_run("first", lora=LORA | {"merge": False}, judge=BY_COLUMN, eval={"num_prompts": 2})
    result = train(first.config, "optimizer.lr=1e-2")
    assert result.final == first.output / "adapter" and not (first.output / "final").exists()
    evaluate.main(parse_config(first.config, evaluate.EvaluateConfig), World.join("cpu"))

    second = new_run("second", model=result.final, lora=LORA, judge=BY_COLUMN).set("optimizer.lr=0").train()
    assert_same_weights(adapter_of(second), adapter_of(first))
    assert second.metrics[0]["kl"] == 0
    stored = json.loads((second.output / "adapter/adapter_config.json").read_text())
    assert stored["base_model_name_or_path"] == str(model)
    for lora in (None, {"rank": 8}):
        with pytest.raises(InputError, match=r"set lora\.rank=4 and lora\.alpha=12"):
            new_run("other", model=result.final, lora=lora).recipe()
    with pytest.raises(InputError, match="the model that it starts from"):
        first.set(f"pretrained={result.final}", "overwrite=true").recipe()


def test_pefts_own_adapter_is_read_or_refused_by_name(new_run, model, tmp_path):
    def saved(name, **keys):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **keys)
        (adapted := peft.get_peft_model(load_hf(model), config)).save_pretrained(tmp_path / name)
        return adapted, new_run(model=tmp_path / name, lora=LORA)

    adapted, run = saved("some", target_modules=["v_proj", "up_proj"], use_rslora=True)
    assert_same_logits(run.recipe().run.policy, adapted)
    for keys, message in [({"use_dora": True}, "use_dora"), ({"modules_to_save": ["norm"]}, "has .*norm")]:
        with pytest.raises(InputError, match=message):
            saved(message[-4:], target_modules=["v_proj"], use_rslora=True, **keys)[1].recipe()


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(None, LORA), (LORA, None), (LORA, LORA | {"alpha": 1})])
def test_a_resume_with_other_adapters_is_refused(new_run, before, after):
    new_run(lora=before).train()
    with pytest.raises(InputError, match=r"What changed: lora \(was"):
        new_run(lora=after, resume_from_checkpoint=True).recipe()


@pytest.mark.slow
def test_a_fork_and_a_copy_of_the_recipe_train_adapters(new_run):
    assert train(new_run(lora=LORA, kl_weight=0.1).config, recipe=grpo.Recipe).metrics[0]["grad_norm"] > 0
    run = new_run("copy")
    assert adapter_of(run.warm("lora.rank=2", recipe=run.copy_recipe()))
