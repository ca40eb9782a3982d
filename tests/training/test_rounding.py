import pytest
import torch
from safetensors.torch import load_file

from tests.runs import assert_same_run, assert_same_weights
from tests.support.blocks import BY_COLUMN
from tests.support.resuming import KEYS, crashed_copy
from tests.support.updates import hf_weights
from tests.tiny import load_hf, write_tokenizer
from torchtune_judges.cli import main
from torchtune_judges.models.native import to_hf
from torchtune_judges.training import rounding
from torchtune_judges.training.rounding import dither_within_bf16


@pytest.fixture(scope="module")
def on_the_grid(model, tmp_path_factory):
    """A model that is stored in bf16, as pretrained ones are."""
    folder = tmp_path_factory.mktemp("bf16")
    load_hf(model, torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def scattered(values, seed=0):
    module = torch.nn.ParameterDict({"weight": values.float().clone()})
    dither_within_bf16(module, seed)
    return module["weight"].detach()


def share_that_differs(weights, others):
    return torch.cat([(weights[name] != others[name]).flatten() for name in weights]).float().mean().item()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scattering_leaves_every_finite_value_as_it_computes(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).repeat(16)
    values = values[values.isfinite()]
    assert torch.equal(scattered(values).bfloat16(), values.bfloat16())


def test_fp32_weights_keep_their_own_place():
    values = torch.tensor([0.1, -1 / 3, 1e-20])
    assert torch.equal(scattered(values), values)


@pytest.mark.parametrize("start", [0.0234375, -0.3125, 1.0])
@pytest.mark.parametrize("steps", [0.02, -0.02, 0.3])
def test_rounded_weights_follow_an_update_far_below_the_grids_step(start, steps):
    weights, update = torch.full((10**6,), start), steps * abs(start) / 256
    assert torch.equal((weights + update).bfloat16(), weights.bfloat16())
    followed = (scattered(weights) + update).bfloat16().double().mean() - start
    assert followed == pytest.approx(update, rel=0.04)


@pytest.mark.slow
def test_the_draw_does_not_depend_on_the_sharding(new_run, on_the_grid):
    keys = {"model": on_the_grid, "dtype": "bf16", "export_dtype": "fp32", "max_steps": 1}
    one = new_run("one", **keys).set("optimizer.lr=0").train()
    three = new_run("three", **keys).warm("optimizer.lr=0", processes=3)
    assert_same_weights(three.weights, one.weights)
    start = load_file(on_the_grid / "model.safetensors")
    assert share_that_differs(one.weights, start) > 0.99
    assert_same_weights({name: weight.bfloat16() for name, weight in one.weights.items()}, start)
    assert one.metrics[0]["weights_moved"] == three.metrics[0]["weights_moved"] == 0


def test_a_small_step_moves_the_bf16_model_as_far_as_the_fp32_one(new_run, on_the_grid):
    start = load_file(on_the_grid / "model.safetensors")

    def move(export_dtype):
        keys = {"judge": BY_COLUMN, "dtype": "bf16", "max_steps": 1, "export_dtype": export_dtype}
        run = new_run(export_dtype, on_the_grid, **keys).set("optimizer.lr=3e-5")
        recipe = run.recipe()
        origin = start if export_dtype == "bf16" else hf_weights(recipe)
        weights = run.train().weights
        return torch.cat([(weights[name].float() - origin[name].float()).flatten() for name in start])

    exact, rounded = move("fp32"), move("bf16")
    assert rounded @ exact / (exact @ exact) == pytest.approx(1, abs=0.2)


def test_final_holds_the_weights_that_were_evaluated(new_run, on_the_grid, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)  # prepacking hides the weights
    run = new_run(model=on_the_grid, judge=BY_COLUMN, dtype="bf16", eval={"num_prompts": 2})
    recipe = run.set("optimizer.lr=1e-4").recipe()
    evaluated, evaluate = {}, recipe.run.evaluator.evaluate

    def watched(*arguments):
        for name, weight in recipe.run.sampler.engine.model.state_dict().items():
            evaluated.update(to_hf(name, weight, recipe.run.source.arch))
        return evaluate(*arguments)

    recipe.run.evaluator.evaluate = watched
    recipe.train()
    recipe.run.finish()
    assert_same_weights(run.weights, evaluated)
    assert load_hf(run.output / "final", "auto").dtype == torch.bfloat16
    moved = share_that_differs(run.weights, load_file(on_the_grid / "model.safetensors"))
    assert 0.05 < moved < 0.95 and run.metrics[-1]["weights_moved"] == pytest.approx(moved)

    checkpoint = str(run.output / "checkpoints/step_000003")
    main(["export", checkpoint, str(tmp_path / "default")])
    main(["export", "--dtype", "fp32", checkpoint, str(tmp_path / "fp32")])
    assert_same_weights(load_file(tmp_path / "default/model.safetensors"), evaluated)
    exact = load_file(tmp_path / "fp32/model.safetensors")
    assert load_hf(tmp_path / "fp32", "auto").dtype == torch.float32
    assert_same_weights({name: weight.bfloat16() for name, weight in exact.items()}, evaluated)


def test_a_larger_models_share_is_estimated_closely(new_run, on_the_grid, monkeypatch):
    monkeypatch.setattr(rounding, "WATCHED_WEIGHTS", 4000)
    run = new_run(model=on_the_grid, judge=BY_COLUMN, dtype="bf16").set("optimizer.lr=1e-4").train()
    moved = share_that_differs(run.weights, load_file(on_the_grid / "model.safetensors"))
    assert 0 < abs(run.metrics[-1]["weights_moved"] - moved) < 0.03


@pytest.mark.slow
def test_bf16_with_a_moving_reference_resumes_exactly(new_run, on_the_grid):
    keys = KEYS | {"model": on_the_grid, "dtype": "bf16", "reference": {"sync_every_n_steps": 3, "mix": 0.5}}
    whole = new_run("whole", **keys)
    recipe = whole.recipe()
    assert_same_weights(recipe.run.reference.state_dict(), recipe.run.policy.state_dict())
    whole.train()
    for step in (2, 4):
        assert_same_run(crashed_copy(whole, new_run(f"at{step}", **keys), step).train(), whole)
