"""What any machine can tell of the GPU's path: that it compiles, what it launches, what it is given."""

import dataclasses
import json
import random
import re
import subprocess
import sys
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

from benchmarks.workloads import SHAPES
from tests.runs import ENV, ROOT
from tests.support.parity import pack
from torchtune_judges.config import SamplingConfig
from torchtune_judges.kernels import REFERENCE_KERNELS
from torchtune_judges.kernels.reference import Runs
from torchtune_judges.models.packing import PackedTokens
from torchtune_judges.training.kernel_choice import TOLERANCE

launches = pytest.importorskip("benchmarks.launches")

LEAST_SHARED_MEMORY = 99 * 1024  # of any GPU since Ampere
HOPPER_ONLY = {"_linear": 227 * 1024}


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_and_no_new_length_compiles_again(capability):
    env = {key: value for key, value in ENV.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_for_gpus", str(capability)]
    binaries = [json.loads(line) for line in subprocess.check_output(command, env=env).splitlines()]
    source = "".join(path.read_text() for path in ROOT.glob("torchtune_judges/kernels/fused/*.py"))
    launched = set(re.findall(r"(\w+)\[(?:\(|grid\])", source))
    assert {name for name, _, _ in binaries} == launched - (set() if capability == 90 else set(HOPPER_ONLY))
    for name, size, shared in binaries:
        assert size > 0 and shared <= HOPPER_ONLY.get(name, LEAST_SHARED_MEMORY), name


@pytest.mark.parametrize("keys", launches.FILTERS, ids=str)
def test_a_decode_step_takes_at_most_300_launches_and_no_host_sync(keys):
    step = launches.decode_step(SHAPES["qwen2.5-1.5b"].arch, SamplingConfig(**keys), launches.GPU_KERNELS)
    counts = launches.count_launches(step)
    assert counts["linear"] == 4 * 28 + 1 and counts["_attend_to_split"] == 28 and counts.total() <= 300


def test_a_hopper_decodes_through_the_fused_products():
    step = launches.decode_step(SHAPES["qwen2.5-1.5b"].arch, SamplingConfig(), launches.HOPPER_KERNELS)
    counts = launches.count_launches(step)
    assert (counts["_linear"], counts["linear"], counts["_swiglu"]) == (4 * 28, 1, 0)


@pytest.mark.parametrize(
    ("capability", "hip", "interprets", "expected"),
    [
        ((9, 0), None, False, True),
        ((8, 9), None, False, False),
        ((9, 0), "6.4", False, False),
        ((9, 0), None, True, False),
    ],
)
def test_only_a_real_hopper_overlaps_its_launches(monkeypatch, capability, hip, interprets, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setenv("TRITON_INTERPRET", str(int(interprets)))
    assert pytest.importorskip("torchtune_judges.kernels.fused.overlap").is_hopper.__wrapped__() == expected


@pytest.mark.parametrize("sync", [torch.Tensor.item, torch.Tensor.cpu, bool, lambda x: x + torch.ones(1)])
def test_the_count_notices_a_host_sync(sync):
    with pytest.raises(RuntimeError):
        launches.count_launches(lambda: sync(torch.ones(1, device="meta")))


@pytest.fixture
def flash_on_a_cpu():
    """Stands in for the kernel, which aligns the causal mask at the bottom right."""

    def flash(q, k, v, q_starts, k_starts, max_q, max_k, dropout, is_causal, return_debug_mask, **window):
        assert q_starts.dtype == k_starts.dtype == torch.int32 and is_causal and not dropout
        assert (q_starts[-1], k_starts[-1]) == (len(q), len(k))
        outputs = []
        for (a, b), (c, d) in zip(pairwise(q_starts.tolist()), pairwise(k_starts.tolist()), strict=True):
            assert 0 < b - a <= max_q and d - c <= max_k
            heads = (x.transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d]))
            mask = causal_lower_right(b - a, d - c)._materialize()
            if window:  # query i of n sees the keys from i + m - n - left on, if there are m
                assert window["window_size_right"] == 0
                mask = mask.triu((d - c) - (b - a) - window["window_size_left"])
            outputs.append(F.scaled_dot_product_attention(*heads, mask, enable_gqa=True).transpose(0, 1))
        return torch.cat(outputs), *[torch.empty(0)] * 4

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash, "CPU")
        yield


@pytest.mark.parametrize("window", [None, 1, 3])
@pytest.mark.parametrize("seed", range(20))
def test_flash_attention_is_given_each_rows_own_keys(flash_on_a_cpu, seed, window):
    rng = random.Random(seed)
    packed = pack([[rng.choice([0, 2]) for _ in range(rng.randint(1, 7))] for _ in range(rng.randint(1, 8))])
    torch.manual_seed(seed)
    q, kv = (torch.randn(len(packed.tokens), heads, 8) for heads in (6, 4))
    results = (
        kernels.packed_attention(q, kv, packed, window)
        for kernels in (launches.GPU_KERNELS, REFERENCE_KERNELS)
    )
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("head_dim", "window", "is_flash"),
    [(256, None, True), (256, 2, True), (512, None, False), (264, 2, False), (20, None, False)],
)
def test_each_layer_takes_flash_attention_if_it_can_and_else_repeats_its_kv_heads(
    monkeypatch, head_dim, window, is_flash
):
    """With grouped heads, torch has only flash attention and a route that is quadratic in memory."""
    host = pack([[0, 2, 2, 0], [0, 2, 0]])
    packed, kv_heads = PackedTokens(*(tensor.to("meta") for tensor in dataclasses.astuple(host))), []
    vars(packed)["runs"] = Runs(*(tensor.to("meta") for tensor in host.runs))
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda q, k, *_, **__: kv_heads.append(k.shape[1]) or q
    )
    q, kv = (torch.empty(5, heads, head_dim, device="meta").bfloat16() for heads in (6, 4))
    counts = launches.count_launches(lambda: packed.attend(q, kv, launches.GPU_KERNELS, window))
    assert (counts["_flash_attention_forward"], kv_heads) == ((1, []) if is_flash else (0, [6]))


def test_qlora_decodes_with_fewer_bytes_than_lora(monkeypatch):
    arch = dataclasses.replace(SHAPES["llama3.1-8b"].arch, num_layers=2)
    lora, in_parts = (launches.decoding_bytes(arch, nf4, launches.GPU_KERNELS) for nf4 in (False, True))
    monkeypatch.setattr("torchtune_judges.kernels.fused.nf4.MAX_PARTS", 1)
    qlora = launches.decoding_bytes(arch, True, launches.GPU_KERNELS)
    matrices = 2 * sum(shape.inputs * shape.outputs for shape in arch.projections.values())
    assert lora > matrices + 2 * arch.vocab_size * arch.dim
    assert qlora < lora - 0.7 * matrices
    assert 0 < in_parts - qlora < matrices / 10  # the partial sums


@pytest.mark.slow
def test_the_compiled_kernels_agree_in_bf16_and_stay_within_their_tensors():
    pytest.importorskip("ttsem")
    pytest.importorskip("triton", minversion="3.7")  # ttsem cannot read what older ones print
    env = {key: value for key, value in ENV.items() if key != "TRITON_INTERPRET"}
    output = subprocess.check_output([sys.executable, "-m", "tests.kernels.run_compiled"], env=env)
    errors, faults = json.loads(output)
    assert errors.keys() == {field.name for field in dataclasses.fields(REFERENCE_KERNELS)} - {
        "packed_attention"
    }
    assert max(errors.values()) <= TOLERANCE[torch.bfloat16], errors
    assert len(faults) == 2 and all("past the end" in fault for fault in faults), faults
