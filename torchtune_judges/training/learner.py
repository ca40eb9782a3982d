"""One optimizer step over examples that are spread unevenly over ranks and micro-batches."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from torchtune_judges.config.components import build
from torchtune_judges.config.schema import UpdateKeys
from torchtune_judges.errors import Diverged
from torchtune_judges.processes import World
from torchtune_judges.training.examples import Pair
from torchtune_judges.training.optimizers import build_optimizer
from torchtune_judges.training.rounding import WeightMonitor


class Example(Protocol):
    @property
    def num_tokens(self) -> int: ...


E = TypeVar("E", bound=Example)
# Maps a micro-batch to "loss" and any other metrics. The mean of each tensor is its mean per example.
LossStep = Callable[[Sequence[E]], Mapping[str, Tensor]]


@dataclass(frozen=True)
class Part(Generic[E]):
    """Examples whose mean loss has `weight` in a step. Their metrics' names start with `prefix`."""

    examples: Sequence[E]
    loss_step: LossStep[E]
    weight: float = 1.0
    prefix: str = ""


@dataclass(frozen=True)
class Update:
    """The result of a step, over all ranks. It has no metrics if there was nothing to train on."""

    num_examples: int
    metrics: Mapping[str, float]


class Learner:
    """Owns the optimizer and the learning-rate schedule. Create it before the policy's weights change."""

    def __init__(
        self,
        policy: nn.Module,
        cfg: UpdateKeys,
        world: World,
        num_steps: int,
        max_tokens: int,
        padding_cost: float,
    ) -> None:
        self.policy = policy
        self.cfg = cfg
        self.world = world
        self.max_tokens = max_tokens
        self.padding_cost = padding_cost
        self.optimizer = build_optimizer(cfg.optimizer, policy)
        self.weight_monitor = WeightMonitor(policy, world)
        self.num_updates = 0  # the schedule's position, including any empty steps that it counts
        self.is_updating = False  # stays true after an error in an update
        self.scheduler = None
        if cfg.lr_scheduler is not None:
            self.scheduler = build(
                cfg.lr_scheduler, "lr_scheduler", self.optimizer, num_training_steps=num_steps
            )

    def update(
        self,
        examples: Sequence[E],
        loss_step: LossStep[E],
        before_pass: Callable[[], None] = lambda: None,
        replay: Part[Any] | None = None,
    ) -> Update:
        """Takes a step on the mean loss of all ranks' examples. If there are none, no weight changes."""
        parts = (
            [Part(examples, loss_step, 1 - replay.weight), replay] if replay else [Part(examples, loss_step)]
        )
        passes = [self._passes(part.examples) for part in parts]
        if not any(total for _, total in passes):
            if self.cfg.lr_scheduler_counts == "steps":
                self.advance_schedule(1)
            return Update(0, {})

        self.is_updating = True
        zero = partial(torch.zeros, (), dtype=torch.float32, device=self.world.device)
        sums: dict[str, Tensor] = defaultdict(zero)
        for part, (micro_batches, total) in zip(parts, passes, strict=True):
            for micro_batch, count in micro_batches:
                before_pass()
                share, metrics = count / total, part.loss_step(micro_batch)
                # FSDP averages gradients over the ranks, but these weighted shares must be summed.
                (metrics["loss"].mean() * (share * part.weight) * self.world.size).backward()
                for name, values in metrics.items():
                    sums[part.prefix + name] += values.detach().float().mean() * share

        by_rank = self.world.gather({name: value.item() for name, value in sums.items()})
        means = {name: sum(own[name] for own in by_rank) for name in sums}
        means |= self._step(sum(means.get(f"{part.prefix}loss", 0) for part in parts))
        self.is_updating = False
        return Update(passes[0][1], means)

    @torch.no_grad()
    def measure(self, examples: Sequence[E], loss_step: LossStep[E]) -> dict[str, list[float]]:
        """Returns `loss_step`'s values for each of this rank's examples. Every rank must call this."""
        order = sorted(range(len(examples)), key=lambda index: examples[index].num_tokens)
        values: dict[str, list[float]] = defaultdict(list)
        for micro_batch, count in self._passes([examples[index] for index in order])[0]:
            for name, own in loss_step(micro_batch).items():
                each = own if own.shape == (count,) else own.float().mean().expand(count)
                values[name] += each.float().tolist()
        if isinstance(self.policy, FSDPModule):
            self.policy.reshard()  # FSDP would otherwise stay unsharded until a backward pass
        places = sorted(range(len(order)), key=order.__getitem__)
        return {name: [own[place] for place in places] for name, own in values.items()}

    def _passes(self, examples: Sequence[E]) -> tuple[list[tuple[list[E], int]], int]:
        """Returns each micro-batch with the number of its examples that count, and all ranks' total."""
        micro_batches = split_examples(examples, self.cfg.batch_size, self.max_tokens, self.padding_cost)
        smallest = min(examples, key=lambda example: example.num_tokens, default=None)
        counts, rounds, spares = zip(
            *self.world.gather((len(examples), len(micro_batches), smallest)), strict=True
        )
        # Each pass makes collective calls, so a rank that runs out repeats an example with weight 0.
        spare = [example for example in spares if example is not None][:1]
        fillers = [(spare, 0)] * (max(rounds) - len(micro_batches))
        return [(one, len(one)) for one in micro_batches] + fillers, sum(counts)

    def advance_schedule(self, count: int) -> None:
        """Advances the LR schedule. A resume replays it, so that it follows the current config."""
        self.num_updates += count
        if self.scheduler is not None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for _ in range(count):
                    self.scheduler.step()

    def _step(self, loss: float) -> dict[str, float]:
        parameters = [parameter for parameter in self.policy.parameters() if parameter.grad is not None]
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters])  # type: ignore[misc]
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        metrics = {"grad_norm": norm.item(), "lr": float(self.optimizer.param_groups[0]["lr"])}
        if not (math.isfinite(loss) and math.isfinite(metrics["grad_norm"])):
            self.optimizer.zero_grad()
            raise Diverged(
                f"The loss ({loss}) or its gradient's norm ({metrics['grad_norm']}) is not finite, so the "
                "weights were left as they were. Try a lower optimizer.lr."
            )
        if self.cfg.clip_grad_norm is not None:
            nn.utils.clip_grads_with_norm_(parameters, self.cfg.clip_grad_norm, norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.advance_schedule(1)
        return metrics | {"weights_moved": self.weight_monitor.share_moved()}


def split_examples(
    examples: Sequence[E], max_examples: int, max_tokens: int, padding_cost: float
) -> list[list[E]]:
    """Splits into micro-batches within both limits. A larger example goes alone. A `group` counts as one.

    The reference attention pads each row to the longest. Each padding token counts as `padding_cost` tokens.
    """
    batches: list[list[E]] = []
    sizes: list[int] = []  # in the last micro-batch
    for _, members in groupby(enumerate(examples), lambda entry: _group_of(*entry)):
        unit = [example for _, example in members]
        sizes.append(unit[0].num_tokens)
        padding = len(sizes) * max(sizes) - sum(sizes)
        if batches and len(sizes) <= max_examples and sum(sizes) + padding_cost * padding <= max_tokens:
            batches[-1] += unit
        else:
            batches.append(unit)
            sizes = sizes[-1:]
    return batches


def _group_of(index: int, example: Example) -> int:
    return id(example.group) if isinstance(example, Pair) and example.group else -index
