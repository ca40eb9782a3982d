"""Traces the peak memory of a step with no GPU and no weights, and prints it beside the recipe's plan.

    python -m benchmarks.traced_memory [--kernels torch] [SHAPE ...]

The tensors are fake and the other processes imagined, but the model, FSDP2 and the kernels' allocations are
real. What the CUDA context, NCCL and fragmentation take is not seen.
"""

import argparse
import dataclasses
import itertools
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.launches import GPU_KERNELS, instead_of_launching
from benchmarks.workloads import SHAPES
from torchtune_judges.config import Config, SamplingConfig
from torchtune_judges.config.schema import LoraConfig, ServerConfig
from torchtune_judges.errors import InputError
from torchtune_judges.kernels import PLAIN, Kernels
from torchtune_judges.models import Architecture, Decoder, ScoringBatch
from torchtune_judges.models.frozen import freeze
from torchtune_judges.models.logprobs import CHUNK_ELEMENTS
from torchtune_judges.models.lora import AdaptedLinear, with_adapters
from torchtune_judges.models.packing import PackedTokens
from torchtune_judges.processes import World
from torchtune_judges.records import Completion
from torchtune_judges.sampling.pace import GPU_PACE
from torchtune_judges.sampling.slots import Slots
from torchtune_judges.training import Pair, PairBatch, plan_memory
from torchtune_judges.training.learner import split_examples
from torchtune_judges.training.memory import GIB, MemoryPlan
from torchtune_judges.training.sharding import shard

CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class Case:
    """In bf16, with AdamW."""

    shape: str
    processes: int
    checkpointing: bool
    uneven: bool
    kernels: str = "triton"
    pairs: int = 32
    prompt_tokens: int = 512
    new_tokens: int = 256
    lora: LoraConfig | None = None
    gib: float = 79.2
    servers: bool = False  # which then do the sampling

    def draw_pairs(self) -> list[Pair]:
        """If uneven, one prompt is as long as can be, and the rest from a quarter of that up."""
        rng = random.Random(0)

        def ids(most: int, is_full: bool = False) -> list[int]:
            length = rng.randint(most // 4, most) if self.uneven and not is_full else most
            return [rng.randrange(9999) for _ in range(length)]

        def completion() -> Completion:
            tokens = ids(self.new_tokens)
            return Completion("", tokens, "length", [0.0] * len(tokens))

        return [Pair(ids(self.prompt_tokens, i == 0), completion(), completion()) for i in range(self.pairs)]


class FusedNorm(torch.autograd.Function):
    """Saves what torch's RMS norm saves on a GPU. On a CPU it would save fp32 copies too."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x := x.contiguous(), weight)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(torch.empty_like(tensor) for tensor in ctx.saved_tensors)


@contextmanager
def imagined_gpus(processes: int) -> Iterator[World]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=processes)
    world = World(0, processes, CPU, torch.bfloat16)
    assert world.mesh.size() == processes  # made here, as it needs real tensors
    with (
        patch.dict(CHUNK_ELEMENTS, cpu=CHUNK_ELEMENTS["cuda"]),
        patch.object(F, "rms_norm", lambda x, shape, weight, eps: FusedNorm.apply(x, weight)),
        instead_of_launching(lambda *args, **keywords: None),
    ):
        yield world
    dist.destroy_process_group()


def with_fake_parameters(model: Any, dtype: torch.dtype) -> Any:
    """It learns if it is in fp32. `to_empty` cannot swap fake tensors, so they are put in one by one."""
    for module in model.modules():
        for name, meta in list(module.named_parameters(recurse=False)):
            setattr(
                module, name, torch.nn.Parameter(torch.empty(meta.shape, dtype=dtype), dtype.itemsize == 4)
            )
    return model


def fake_models(
    case: Case, arch: Architecture, kernels: Kernels, world: World
) -> tuple[list[Decoder], list[torch.Tensor]]:
    """The policy, the reference and the sampler's model, and the tensors of theirs that are no parameters."""
    others = []
    if case.lora is None:
        dtypes = (torch.float32, world.dtype, world.dtype)
        policy, reference, sampler = (
            with_fake_parameters(Decoder(arch, CPU, kernels), dtype) for dtype in dtypes
        )
    else:
        with patch.object(Decoder, "reader", lambda *_: lambda name, shape: torch.empty(shape)):
            reference = freeze(Decoder(arch, CPU, kernels), {}, world.dtype, case.lora.quantize_base)
        dtypes = (torch.float32, world.dtype)
        policy, sampler = (
            with_fake_parameters(with_adapters(reference, case.lora), dtype) for dtype in dtypes
        )
        for module in (module for module in sampler.modules() if isinstance(module, AdaptedLinear)):
            module.keep_factor()
            others.append(module._kept_factor)
        others += reference.frozen.values()
    if case.checkpointing:
        policy.checkpoint_layers()
    for model in [policy, reference] if case.processes > 1 and case.lora is None else [policy]:
        shard(model, world)
    return [policy, reference, sampler], others


def trace_step(case: Case, plan: MemoryPlan, kernels: Kernels) -> int:
    """The peak bytes over a prefill and two micro-batches. Fused AdamW's own step allocates nothing."""
    arch, pairs = SHAPES[case.shape].arch, case.draw_pairs()
    split = split_examples(pairs, case.pairs, plan.micro_batch_tokens, plan.padding_cost)
    largest = max(split, key=lambda batch: sum(pair.num_tokens for pair in batch))
    batches: list[ScoringBatch] = [PairBatch.collate(batch, CPU).scoring for batch in (split[0], largest)]
    rows = min(plan.sampler_rows, GPU_PACE.rows(2 * case.pairs))
    count = min(rows // 2, GPU_PACE.prefill_tokens // case.prompt_tokens)
    lengths = torch.tensor([len(pair.prompt_ids) for pair in pairs[:count]])
    prompts = PackedTokens.from_rows(torch.randint(9999, (len(lengths), case.prompt_tokens)), lengths, CPU)
    for packed in (prompts, *(batch.packed for batch in batches)):
        assert packed.runs  # likewise

    with imagined_gpus(case.processes) as world, FakeTensorMode(allow_non_fake_inputs=True):
        (policy, reference, sampler), others = fake_models(case, arch, kernels, world)
        optimizer = torch.optim.AdamW(policy.parameters(), fused=True)
        for weight in policy.parameters():
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = {"step": torch.zeros(()), **moments}

        tracker = MemTracker()
        held = [policy, reference] if case.servers else [policy, reference, sampler]
        tracker.track_external(*(w for model in held for w in model.parameters()), *others, optimizer)
        tracker._mod_tracker.register_user_hooks = lambda *hooks: None  # its module hooks trip on FSDP
        with tracker:
            if not case.servers:
                length = GPU_PACE.span(case.prompt_tokens + case.new_tokens)
                slots = Slots(arch, rows, length, case.new_tokens, [0], sampler.embedding.weight)
                with torch.no_grad():
                    attend = slots.prefill_attention(slice(2 * len(lengths)), prompts, kernels)
                    sampler.hidden_states(prompts.tokens, prompts.positions, attend, keep=lengths)
                if not plan.keep_cache:
                    del slots, attend
            for batch in batches:  # the second starts with gradients in place
                with torch.no_grad():
                    frozen = reference(batch)
                (policy(batch) - frozen).sum().backward()
        return tracker.get_tracker_snapshot("peak")[CPU]["Total"]


def planned_and_traced(case: Case) -> tuple[float, float] | None:
    """In GiB, or None if the plan refuses the run."""
    server = ServerConfig(urls=["http://server"]) if case.servers else None
    cfg = Config(
        output_dir="",
        dataset={},
        judge={},
        optimizer={"_component_": "torch.optim.AdamW"},
        batch_size=case.pairs,
        lora=case.lora,
        sampling=SamplingConfig(max_new_tokens=case.new_tokens, server=server),
        enable_activation_checkpointing=case.checkpointing,
    )
    kernels = GPU_KERNELS if case.kernels == "triton" else PLAIN
    gpu = World(0, case.processes, torch.device("cuda"), torch.bfloat16)
    try:
        plan = plan_memory(
            SHAPES[case.shape].arch, cfg, gpu, case.prompt_tokens, True, case.gib * GIB, kernels
        )
    except InputError:
        return None
    return plan.peak_bytes / GIB, trace_step(case, plan, kernels) / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = ["qwen2.5-0.5b", "qwen2.5-1.5b", "llama3.2-3b", "llama3.1-8b", "qwen2.5-14b"]
    parser.add_argument("shapes", nargs="*", default=sizes)
    parser.add_argument("--kernels", choices=["triton", "torch"], default="triton")
    parser.add_argument("--processes", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--lora", choices=["bf16", "nf4"], help="adapters of rank 16 on such a base")
    parser.add_argument("--gib", type=float, default=79.2, help="of each GPU")
    parser.add_argument("--servers", action="store_true", help="leave the sampling to servers")
    args = parser.parse_args()
    lora = LoraConfig(quantize_base=args.lora == "nf4") if args.lora else None
    for values in itertools.product(args.shapes, args.processes, (False, True), (False, True)):
        case = Case(*values, args.kernels, lora=lora, gib=args.gib, servers=args.servers)
        if result := planned_and_traced(case):
            planned, traced = result
            print(
                f"{case}: plan {planned:.2f} GiB, traced {traced:.2f}, {planned / traced - 1:+.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
