import pytest
import torch
from safetensors.torch import load_file
from torch._dynamo.utils import counters

from tests.runs import assert_same_weights
from tests.support.blocks import BY_COLUMN
from tests.support.samplers import PROMPTS, make_sampler
from tests.tiny import load_decoder, load_hf, plain_logprobs, prompt_batch
from torchtune_judges.errors import InputError
from torchtune_judges.processes import World
from torchtune_judges.training import Pair, PairBatch
from torchtune_judges.training.kernel_choice import import_fused

SGD = {"_component_": "torch.optim.SGD", "lr": 0.5}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_compiled_layers_match_and_do_not_recompile_for_new_lengths(
    new_run, monkeypatch, plain_linear, device
):
    monkeypatch.setenv("TORCH_COMPILE_BACKEND", "aot_eager" if device == "cpu" else "inductor")
    keys = {"judge": BY_COLUMN, "optimizer": SGD, "max_steps": 6, "device": device, "dtype": "fp32"}
    keys["kernels"] = "torch"  # the compiler fuses only what has no kernel
    plain, fast = new_run("plain", **keys).train(), new_run("fast", compile=True, **keys).train()
    assert fast.pairs == plain.pairs
    assert_same_weights(fast.weights, plain.weights, atol=1e-5)
    graphs = counters["stats"]["unique_graphs"]
    new_run("wider", compile=True, batch_size=7, **keys).train()
    assert 0 < graphs == counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@torch.no_grad()
def test_in_bf16_the_sampler_gap_is_no_worse_than_transformers_own(model, source, device):
    device = torch.device(device)
    sampler = make_sampler(source, device=device, dtype=torch.bfloat16, stop_tokens=[])
    policy = load_decoder(source, device).bfloat16()
    if device.type == "cuda":
        policy.kernels = import_fused(World(0, 1, device, torch.bfloat16))
        sampler.load_weights(policy)
    rollouts = sampler.sample(prompt_batch(PROMPTS), (0, 1))
    batch = PairBatch.collate([Pair(r.prompt.token_ids, *r.completions) for r in rollouts], device)
    ours = batch.sampler_gap(policy(batch.scoring)).mean()

    hf, gaps = load_hf(model, torch.bfloat16).to(device), []
    for rollout in rollouts:
        prompt, completion = rollout.prompt.token_ids, rollout.completions[0].token_ids
        inputs, cache, cached = prompt, None, []
        for token in completion:
            output = hf(torch.tensor([inputs], device=device), past_key_values=cache, use_cache=True)
            inputs, cache = [token], output.past_key_values
            cached.append(output.logits[0, -1].float().log_softmax(0)[token])
        gaps.append((torch.stack(cached) - plain_logprobs(hf, prompt, completion)).abs().mean())
    # On a GPU, transformers may run one kernel for both passes and have no gap at all, where ours are two.
    assert ours <= max(torch.stack(gaps).mean(), 0.01 if device.type == "cuda" else 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchaos_low_bit_optimizers_train(new_run, model, name):
    optimizer = {"_component_": f"torchao.optim.{name}", "lr": 1e-3, "block_size": 32}
    with torch.compiler.set_stance("force_eager"):  # they compile a kernel for each shape
        run = new_run(judge=BY_COLUMN, optimizer=optimizer, max_steps=2).train()
    plain = new_run("plain", judge=BY_COLUMN, max_steps=2).train()
    key, start = "model.embed_tokens.weight", load_file(model / "model.safetensors")
    moves = [(weights[key] - start[key]).flatten() for weights in (run.weights, plain.weights)]
    assert torch.cosine_similarity(*moves, dim=0) > 0.9 and not torch.equal(*moves)


def test_cpu_offload_is_refused_with_the_reason(new_run):
    with pytest.raises(InputError, match="before clipping"):
        new_run(optimizer={"_component_": "torchao.optim.CPUOffloadOptimizer"}).recipe()


@pytest.mark.parametrize(
    ("optimizer", "dtype", "message"),
    [
        ({"_component_": "bitsandbytes.optim.PagedAdamW8bit"}, "bf16", "bitsandbytes do not work on sharded"),
        ({"_component_": "torch.optim.SGD", "fused": True}, "bf16", "cannot take a step on sharded"),
        ({"_component_": "torch.optim.LBFGS"}, "fp32", "cannot take a step: .*closure"),
        ({"_component_": "torch.optim.SparseAdam"}, "fp32", "cannot take a step: .*dense"),
    ],
)
def test_an_optimizer_that_cannot_step_is_refused_before_any_model_opens(new_run, optimizer, dtype, message):
    with pytest.raises(InputError, match=message):
        new_run(model="/no/such/model", optimizer=optimizer, dtype=dtype).recipe()
