"""Each Triton kernel against its reference implementation: on a GPU, or else in Triton's interpreter."""

import dataclasses
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.tiers import slow_except
from torchtune_judges.config import SamplingConfig
from torchtune_judges.kernels import REFERENCE_KERNELS
from torchtune_judges.kernels.attention import CacheEntry, PagedRows
from torchtune_judges.kernels.reference import Matrices
from torchtune_judges.models.base import Attention
from torchtune_judges.models.lora import quantized
from torchtune_judges.training.kernel_choice import TOLERANCE, KernelCases, largest_error

fused = pytest.importorskip("torchtune_judges.kernels.fused")

# The interpreter's bf16 is faulty, so there fp16 stands in for it.
PLACES = [
    pytest.param((torch.device(device), dtype), id=f"{device}-{dtype}", marks=getattr(pytest.mark, mark))
    for device, mark, narrow in [("cpu", "interpreter", torch.float16), ("cuda", "cuda", torch.bfloat16)]
    for dtype in (torch.float32, narrow)
]
SHAPES = {
    "odd": {"dim": 75, "mlp_dim": 333, "num_heads": 7, "num_kv_heads": 1, "head_dim": 24, "vocab_size": 2311},
    "normed": {"dim": 1100, "num_heads": 6, "num_kv_heads": 3, "head_dim": 80, "qk_norm": True},
    "usual": {"dim": 1536, "num_heads": 12, "num_kv_heads": 2, "head_dim": 128},
    "ungrouped": {"dim": 4100, "num_heads": 2, "num_kv_heads": 2, "head_dim": 8, "qk_norm": True},
}
FILTERS = [
    {},
    {"temperature": 0.0, "top_k": 5},
    {"temperature": 1.7, "top_k": 7},
    {"top_p": 0.8},
    {"temperature": 0.6, "min_p": 0.05},
    {"top_k": 40, "top_p": 0.9, "min_p": 0.02},
    {"top_k": 5000, "top_p": 1e-6},
]


@pytest.fixture(params=PLACES)
def place(request):
    return request.param


def assert_agrees(name, arch, place, **keywords):
    actual, expected = (
        getattr(KernelCases(arch, SamplingConfig(), *place), name)(
            partial(getattr(version, name), **keywords)
        )
        for version in (fused.fused_kernels(*place), REFERENCE_KERNELS)
    )
    assert largest_error(actual, expected) <= TOLERANCE[place[1]]


@pytest.mark.parametrize("shape", slow_except(SHAPES, "odd"))
@pytest.mark.parametrize(
    "name", [f.name for f in dataclasses.fields(REFERENCE_KERNELS) if f.name != "packed_attention"]
)
def test_results_and_gradients_agree_at_odd_sizes(source, place, name, shape):
    assert_agrees(name, dataclasses.replace(source.arch, **SHAPES[shape]), place)


@pytest.mark.cuda
@pytest.mark.parametrize("shape", SHAPES)
def test_flash_attention_agrees_on_rows_that_share_prefixes(source, shape):
    arch = dataclasses.replace(source.arch, **SHAPES[shape])
    assert_agrees("packed_attention", arch, (torch.device("cuda"), torch.bfloat16))


@pytest.mark.cuda
@pytest.mark.parametrize("layer", [Attention(8, 2, 64, window=33), Attention(8, 1, 512)], ids=str)
def test_attention_on_a_gpu_agrees_with_a_window_and_with_wide_heads(layer):
    for name in ("packed_attention", "decode_attention"):
        assert_agrees(name, SimpleNamespace(attention=[layer]), (torch.device("cuda"), torch.bfloat16))


@pytest.mark.parametrize("ending", ["whole", "gated", "in_parts"])
@pytest.mark.parametrize("rank", [0, 3, 200])
@pytest.mark.parametrize(
    ("device", "rows", "outputs", "inputs"),
    [
        pytest.param("cpu", 5, 70, 333, marks=pytest.mark.interpreter),
        pytest.param("cpu", 17, 8500, 70, marks=[pytest.mark.interpreter, pytest.mark.slow]),
        *(
            pytest.param("cuda", *sizes, marks=pytest.mark.cuda)
            for sizes in [(32, 9728, 896), (64, 1536, 8960), (1, 1152, 896), (17, 70, 333)]
        ),
    ],
)
def test_a_decode_steps_product_equals_one_in_fp64(device, rows, outputs, inputs, rank, ending):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    torch.manual_seed(0)
    shapes = [(outputs, inputs), (outputs,), (rank, inputs), (outputs, rank)]
    x, tensors = torch.randn(rows, inputs), [torch.randn(one) / max(1, one[-1]) ** 0.5 for one in shapes]
    x, *tensors = (tensor.to(device, dtype) for tensor in (x, *tensors))
    weight, bias, a, b = (tensor.double() for tensor in tensors)
    expected = x.double() @ (weight + b @ a).T + bias
    if ending == "gated":
        expected = (
            expected[:, : outputs // 2] * expected[:, : outputs // 2].sigmoid() * expected[:, outputs // 2 :]
        )
    operation = fused.fused_kernels(x.device, dtype).decode_linear
    actual = operation(x, Matrices(*tensors[: 4 if rank else 2]), ending == "gated", ending == "in_parts")
    actual = actual.sum(dim=0) if ending == "in_parts" else actual
    assert (actual - expected).norm() / expected.norm() < (1e-5 if device == "cpu" else 6e-3)


@pytest.mark.parametrize("shape", [(64, 192), (96, 64), (64, 75)], ids=str)
def test_nf4_is_unpacked_to_exactly_torchaos_weights(place, shape):
    torch.manual_seed(0)
    weight = quantized((torch.randn(shape) * torch.rand(shape[0], 1)).to(*place))
    # In fp32, a GPU may fuse a product and a sum into one rounding.
    limits = {"rtol": 1e-6 if place[1] == torch.float32 else 0, "atol": 0}
    expected, identity = weight.get_original_weight(), torch.eye(shape[1]).to(*place)
    torch.testing.assert_close(fused.dequantize(weight), expected, **limits)
    torch.testing.assert_close(fused.nf4_linear(identity, weight, None), expected.T, **limits)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["add_norm", "rotate"])
def test_a_program_sums_the_weights_gradient_over_many_tiles(source, place, name, monkeypatch):
    monkeypatch.setattr("torchtune_judges.kernels.fused.tiles.MAX_SUMMING_PROGRAMS", 3)
    assert_agrees(name, dataclasses.replace(source.arch, **SHAPES["normed"]), place)


def paged(cache, positions, block_tokens):
    """`cache` [rows, 2 * kv_heads, length, head_dim] in blocks, which lie in a random order."""
    blocks = cache.unflatten(2, (-1, block_tokens)).transpose(1, 2).flatten(0, 1)
    order = torch.randperm(len(blocks), device=cache.device)
    rows = PagedRows(order.argsort().view(len(cache), -1), positions, int(positions.max()) + 1, block_tokens)
    return CacheEntry(blocks[order].contiguous(), rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"window": 1},
        {"window": 130},
        {"window": 64, "softcap": 1.5},
        {"sinks": [-30, -1, 0, 2, 5, 200]},
        {"window": 9, "sinks": [3, 2, 1, 0, -1, -2]},
    ],
    ids=str,
)
@pytest.mark.parametrize("programs", [1, 40])
def test_decode_attention_matches_a_loop_and_reads_no_other_entry(place, keys, programs, monkeypatch):
    attention = pytest.importorskip("torchtune_judges.kernels.fused.attention")
    monkeypatch.setitem(attention.PROGRAMS, place[0].type, programs)
    torch.manual_seed(0)
    positions = torch.tensor([0, 1, 63, 64, 129, 332], device=place[0])
    q, cache = torch.randn(6, 6, 16).to(*place), torch.randn(6, 4, 336, 16).to(*place)
    sinks = torch.tensor(keys.get("sinks", [-torch.inf] * 6)).to(*place)
    keys = keys | {"sinks": sinks} if "sinks" in keys else keys
    poisoned, expected = torch.full_like(cache, torch.nan), torch.empty_like(q)
    for row, position in enumerate(positions.tolist()):
        seen = slice(max(0, position + 1 - keys.get("window", 333)), position + 1)
        poisoned[row, :, seen] = cache[row, :, seen]
        for head in range(6):
            scores = cache[row, head // 3, seen].float() @ q[row, head].float() / 4
            scores = 1.5 * torch.tanh(scores / 1.5) if "softcap" in keys else scores
            weights = torch.cat([scores, sinks[head, None]]).softmax(0)[:-1]
            expected[row, head] = weights @ cache[row, 2 + head // 3, seen].float()
    for version, entries in [
        (attention.decode_attention, poisoned),
        (REFERENCE_KERNELS.decode_attention, cache),
    ]:
        actual = version(q, paged(entries, positions, 16), **keys)
        assert largest_error([actual], [expected]) <= TOLERANCE[place[1]]


@pytest.mark.slow
@pytest.mark.parametrize("keys", FILTERS, ids=str)
def test_the_same_noise_chooses_the_same_token(place, keys, monkeypatch):
    """bf16 logits are only loaded, which the interpreter does rightly. Many of them are equal."""
    cutoffs = pytest.importorskip("torchtune_judges.kernels.fused.sampling")
    monkeypatch.setitem(cutoffs.PARTS, "cpu", 2)
    monkeypatch.setitem(cutoffs.BLOCK, "cpu", 512)
    torch.manual_seed(0)
    device, dtype = place[0], torch.float32 if place[1] == torch.float32 else torch.bfloat16
    logits = 2 * torch.randn(8, 1237) + torch.tensor([0, 0, 0, 0, -20, -6, 30, 0])[:, None]
    logits[7, 100:900] = -torch.inf
    noise = torch.rand(8, 2)
    noise[0], noise[1] = 0, 1 - 2**-24
    arguments = (logits.to(device, dtype), noise.to(device), SamplingConfig(**keys))
    torch.testing.assert_close(fused.choose_tokens(*arguments), REFERENCE_KERNELS.choose_tokens(*arguments))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("keys", [{}, {"temperature": 0.0}, {"top_k": 9, "top_p": 0.9}], ids=str)
def test_broken_logits_give_a_real_token_and_a_logprob_that_shows_it(place, keys):
    logits = torch.randn(3, 300).to(*place)
    logits[0], logits[1, 7], logits[2, 7] = torch.nan, torch.nan, torch.inf
    tokens, logprobs = fused.choose_tokens(logits, torch.rand(3, 2).to(place[0]), SamplingConfig(**keys))
    assert ((tokens >= 0) & (tokens < 300)).all() and not logprobs.isfinite().any()
