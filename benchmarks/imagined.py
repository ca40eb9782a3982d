"""Takes a run's steps with no GPU and no weights, and traces what the first process allocates.

Floating-point tensors are fake and the other processes imagined. The models, the sampler's cache, FSDP2, the
optimizer and the kernels' allocations are real. What the CUDA context and NCCL take is not seen.
"""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import MagicMock, patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.allocator import GRAPH_POOL, MIB, Trace
from benchmarks.launches import GPU_KERNELS, instead_of_launching
from torchtune_judges.config import Config, SamplingConfig
from torchtune_judges.data import PromptBatch
from torchtune_judges.data.stored_splits import ExampleSizes
from torchtune_judges.kernels import Kernels
from torchtune_judges.kernels.attention import ATTENTION_DTYPES
from torchtune_judges.models import LanguageModel, ModelShape
from torchtune_judges.models.logprobs import CHUNK_ELEMENTS
from torchtune_judges.models.lora import freeze, with_adapters
from torchtune_judges.processes import World
from torchtune_judges.records import Completion, Prompt
from torchtune_judges.sampling.local.sampler import LocalSampler
from torchtune_judges.sampling.local.scheduler import GPU_SCHEDULING, SequenceState
from torchtune_judges.training import Pair, PairBatch
from torchtune_judges.training.learner import split_examples
from torchtune_judges.training.loading import shard
from torchtune_judges.training.memory import GIB, MemoryPlan, plan_memory
from torchtune_judges.training.optimizers import build_optimizer

CPU, BF16 = torch.device("cpu"), torch.bfloat16


@dataclass(frozen=True)
class ImaginedRun:
    """In bf16."""

    cfg: Config
    arch: ModelShape
    processes: int
    gib: float  # of each GPU
    prompt_tokens: int = 512
    kernels: Kernels = GPU_KERNELS
    judge_gib: float = 0  # the weights of the judges' own models
    judges: Sequence[Any] = ()  # as the plan takes them
    stored: ExampleSizes | None = None  # of a run on stored rows, which is only planned

    def plan(self) -> MemoryPlan:
        gpu = World(0, self.processes, torch.device("cuda"), BF16)
        has_reference, beside = self.stored is None, (self.kernels, self.judges, self.stored)
        return plan_memory(
            self.arch, self.cfg, gpu, self.prompt_tokens, has_reference, self.gib * GIB, *beside
        )

    def trace(self, uneven_steps: Sequence[bool]) -> Trace:
        """A step for each entry, between two evaluations. It trains on two of its micro-batches."""
        cfg, plan, trace = self.cfg, self.plan(), Trace()
        step_prompts, held_out = cfg.batch_size * cfg.gradient_accumulation_steps, cfg.eval.num_prompts or 0
        with _imagined_gpus(self.processes) as world:
            policy, reference = self._models(world)
            for model in (policy, reference):
                for weight in (*model.parameters(), *model.frozen.values()):
                    trace.note(weight)
            with trace.recording():
                optimizer, sampler = build_optimizer(cfg.optimizer, policy), self._sampler(plan, policy)
                self._sample(sampler, math.ceil(held_out / self.processes), cfg.eval_sampling, trace)
                judges = []
                for step, uneven in enumerate(uneven_steps, 1):
                    trace.phase = f"step {step}'s sampling"
                    self._sample(sampler, step_prompts, cfg.sampling, trace)
                    judges = judges or [torch.empty(8 * MIB) for _ in range(round(32 * self.judge_gib))]
                    trace.phase = f"step {step}'s training"
                    for pairs in self._micro_batches(plan, uneven, random.Random(step)):
                        _backward(policy, reference, pairs)
                    optimizer.step()
                    optimizer.zero_grad()
                    if sampler is not None:
                        sampler.load_weights(policy)
                trace.phase = "the evaluation"
                self._sample(sampler, math.ceil(held_out / self.processes), cfg.eval_sampling, trace)
        return trace

    def _models(self, world: World) -> tuple[LanguageModel, LanguageModel]:
        lora, reference = self.cfg.lora, self.arch.build_model(CPU, BF16, self.kernels)
        if lora is None:
            policy = self.arch.build_model(CPU, BF16, self.kernels).to_empty(device=CPU)
            reference.to(BF16).requires_grad_(False).to_empty(device=CPU)
        else:
            with patch.object(type(reference), "reader", lambda *_: lambda name, shape: torch.empty(shape)):
                freeze(reference, {}, BF16, lora.quantize_base)
            policy = with_adapters(reference, lora).to_empty(device=CPU)
        if self.cfg.enable_activation_checkpointing:
            policy.checkpoint_layers()
        for model in [policy, reference] if self.processes > 1 and lora is None else [policy]:
            shard(model, world)
        return policy, reference

    def _sampler(self, plan: MemoryPlan, policy: LanguageModel) -> LocalSampler | None:
        if self.cfg.sampling.server:
            return None
        sizes = {
            "max_rows": plan.sampler_rows,
            "cache_tokens": plan.cache_tokens,
            "scheduling": GPU_SCHEDULING,
        }
        sampler = LocalSampler(self.arch, MagicMock(stop_ids={0}), self.cfg.sampling, CPU, BF16, **sizes)
        sampler.keep_cache = plan.keep_cache
        sampler.load_weights(policy)
        return sampler

    def _sample(self, sampler: LocalSampler | None, prompts: int, cfg: SamplingConfig, trace: Trace) -> None:
        """Has the real sampler reserve and release its cache, around the largest passes that it makes."""

        def largest_passes(
            scheduler: Any, batch: PromptBatch, stops: Any, samples: int, seed: Any
        ) -> list[Any]:
            slots, rng = scheduler.slots, random.Random(0)
            # Recurrent layers prefill one prompt at a time.
            count = 1 if getattr(self.arch, "has_mixers", False) else prompts
            contexts = (_ids(rng, self.prompt_tokens) for _ in range(count))
            groups = [
                [SequenceState(0, 0, [0], context, stops[0]) for _ in range(samples)] for context in contexts
            ]
            scheduler.start(groups[: scheduler.num_schedulable(count, samples, self.prompt_tokens)])
            if not hasattr(scheduler, "is_captured"):  # a graph's warm-up has a stream of its own
                for trace.pool in ("warm-up", GRAPH_POOL):
                    scheduler.engine.decode(slots, slots.size, slots.length)
                    torch.cuda.empty_cache()
                scheduler.is_captured, trace.pool = True, None
            if slots.layout.num_blocks < slots.size * slots.layout.row_blocks:  # rows may be preempted
                scheduler.clear()
                length = self.prompt_tokens + cfg.most_new_tokens - 1
                scheduler.waiting = [
                    SequenceState(0, 0, [0], _ids(rng, length), stops[0]) for _ in range(count * samples)
                ]
                scheduler.advance()
            return []

        if sampler is not None and prompts:
            part = max(["", *cfg.by_part.own], key=lambda name: cfg.of_part(name).max_new_tokens)
            batch = PromptBatch(
                [Prompt("", [], part=part)] * prompts,
                torch.zeros(prompts, self.prompt_tokens),
                torch.full([prompts], self.prompt_tokens, dtype=torch.long),
            )
            sampler._configure(cfg)
            with patch("torchtune_judges.sampling.local.sampler._single_turns", largest_passes):
                list(sampler._generate(batch, (), cfg.num_samples))

    def _micro_batches(self, plan: MemoryPlan, uneven: bool, rng: random.Random) -> list[list[Pair]]:
        """The first and the largest. If uneven, one prompt is as long as can be, and the rest vary."""
        cfg, sampling, pairs = self.cfg, self.cfg.sampling, []

        def ids(most: int, is_full: bool = False) -> list[int]:
            return _ids(rng, rng.randint(most // 4, most) if uneven and not is_full else most)

        for index in range(cfg.batch_size * cfg.gradient_accumulation_steps):
            prompt, samples = ids(self.prompt_tokens, index == 0), sampling.num_samples
            answers = [
                ids(sampling.most_new_tokens) for _ in range(min(samples, 2 * sampling.pairs_per_prompt))
            ]
            group = [Completion("", answer, "length", [0.0] * len(answer)) for answer in answers]
            own = [Pair(prompt, *group[start : start + 2]) for start in range(0, len(group) - 1, 2)]
            pairs += own if len(own) == 1 else [replace(pair, group=group) for pair in own]
        split = split_examples(pairs, cfg.batch_size, plan.micro_batch_tokens, plan.padding_cost)
        return [split[0], max(split, key=lambda batch: sum(pair.num_tokens for pair in batch))]


def _ids(rng: random.Random, length: int) -> list[int]:
    return rng.choices(range(9999), k=length)


def _backward(policy: LanguageModel, reference: LanguageModel, pairs: list[Pair]) -> None:
    batch = PairBatch.collate(pairs, CPU).scoring
    with torch.no_grad():
        frozen = reference(batch)
    (policy(batch) - frozen).sum().backward()


def _converted(model: Any, convert: Any, recurse: bool = True) -> Any:
    """For `Module._apply`, which cannot swap fake tensors."""
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(convert(old.detach()), old.requires_grad))
        for name, old in list(module.named_buffers(recurse=False)):
            setattr(module, name, convert(old))
    return model


class _RealIntegers(TorchDispatchMode):
    """Computes indices and counters for real, since the host reads them."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        dtypes = [kwargs["dtype"]] if kwargs.get("dtype") else [tensor.dtype for tensor in tensors]
        is_integer = all(dtype in (torch.long, torch.int, torch.bool) for dtype in dtypes)
        is_integer &= bool(dtypes) or operator.overloadpacket is torch.ops.aten.arange
        if is_integer and all(type(tensor) is torch.Tensor for tensor in tensors):
            with unset_fake_temporarily():
                return operator(*args, **kwargs)
        return operator(*args, **kwargs)


class _FusedNorm(torch.autograd.Function):
    """Saves what torch's RMS norm saves on a GPU. On a CPU it would save fp32 copies too."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x := x.contiguous(), weight)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(torch.empty_like(tensor) for tensor in ctx.saved_tensors)


@contextmanager
def _imagined_gpus(processes: int) -> Iterator[World]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=processes)
    world = World(0, processes, CPU, BF16)
    assert world.mesh.size() == processes  # made here, as it needs real tensors
    with (
        patch.dict(CHUNK_ELEMENTS, cpu=CHUNK_ELEMENTS["cuda"]),
        patch.dict(ATTENTION_DTYPES, clear=True),
        patch.object(torch.backends.mkldnn, "is_available", lambda: False),
        patch.object(F, "rms_norm", lambda x, shape, weight, eps: _FusedNorm.apply(x, weight)),
        patch.object(torch.nn.Module, "_apply", _converted),
        instead_of_launching(lambda *args, **keywords: None),
        FakeTensorMode(allow_non_fake_inputs=True),
        _RealIntegers(),
    ):
        yield world
    dist.destroy_process_group()
