"""Runs that train on stored rows: `OfflineRun` for a language model, and `RewardModelRun`."""

import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Generic

from torchtune_judges.config.blocks import DEFAULT_LOSS
from torchtune_judges.config.parts import ByPart
from torchtune_judges.config.schema import StoredConfig
from torchtune_judges.data.stored import SkippedRows
from torchtune_judges.data.stored_splits import E, Encoder
from torchtune_judges.evaluation.evaluator import Evaluator
from torchtune_judges.evaluation.held_out_rows import HeldOutRows
from torchtune_judges.evaluation.metrics import Metrics
from torchtune_judges.losses import has_soft_labels
from torchtune_judges.models import Architecture, ModelSource
from torchtune_judges.models.torchtune_blocks import open_model, open_model_to_score
from torchtune_judges.processes.world import World
from torchtune_judges.run.base import BaseRun
from torchtune_judges.sampling import BaseSampler, build_sampler
from torchtune_judges.training.inputs import read_stored_inputs
from torchtune_judges.training.kernel_choice import choose_kernels
from torchtune_judges.training.learner import LossStep, Update
from torchtune_judges.training.memory import plan_memory
from torchtune_judges.training.optimizers import check_components
from torchtune_judges.training.reward_examples import RewardPair, reward_encoder
from torchtune_judges.training.stored_examples import StoredExample, example_encoder, with_mean_length
from torchtune_judges.training.weight_sync import WeightSync

log = logging.getLogger(__name__)


class StoredRun(BaseRun, Generic[E]):
    """A recipe creates it, calls `start`, and then takes its `steps`."""

    def __init__(self, cfg: StoredConfig, world: World, needs_reference: bool = False) -> None:
        """A run on demonstrations never has a reference."""
        super().__init__(cfg, world)
        with self._cleaning_up_on_error():
            world = self.world
            check_components(cfg, world)
            source = self._open_model(cfg)
            inputs, self.split = read_stored_inputs(cfg, world, source, self._encoder(source))
            self.has_pairs = self.split.source.dataset.kind == "pairs"
            needs_reference &= self.has_pairs
            if not self.has_pairs and getattr(cfg, "loss", DEFAULT_LOSS) != DEFAULT_LOSS and world.is_main:
                log.warning(
                    "Warning: `loss` is for pairs. Demonstrations are trained with the cross-entropy."
                )
            scored = ["loss", *["accuracy", "margin"] * self.has_pairs] if self.split.held_out else []
            self.evaluator = Evaluator(cfg, world, self.folder, inputs, scored)

            kernels, longest = choose_kernels(source.arch, cfg, world), inputs.split.longest_prompt
            beside = inputs.all_judges, inputs.sizes
            self.plan = plan_memory(source.arch, cfg, world, longest, needs_reference, None, kernels, *beside)
            self.sampler: BaseSampler | None = None
            if self.evaluator.sets:
                self.sampler = build_sampler(
                    source, cfg, world, longest, ByPart(), cfg.lora, self.plan.cache_limits
                )
                self._cleanup.callback(self.sampler.close)
            self._open_folder(inputs, kernels)
            self._load_models(kernels, needs_reference)
            self.weight_sync = WeightSync(cfg, self.policy, self.reference, sampler=None)

    @abstractmethod
    def _open_model(self, cfg: StoredConfig) -> ModelSource: ...

    @abstractmethod
    def _encoder(self, source: ModelSource) -> Encoder[E]: ...

    def _prepared(self, examples: list[E]) -> list[E]:
        """Takes this rank's share of a step's or an evaluation's examples. Every rank must call this."""
        return examples

    def start(self, loss_step: LossStep[E]) -> None:
        """Evaluates the starting model with the recipe's loss, and only then resumes from any checkpoint."""
        with self._cleaning_up_on_error():
            rows = [example for own in self.split.held_out for example in own]
            own = self._prepared(rows[self.world.rank :: self.world.size])
            self._held_out = HeldOutRows(own, list(map(len, self.split.held_out)), self.learner, loss_step)
            if self.sampler is not None:
                self.sampler.load_weights(self.policy)
                self.evaluator.sample_baseline(self.sampler)
            self._restore({})

    def steps(self) -> Iterator[tuple[int, list[E]]]:
        """Yields each step's number, from 1, with this rank's examples for it."""
        for step, _ in self.loader:
            self.clock.restart()
            self.world.seed_libraries(self.cfg.seed, step)
            self.spending.begin_step(step)
            with self.interruptible(), self.clock.phase("read"):
                self._skipped = SkippedRows()
                rows = self.loader.take_rows()[self.world.rank :: self.world.size]
                examples = self.split.source.examples(rows, self._skipped)
                for sentence in self._skipped.describe():
                    log.warning(f"Step {step}: {sentence}")
            # Rows of like length share a micro-batch, so that attention has little padding.
            yield step, self._prepared(sorted(examples, key=lambda example: example.num_tokens))

    def update(self, examples: Sequence[E], loss_step: LossStep[E]) -> Update:
        """Takes one optimizer step on the mean loss of all ranks' examples, in micro-batches."""
        with self.clock.phase("train"):
            return self.learner.update(examples, loss_step, self.stop.check)

    def end_step(self, step: int, update: Update) -> None:
        """Commits and logs the step."""
        self.weight_sync.after_step(step)
        self.checkpoints.commit_step(self.loader.position)
        metrics = {"num_examples": update.num_examples, **update.metrics, **self.clock.read()}
        paid = self.spending.take_metrics(step)
        self.reporter.log_step(step, None, self._skipped.counts.total(), metrics | paid)

    def _evaluate(self, step: int) -> Metrics:
        with self.stop.no_timeout():
            metrics = self._held_out.evaluate()
        if self.sampler is None:
            return metrics
        self.sampler.load_weights(self.policy)
        return metrics | self.evaluator.evaluate(
            step, self.loader.last_step, self.sampler, self.interruptible
        )


class OfflineRun(StoredRun[StoredExample]):
    """Trains a language model. A recipe uses its `policy`, `reference`, `has_pairs` and `world`."""

    def _open_model(self, cfg: StoredConfig) -> ModelSource:
        return open_model(cfg, self.world)

    def _encoder(self, source: ModelSource) -> Encoder[StoredExample]:
        return partial(example_encoder, reads_confidence=has_soft_labels(getattr(self.cfg, "loss", None)))

    def _prepared(self, examples: list[StoredExample]) -> list[StoredExample]:
        return with_mean_length(examples, self.world)


class RewardModelRun(StoredRun[RewardPair]):
    """Its `policy` is the reward model, which maps a batch's `inputs` to a score for each row."""

    def _open_model(self, cfg: StoredConfig) -> ModelSource:
        return open_model_to_score(cfg, self.world)

    def _encoder(self, source: ModelSource) -> Encoder[RewardPair]:
        return partial(reward_encoder, shares_prompts=isinstance(source.arch, Architecture))

    def _evaluate(self, step: int) -> Metrics:
        """Adds what length alone would score, which is the least that a reward model should beat."""
        pairs = self.split.held_out
        longer = fmean(fmean((one.longer_by > 0) + (one.longer_by == 0) / 2 for one in own) for own in pairs)
        return super()._evaluate(step) | {"eval/length_baseline_accuracy": max(longer, 1 - longer)}
