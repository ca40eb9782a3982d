"""What any machine can tell of the GPU's path: that it compiles, what it launches, what it is given."""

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
from tests.models.test_decoder import pack
from tests.runs import ENV, ROOT
from torchtune_judges.config import SamplingConfig
from torchtune_judges.kernels import PLAIN

launches = pytest.importorskip("benchmarks.launches")

LEAST_SHARED_MEMORY = 99 * 1024  # of any GPU since Ampere


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_and_no_new_length_compiles_again(capability):
    env = {key: value for key, value in ENV.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_for_gpus", str(capability)]
    binaries = [json.loads(line) for line in subprocess.check_output(command, env=env).splitlines()]
    source = "".join(path.read_text() for path in ROOT.glob("torchtune_judges/kernels/fused/*.py"))
    assert {name for name, _, _ in binaries} == set(re.findall(r"(\w+)\[(?:\(|grid\])", source))
    assert all(size > 0 and shared <= LEAST_SHARED_MEMORY for _, size, shared in binaries)


@pytest.mark.parametrize("keys", launches.FILTERS, ids=str)
def test_a_decode_step_takes_at_most_300_launches_and_no_host_sync(keys):
    step = launches.decode_step(SHAPES["qwen2.5-1.5b"].arch, SamplingConfig(**keys), launches.GPU_KERNELS)
    counts = launches.count_launches(step)
    assert counts["linear"] == 4 * 28 + 1 and counts["_attend_to_split"] == 28 and counts.total() <= 300


@pytest.mark.parametrize("sync", [torch.Tensor.item, torch.Tensor.cpu, bool, lambda x: x + torch.ones(1)])
def test_the_count_notices_a_host_sync(sync):
    with pytest.raises(RuntimeError):
        launches.count_launches(lambda: sync(torch.ones(1, device="meta")))


@pytest.fixture
def flash_on_a_cpu():
    """Stands in for the kernel, which aligns the causal mask at the bottom right."""

    def flash(q, k, v, q_starts, k_starts, max_q, max_k, dropout, is_causal, return_debug_mask):
        assert q_starts.dtype == k_starts.dtype == torch.int32 and is_causal and not dropout
        assert (q_starts[-1], k_starts[-1]) == (len(q), len(k))
        outputs = []
        for (a, b), (c, d) in zip(pairwise(q_starts.tolist()), pairwise(k_starts.tolist()), strict=True):
            assert 0 < b - a <= max_q and d - c <= max_k
            heads = (x.transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d]))
            mask = causal_lower_right(b - a, d - c)._materialize()
            outputs.append(F.scaled_dot_product_attention(*heads, mask, enable_gqa=True).transpose(0, 1))
        return torch.cat(outputs), *[torch.empty(0)] * 4

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash, "CPU")
        yield


@pytest.mark.parametrize("seed", range(20))
def test_flash_attention_is_given_each_rows_own_keys(flash_on_a_cpu, seed):
    rng = random.Random(seed)
    packed = pack([[rng.choice([0, 2]) for _ in range(rng.randint(1, 7))] for _ in range(rng.randint(1, 8))])
    torch.manual_seed(seed)
    q, kv = (torch.randn(len(packed.tokens), heads, 8) for heads in (6, 4))
    torch.testing.assert_close(*(k.packed_attention(q, kv, packed) for k in (launches.GPU_KERNELS, PLAIN)))
