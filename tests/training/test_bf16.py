"""bf16 on a CPU: when it is the default, what it multiplies, and that stored runs keep their type."""

import itertools
import shutil
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torchtune_judges.recipes import evaluate

from tests.runs import ENV, ROOT, Run, assert_same_run, assert_same_weights, read_jsonl
from tests.support.blocks import BY_COLUMN
from tests.support.resuming import KEYS, crashed_copy
from torchtune_judges.checkpoint.dtype import with_run_dtype
from torchtune_judges.cli import main
from torchtune_judges.config import Config, parse_config
from torchtune_judges.errors import InputError
from torchtune_judges.models.linear import linear, onednn_linear, prepack
from torchtune_judges.processes import World, cpu
from torchtune_judges.sampling import build_sampler

BF16, FP32 = torch.bfloat16, torch.float32
AS_IT_IS = {key: value for key, value in ENV.items() if key != "ONEDNN_MAX_CPU_ISA"}


@pytest.fixture
def default_to(monkeypatch):
    """Moves the test to a machine with this default."""
    return lambda dtype: monkeypatch.setattr(
        "torchtune_judges.processes.world.has_bf16_instructions", lambda: dtype == BF16
    )


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ({"avx2": True}, False),
        ({"avx512_f": True}, False),
        ({"avx512_bf16": True}, True),
        ({"amx_bf16": True}, True),
    ],
)
def test_only_bf16_instructions_count(monkeypatch, features, expected):
    # oneDNN says yes to any AVX-512, on which it emulates bf16 slowly.
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert cpu.has_bf16_instructions.__wrapped__() == expected


def test_the_config_overrides_the_machines_default(default_to):
    for default in (BF16, FP32):
        default_to(default)
        assert [World.join("cpu", name).dtype for name in (None, "bf16", "fp32")] == [default, BF16, FP32]


def check_products():
    """Each is the exact product, rounded once."""
    torch.manual_seed(0)
    x, weight, addend, grad = (
        torch.randn(shape).to(BF16) for shape in [(70, 96), (80, 96), (70, 80), (70, 80)]
    )
    exact = x.double() @ weight.double().T
    products = [
        (onednn_linear(x, prepack(weight)), exact),
        (onednn_linear(x, prepack(weight), addend[0]), exact + addend[0]),
        (onednn_linear(x, prepack(weight), addend), exact + addend),
        (forward := linear(x.requires_grad_(), weight.requires_grad_()), exact),
    ]
    forward.backward(grad)
    products += [(x.grad, grad.double() @ weight.double()), (weight.grad, grad.double().T @ x.double())]
    for actual, expected in products:
        assert actual.dtype == BF16
        torch.testing.assert_close(actual.double(), expected, rtol=2**-8, atol=1e-4)


def test_emulated_products_are_rounded_once():
    check_products()


@pytest.mark.slow
def test_this_cpu_as_it_is_defaults_by_its_flags_and_trains(new_run):
    with open("/proc/cpuinfo") as file:
        has_bf16 = bool({"avx512_bf16", "amx_bf16"} & set(file.read().split()))
    script = f"import {__name__} as test; test.check_products()"
    subprocess.run([sys.executable, "-c", script], env=AS_IT_IS, check=True)
    run = new_run(judge=BY_COLUMN)
    subprocess.run(run.command(), cwd=run.folder, env=AS_IT_IS, check=True)
    assert {weight.dtype for weight in run.weights.values()} == {BF16 if has_bf16 else FP32}
    assert all(line["grad_norm"] > 0 and line["sampler_gap"] < 0.05 for line in run.metrics)


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in ("mm", "addmm", "addmm_", "linear"):
            self.dtypes += [arg.dtype for arg in args if isinstance(arg, torch.Tensor)]
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["whole", "lora"])
def test_by_default_every_product_is_in_bf16_and_the_weights_stay_in_fp32(
    new_run, default_to, monkeypatch, lora
):
    default_to(BF16)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)  # or they would be emulated
    recipe = new_run(judge=BY_COLUMN, lora=lora, max_steps=1).recipe()
    with Products() as products:
        recipe.train()
    assert len(products.dtypes) > 100 and set(products.dtypes) == {BF16}
    assert {weight.dtype for weight in recipe.run.policy.parameters()} == {FP32}


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["whole", "lora"])
@pytest.mark.parametrize(("first", "second"), [(BF16, FP32), (FP32, BF16)], ids=str)
def test_a_run_resumes_exactly_on_a_machine_with_another_default(new_run, default_to, first, second, lora):
    keys = KEYS | {"lora": lora, "max_steps": 3}
    default_to(first)
    whole = new_run("whole", **keys).train()
    default_to(second)
    resumed = crashed_copy(whole, new_run("resumed", **keys), 1)
    resumed.train()
    assert resumed.pairs == whole.pairs
    assert [line["loss"] for line in resumed.metrics] == [line["loss"] for line in whole.metrics]
    states = [run.recipe().run.policy.state_dict() for run in (resumed, whole)]
    assert_same_weights(*states)


@pytest.mark.slow
def test_two_processes_resume_a_bf16_run_where_the_default_is_fp32(new_run):
    keys = KEYS | {"judge": BY_COLUMN, "batch_size": 2, "max_steps": 3}
    whole = new_run("whole", dtype="bf16", **keys).warm(processes=2)
    assert_same_run(crashed_copy(whole, new_run("resumed", **keys), 1).warm(processes=2), whole)


def test_a_resume_in_another_type_is_refused(new_run):
    run = new_run(resume_from_checkpoint=True, dtype="bf16").train()
    with pytest.raises(InputError, match=r"dtype: is fp32, but the run in .* is in bf16"):
        run.set("dtype=fp32").train()


def test_a_run_that_recorded_no_type_stays_in_fp32(tmp_path, default_to):
    default_to(BF16)
    folder = shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path / "run")
    keys = KEYS | {"judge": BY_COLUMN}
    with pytest.raises(InputError, match=r"dtype: is bf16, but the run in .* is in fp32"):
        Run(folder, folder / "model", dtype="bf16", **keys).train()
    run = Run(folder, folder / "model", **keys).train()
    assert_same_weights(run.weights, load_file(folder / "expected/model.safetensors"), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"rank": 2, "merge": False}], ids=["whole", "lora"])
@pytest.mark.parametrize(("dtype", "name"), [(FP32, "fp32"), (BF16, "bf16")], ids=["fp32", "bf16"])
def test_a_model_keeps_its_type_wherever_it_goes(new_run, default_to, tmp_path, dtype, name, lora):
    keys = {"lora": lora, "rows": [{"prompt": f"Question {n}"} for n in range(24)], "max_steps": 2}
    run = new_run("first", dtype=name, export_dtype="fp32", eval={"num_prompts": 16}, **keys).train()
    copied = shutil.copytree(run.output / ("adapter" if lora else "final"), tmp_path / "copied")
    checkpoint, exported = run.output / "checkpoints/step_000002", tmp_path / "exported"
    main(["export", str(checkpoint), str(exported)])

    for default, model in itertools.product((BF16, FP32), (copied, exported)):
        default_to(default)
        cfg = parse_config(new_run(f"{model.name}-{default}", model=model, **keys).config, Config)
        assert with_run_dtype(cfg, World.join("cpu")).dtype == (dtype if default == BF16 else FP32)

    default_to(FP32 if dtype == BF16 else BF16)
    sampled = []
    for model in (copied, exported, checkpoint):
        names = {"model": str(model), "baseline": run.config["pretrained"]}
        raw = OmegaConf.merge(run.config, {"dtype": None, "eval": names})
        with patch("torchtune_judges.evaluation.stored_models.build_sampler", wraps=build_sampler) as spy:
            evaluate.main(parse_config(raw, evaluate.EvaluateConfig), World.join("cpu"))
        sampled += [call.args[2].dtype for call in spy.call_args_list]
    assert sampled == 6 * [dtype]
    for path in run.output.glob("evaluations/*/metrics.jsonl"):
        for key in ("eval/completion_characters", "eval/start/completion_characters"):
            assert read_jsonl(path)[-1][key] == run.metrics[-1][key]


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"lora": {"rank": 2}}, {"dtype": "bf16"}], ids=str)
def test_training_ignores_the_default_dtype_which_a_loading_judge_changes(new_run, keys):
    expected, run = new_run("plain", **keys).train(), new_run(**keys)
    recipe = run.recipe()
    torch.set_default_dtype(BF16)
    try:
        recipe.train()
    finally:
        torch.set_default_dtype(FP32)
    recipe.run.finish()
    assert_same_run(run, expected)
