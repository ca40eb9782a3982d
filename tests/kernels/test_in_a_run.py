"""The kernels inside the sampler and the recipe, and what happens when one does not work."""

import sys
from unittest.mock import patch

import pytest
import torch
from torchao.dtypes.nf4tensor import NF4Tensor

from tests.runs import assert_same_run, assert_same_weights
from tests.support.blocks import SMALL
from tests.support.resuming import crashed_copy
from tests.support.samplers import COARSE, PROMPTS, TracedSteps, make_sampler, sample_ids
from tests.tiny import CPU, load_decoder, write_model
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.kernels import REFERENCE_KERNELS
from torchtune_judges.models.native import Layer
from torchtune_judges.sampling.local.scheduler import Scheduler
from torchtune_judges.training import kernel_choice

pytestmark = pytest.mark.slow

fused = pytest.importorskip("torchtune_judges.kernels.fused")

DEVICES = [pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "override"),
    [
        ("qwen3", "enable_activation_checkpointing=true"),
        ("qwen2-yarn", "compile=true"),
        ("qwen2", "sampling.cache_tokens=48"),
    ],
)
def test_a_run_is_the_same_with_triton_as_with_torch(new_run, model_of, device, family, override):
    keys = SMALL | {"model": model_of(family), "device": device}
    plain = new_run("plain", kernels="torch", **keys).train()
    fast = new_run("fast", kernels="triton", **keys).set(override).train()
    assert fast.pairs == plain.pairs and max(line["sampler_gap"] for line in fast.metrics) < 1e-5
    assert_same_weights(fast.weights, plain.weights, atol=1e-5)
    assert not torch.equal(*(run.weights["model.norm.weight"] for run in (fast, plain)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("decoding_rows", [128, 4], ids=["read in the product", "unpacked first"])
def test_qlora_is_the_same_with_triton_as_with_torch(new_run, tmp_path, monkeypatch, device, decoding_rows):
    monkeypatch.setattr("torchtune_judges.models.lora.DECODING_ROWS", decoding_rows)
    model = write_model(tmp_path / "model", "llama-biased", hidden_size=64, intermediate_size=64)
    keys = SMALL | {"model": model, "device": device, "lora": {"rank": 2, "quantize_base": True}}
    keys["optimizer"] = SMALL["optimizer"] | {"lr": 0.05}  # at 0.5 the adapters diverge
    plain = new_run("plain", kernels="torch", **keys).train()
    fast = new_run("fast", kernels="triton", **keys)
    recipe = fast.recipe()
    with patch.object(NF4Tensor, "get_original_weight", side_effect=AssertionError):
        recipe.train()
    recipe.run.finish()
    assert fast.pairs == plain.pairs and max(line["sampler_gap"] for line in fast.metrics) < 1e-5
    assert_same_weights(fast.weights, plain.weights, atol=1e-5)


@pytest.mark.interpreter
@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])
@pytest.mark.parametrize("family", ["llama-biased", "qwen3"])
def test_a_run_is_the_same_through_the_fused_products(
    new_run, model_of, plain_linear, monkeypatch, family, lora
):
    monkeypatch.setattr("torchtune_judges.models.lora.has_onednn", lambda *_: False)
    keys = SMALL | {"model": model_of(family), "lora": lora, "optimizer": SMALL["optimizer"] | {"lr": 0.05}}
    plain = new_run("plain", kernels="torch", **keys).train()
    with patch.object(Layer, "decode", autospec=True, side_effect=Layer.decode) as decode:
        fast = new_run("fast", kernels="triton", **keys).train()
    assert decode.called
    assert fast.pairs == plain.pairs and max(line["sampler_gap"] for line in fast.metrics) < 1e-5


@pytest.mark.interpreter
def test_two_processes_train_and_resume_with_triton(new_run):
    keys = SMALL | {"kernels": "triton", "batch_size": 1}
    keys |= {"save_every_n_steps": 1, "resume_from_checkpoint": True}
    two = new_run("two", **keys).warm(processes=2)
    assert_same_weights(two.weights, new_run("plain", **SMALL).train().weights, atol=1e-5)
    assert_same_run(crashed_copy(two, new_run("resumed", **keys), 1).warm(processes=2), two)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "override",
    ["sampling.top_p=0.9", "enable_activation_checkpointing=true", "sampling.cache_tokens=48", "lora.rank=4"],
)
def test_a_gpu_trains_in_bf16_through_every_kernel_and_graphs(new_run, model_of, override):
    run = new_run(model=model_of("qwen3"), device="cuda", dtype="bf16", judge=SMALL["judge"]).set(override)
    recipe = run.recipe()
    recipe.train()
    unfused = set(filter(recipe.run.policy.kernels.is_reference, recipe.run.source.arch.operations))
    assert unfused == (set() if torch.cuda.get_device_capability() == (9, 0) else {"decode_linear"})
    assert recipe.run.sampler.uses_graphs and max(line["sampler_gap"] for line in run.metrics) < 0.05


class KeptKeys(TracedSteps):
    def run(self, key, step, live_rows):
        self.traces[key] = step()


@pytest.mark.interpreter
def test_graphs_depend_on_the_batch_size_alone(source, monkeypatch):
    keys, prompts = {"max_batch_size": 4, "max_new_tokens": 7}, PROMPTS[:4]
    expected = sample_ids(make_sampler(source, **keys), prompts)
    sampler, policy, graphs = make_sampler(source, COARSE, **keys), load_decoder(source), KeptKeys()
    policy.kernels = fused.fused_kernels(CPU, torch.float32)
    sampler.load_weights(policy)
    monkeypatch.setattr(Scheduler, "_graphs", property(lambda _: graphs, lambda *_: None), raising=False)
    assert sample_ids(sampler, prompts) == expected
    assert len({span for _, span in graphs.traces}) == 1


def slightly_off(gate_up):
    return 1.01 * REFERENCE_KERNELS.swiglu(gate_up)


def wrong_gradient(gate_up):
    out = REFERENCE_KERNELS.swiglu(gate_up)
    return 2 * out - out.detach()


def does_not_build(gate_up):
    raise OSError("no C compiler")


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("faulty", "finding"),
    [(slightly_off, "off by 1.0e-02"), (wrong_gradient, "off by 1.0e+00"), (does_not_build, "no C compiler")],
)
def test_a_faulty_kernel_is_replaced_loudly_unless_asked_for(new_run, monkeypatch, caplog, faulty, finding):
    monkeypatch.setattr(fused, "swiglu", faulty)
    with pytest.raises(RunError, match="swiglu: ") as refusal:
        new_run(kernels="triton").recipe()
    assert finding in str(refusal.value)

    monkeypatch.setattr(kernel_choice, "wants_triton", lambda *_: True)  # as on a GPU
    recipe = new_run().recipe()
    assert "WARNING" in caplog.text and finding in caplog.text
    for model in (recipe.run.policy, recipe.run.reference, recipe.run.sampler.engine.model):
        assert model.kernels.is_reference("swiglu") and not model.kernels.is_reference("add_norm")


def test_without_triton_the_message_says_so(new_run, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(sys.modules, "torchtune_judges.kernels.fused", None)
    with pytest.raises(RunError, match="Triton is missing"):
        new_run(kernels="triton").recipe()


@pytest.mark.parametrize(("interpret", "dtype"), [("0", "fp32"), ("1", "bf16")])
def test_a_cpu_refuses_triton_where_it_cannot_work(new_run, monkeypatch, interpret, dtype):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    with pytest.raises(InputError, match="TRITON_INTERPRET=1 and dtype=fp32"):
        new_run(kernels="triton", dtype=dtype).recipe()
