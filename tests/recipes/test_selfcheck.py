import re
import subprocess
import sys

import pytest
import torch
from torchtune_judges.recipes import selfcheck

from tests.runs import ENV, TUNE
from tests.tiers import slow_except
from torchtune_judges.cli.selfcheck.bench import Bench, SelfcheckConfig
from torchtune_judges.errors import RunError
from torchtune_judges.models import Decoder
from torchtune_judges.processes import World


def results(output):
    return dict(re.findall(r"^\| (\w[\w ]*?) +\| (ok|FAILED|skipped|figure) ", output, re.M))


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "keys"), [([], []), (["--nproc_per_node", "2"], ["dtype=bf16"])])
def test_a_sound_machine_passes_and_nothing_is_left(tmp_path, launcher, keys):
    command = [
        *TUNE,
        *launcher,
        "torchtune_judges/recipes/selfcheck",
        "--config",
        "none",
        "device=cpu",
        *keys,
    ]
    output = subprocess.check_output(command, cwd=tmp_path, env=ENV | {"HF_HUB_OFFLINE": "1"}, text=True)
    passed = ["collectives", "sharded step", "weight sync", "save and resume", "memory"]
    others = dict.fromkeys(["kernels", "graph capture", "reserved memory"], "skipped") | {"speed": "figure"}
    assert results(output) == dict.fromkeys(passed, "ok") | others
    assert "at the floor" in output and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("gib", "dtype", "shape"),
    [
        (14.6, torch.float32, "smollm2-135m"),  # a T4
        (11.6, torch.bfloat16, "smollm2-135m"),
        (3.8, torch.float32, "small"),
        (23.6, torch.bfloat16, "qwen2.5-0.5b"),
    ],
)
def test_a_small_gpu_is_timed_on_work_that_fits_it(tmp_path, monkeypatch, gib, dtype, shape):
    monkeypatch.setattr("torchtune_judges.training.memory.device_capacity", lambda _: gib * 2**30)
    bench = Bench(SelfcheckConfig(kernels="torch"), World(0, 1, torch.device("cuda"), dtype), tmp_path, None)
    assert bench.timed_work.shape == shape


def unrestored_optimizer(self, state):
    pass


def without_positions(self, positions, rope=Decoder._rope):
    return rope(self, 0 * positions)


def loads_only_once(self, policy):
    if not hasattr(self, "loaded"):
        self.loaded = self.engine.load(policy)


FAULTS = {
    "collectives": ("torch.distributed.all_reduce", lambda tensor: tensor.mul_(2)),
    "sharded step": ("torchtune_judges.models.native.Decoder._rope", without_positions),
    "weight sync": ("torchtune_judges.sampling.LocalSampler.load_weights", loads_only_once),
    "save and resume": ("torch.optim.Optimizer.load_state_dict", unrestored_optimizer),
    "memory and speed": ("torchtune_judges.training.costs.SMALL_TENSORS", -(2**27)),
}


@pytest.mark.parametrize("name", slow_except(FAULTS, "weight sync"))
def test_each_check_notices_a_fault(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(*FAULTS[name])
    monkeypatch.setattr(selfcheck, "CHECKS", {name: selfcheck.CHECKS[name]})
    with pytest.raises(RunError, match="These checks failed"):
        selfcheck.main(SelfcheckConfig(output_dir=str(tmp_path)), World.join("cpu"))
    assert "FAILED" in results(output := capsys.readouterr().out).values() and "Error" not in output


@pytest.mark.slow
@pytest.mark.interpreter
def test_each_kernel_gets_a_row(tmp_path, monkeypatch, capsys):
    fused = pytest.importorskip("torchtune_judges.kernels.fused")
    monkeypatch.setattr(fused, "swiglu", lambda gate_up: 1 / 0)
    monkeypatch.setattr(selfcheck, "CHECKS", {"kernels": selfcheck.CHECKS["kernels"]})
    with pytest.raises(RunError, match=r"failed: kernel swiglu\."):
        selfcheck.main(SelfcheckConfig(output_dir=str(tmp_path), kernels="triton"), World.join("cpu"))
    assert list(results(capsys.readouterr().out).values()).count("ok") == 11


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["--nproc_per_node", "2"]])
def test_it_is_a_command_too_and_opens_with_no_notice(tmp_path, more):
    command = [sys.executable, "-c", "from torchtune_judges.cli import main; main()", "selfcheck", *more]
    result = subprocess.run([*command, "device=cpu"], cwd=tmp_path, env=ENV, capture_output=True, text=True)
    assert result.returncode == 0 and "save and resume" in result.stdout, result.stderr
    assert "torchao" not in result.stdout + result.stderr
