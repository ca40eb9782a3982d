"""Mixes stored demonstrations or pairs into each online step, so that the policy does not forget them."""

import logging
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from torchtune_judges.config.blocks import DEFAULT_LOSS
from torchtune_judges.config.schema import OnlineConfig
from torchtune_judges.data.dataset import RunTokenizer
from torchtune_judges.data.separation import rows_among
from torchtune_judges.data.splits import PromptSplit, evaluated_keys
from torchtune_judges.data.stored import SkippedRows
from torchtune_judges.data.stored_splits import open_stored
from torchtune_judges.errors import InputError
from torchtune_judges.losses import build_loss, has_soft_labels
from torchtune_judges.models import LanguageModel, ModelSource
from torchtune_judges.processes import World
from torchtune_judges.training.learner import Part
from torchtune_judges.training.stored_examples import (
    StoredBatch,
    StoredExample,
    accuracy,
    example_encoder,
    with_mean_length,
)

log = logging.getLogger(__name__)


class Replay:
    """A step's rows depend only on the seed and the step's number, so it has no state to save."""

    def __init__(self, cfg: OnlineConfig, source: ModelSource, split: PromptSplit) -> None:
        assert cfg.replay is not None
        self.cfg, self.share = cfg, cfg.replay.share
        tokenizer, context = RunTokenizer(source.tokenizer), source.arch.max_length
        loss = cfg.replay.loss or getattr(cfg, "loss", DEFAULT_LOSS)
        encoder = partial(example_encoder, reads_confidence=has_soft_labels(loss))
        self.source = open_stored(cfg.replay.dataset, "replay.dataset", tokenizer, {}, encoder, context)
        rows, self.sizes = self.source.screened()
        self.rows = rows[~rows_among(self.source.dataset, rows, list(evaluated_keys(split).values()))]
        if not len(self.rows):
            raise InputError("replay.dataset: all its prompts are evaluated, so none may be trained on.")
        if left_out := len(rows) - len(self.rows):
            log.info(f"Leaving {left_out} rows of replay.dataset out of training, as they are evaluated.")
        self.loss = None
        if self.source.dataset.kind == "pairs":
            self.loss = build_loss(loss)
        elif cfg.replay.loss:
            raise InputError("replay.loss: is for pairs. Demonstrations have the cross-entropy.")
        self._order = lru_cache(maxsize=2)(
            lambda epoch: np.random.default_rng([cfg.seed, epoch, 5]).permutation(self.rows)
        )

    @property
    def needs_reference(self) -> bool:
        return self.loss is not None and self.loss.needs_reference

    def part(
        self, step: int, policy: LanguageModel, reference: LanguageModel | None, world: World
    ) -> Part[StoredExample]:
        """Returns this rank's share of the step's stored examples. Every rank must call this."""
        prompts = self.cfg.batch_size * self.cfg.gradient_accumulation_steps * world.size
        count = max(1, round(prompts * self.share / (1 - self.share)))
        places = (
            divmod(n, len(self.rows))
            for n in range((step - 1) * count + world.rank, step * count, world.size)
        )
        skipped, rows = SkippedRows(), [self._order(epoch)[index] for epoch, index in places]
        examples = self.source.examples(rows, skipped)
        for sentence in skipped.describe():
            log.warning(sentence)
        examples = with_mean_length(sorted(examples, key=lambda one: one.num_tokens), world)
        return Part(examples, partial(self._loss_step, policy, reference), self.share, "replay/")

    def _loss_step(
        self, policy: LanguageModel, reference: LanguageModel | None, examples: Sequence[StoredExample]
    ) -> dict[str, Tensor]:
        batch = StoredBatch.collate(examples, policy.device)
        if self.loss is None:
            return {"loss": batch.token_losses(policy(batch.scoring))}
        with torch.no_grad():
            frozen = reference(batch.scoring) if reference and self.needs_reference else None
        losses, margin = self.loss(batch.scored(policy(batch.scoring), frozen))
        return {"loss": losses, "accuracy": accuracy(margin)}
