"""transformers' other families, each against its own plain pass."""

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.runs import assert_same_weights
from tests.support.families import FAMILIES, PADDED, load_family, write_family
from tests.support.parity import (
    assert_samples_as_transformers,
    assert_trains_as_transformers,
    load,
)
from tests.support.samplers import COARSE
from tests.tiers import slow_except
from torchtune_judges.models import open_pretrained
from torchtune_judges.processes import World


@pytest.fixture(scope="module", params=slow_except(FAMILIES, "gemma2", "lfm2"))
def family(request):
    return request.param


@pytest.fixture(scope="module")
def opened(family, model_of):
    return open_pretrained(str(model_of(family)))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_packed_logprobs_and_gradients_match(family, opened, checkpointing):
    assert opened.arch.is_packed == (family not in PADDED)
    model, plain = load(opened), load_family(opened.folder)
    if checkpointing:
        model.checkpoint_layers()
    assert_trains_as_transformers(model, plain)
    for name, parameter in model.lm.named_parameters():
        expected = plain.get_parameter(name).grad
        is_transposed = family == "gpt2" and ".c_" in name and name.endswith("weight")
        torch.testing.assert_close(
            parameter.grad, expected.T if is_transposed else expected, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("scheduling", [None, COARSE], ids=["cpu", "gpu-scheduling"])
def test_cached_decoding_matches(opened, scheduling):
    assert_samples_as_transformers(opened, load(opened), load_family(opened.folder), scheduling)


@pytest.mark.cuda
def test_cached_decoding_matches_in_graphs(family, model_of):
    world = World.join("cuda", "fp32")  # whether a step waits for the host depends on the device and dtype
    opened = open_pretrained(str(model_of(family)), world=world)
    sampler = assert_samples_as_transformers(opened, load(opened, world.device), load_family(opened.folder))
    assert sampler.uses_graphs == sampler.arch.has_static_decode


@pytest.mark.cuda
def test_a_gpu_trains_on_policy_in_bf16_and_keeps_its_graphs(family, model_of, new_run):
    keys = {"judge": {"_component_": "tests.fakes.ByColumn"}, "device": "cuda", "dtype": "bf16"}
    run = new_run(model=model_of(family), max_steps=2, **keys)
    recipe = run.recipe()
    recipe.train()
    assert recipe.run.sampler.uses_graphs == recipe.run.source.arch.has_static_decode
    assert max(line["sampler_gap"] for line in run.metrics) < 0.05


def test_the_export_of_an_untrained_model_is_its_files(opened):
    model = load(opened)
    stored = dict(model.as_stored(model.state_dict().items(), opened.weights))
    assert_same_weights(stored, load_file(opened.folder / "model.safetensors"))


@pytest.mark.slow
def test_with_lora_in_bf16_the_adapter_loads_in_peft_with_the_logits_of_final(
    family, model_of, new_run, tmp_path
):
    folder = write_family(tmp_path / "model", family, torch.bfloat16)
    keys = {"lora": {"rank": 2}, "judge": {"_component_": "tests.fakes.ByColumn"}, "dtype": "bf16"}
    run = new_run(model=folder, max_steps=2, **keys).set("optimizer.lr=1e-2").train()
    assert max(line["sampler_gap"] for line in run.metrics) < 0.05
    ids = torch.arange(3, 40)[None]
    start, merged = load_family(folder)(ids).logits, load_family(run.output / "final")(ids).logits
    adapted = peft.PeftModel.from_pretrained(load_family(folder), run.output / "adapter")(
        input_ids=ids
    ).logits
    torch.testing.assert_close(adapted, merged, atol=1e-4, rtol=0)
    assert (merged - start).abs().max() > 0.01
