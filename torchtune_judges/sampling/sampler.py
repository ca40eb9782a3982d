"""Schedules a batch of prompts over the slots: finished completions leave, and waiting prompts move in."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from torchtune_judges.config import SamplingConfig
from torchtune_judges.data import PromptBatch
from torchtune_judges.errors import Diverged
from torchtune_judges.models import Architecture, ChatTokenizer, Decoder
from torchtune_judges.models.tokenizer import stop_token_id
from torchtune_judges.records import Completion, Rollout
from torchtune_judges.sampling.engine import Engine
from torchtune_judges.sampling.graphs import GraphedSteps
from torchtune_judges.sampling.pace import Pace
from torchtune_judges.sampling.slots import Slots


@dataclass
class _Live:
    """A completion in flight. Its place in the list of them is its slot."""

    prompt: int  # index in the batch
    sample: int
    prompt_length: int
    count: int = 1


class Sampler:
    """Holds a whole copy of the weights, so sampling makes no collective call."""

    def __init__(
        self,
        arch: Architecture,
        tokenizer: ChatTokenizer,
        cfg: SamplingConfig,
        device: torch.device,
        dtype: torch.dtype,
        *,
        max_rows: int = 64,
        keep_cache: bool = True,
        compile: bool = False,
        pace: Pace | None = None,
    ) -> None:
        self.arch = arch
        self.tokenizer = tokenizer
        self.cfg = cfg
        self.pace = pace or Pace.for_device(device)
        self.stop_ids = tokenizer.stop_ids | {
            stop_token_id(t, tokenizer, arch.vocab_size) for t in cfg.stop_tokens
        }
        self.max_rows = cfg.max_batch_size or max_rows
        self.keep_cache = keep_cache
        self.engine = Engine(arch, cfg, device, dtype, compile)
        self.uses_graphs = device.type == "cuda" and cfg.cuda_graphs  # until one fails
        self._slots: Slots | None = None
        self._graphs: GraphedSteps | None = None

    def load_weights(self, policy: Decoder | Mapping[str, torch.Tensor]) -> None:
        """Takes the policy's current weights. Every process must call this, as it gathers the shards."""
        self.engine.load(policy)

    def sample(
        self, batch: PromptBatch, seed: Sequence[int], num_samples: int | None = None
    ) -> list[Rollout]:
        """A rollout per prompt, in the batch's order.

        A draw depends only on `seed`, the prompt's row, the sample's index and the position.
        """
        waves = self.stream(batch, seed, num_samples)
        rollouts = {id(rollout.prompt): rollout for wave in waves for rollout in wave}
        return [rollouts[id(prompt)] for prompt in batch.prompts]

    def stream(
        self, batch: PromptBatch, seed: Sequence[int], num_samples: int | None = None
    ) -> Iterator[list[Rollout]]:
        """The same rollouts, in waves as they finish."""
        if not batch.prompts:
            return
        samples = num_samples or self.cfg.num_samples
        slots = self._reserve(batch, samples)
        live: list[_Live] = []
        ended: list[dict[int, Completion]] = [{} for _ in batch.prompts]
        started = 0
        while live or started < len(batch.prompts):
            if count := self._room(slots, batch, samples, len(live), started):
                indices = range(started, started + count)
                new = [_Live(i, sample, int(batch.lengths[i])) for i in indices for sample in range(samples)]
                self._start(slots, batch, new, len(live), seed)
                live += new
                started += count
            else:
                self._decode(slots, live)
            wave = []
            for row, completion in self._retire(slots, live):
                ended[row.prompt][row.sample] = completion
                if len(group := ended[row.prompt]) == samples:
                    wave.append(Rollout(batch.prompts[row.prompt], tuple(group[i] for i in range(samples))))
            if wave:
                yield wave
        if not self.keep_cache:
            self.release_cache()

    def release_cache(self) -> None:
        """Frees the KV cache, and the graphs that point into it."""
        self._slots = self._graphs = None

    def _reserve(self, batch: PromptBatch, samples: int) -> Slots:
        """Slots for this batch. They only ever grow, since new ones need new graphs."""
        most = max(samples, self.max_rows)
        size = min(self.pace.rows(len(batch.prompts) * samples), most)
        length = self.pace.span(batch.tokens.shape[1] + self.cfg.max_new_tokens)
        if self._slots is not None:
            if size <= self._slots.size and length <= self._slots.length:
                self._slots.done.fill_(True)
                return self._slots
            size, length = max(size, self._slots.size), max(length, self._slots.length)
            self.release_cache()
        like = self.engine.model.embedding.weight
        self._slots = Slots(self.arch, size, length, self.cfg.max_new_tokens, self.stop_ids, like)
        self._graphs = GraphedSteps(self._slots.drafts) if self.uses_graphs else None
        return self._slots

    def _room(self, slots: Slots, batch: PromptBatch, samples: int, num_live: int, started: int) -> int:
        """How many waiting prompts to start now."""
        waiting, free = len(batch.prompts) - started, slots.size - num_live
        fit = min(waiting, free // samples)
        # A prefill reads all weights, so it waits until it can serve several prompts.
        if num_live and fit < waiting and free < slots.size // 8:
            return 0
        return min(fit, math.ceil(self.pace.prefill_tokens / batch.tokens.shape[1]))

    def _start(
        self, slots: Slots, batch: PromptBatch, new: list[_Live], first: int, seed: Sequence[int]
    ) -> None:
        generators = (np.random.default_rng([batch.prompts[r.prompt].row, r.sample, *seed]) for r in new)
        noise = np.stack([rng.random((self.cfg.max_new_tokens, 2), dtype=np.float32) for rng in generators])
        rows, which = slice(first, first + len(new)), slice(new[0].prompt, new[-1].prompt + 1)
        slots.open(rows, torch.tensor([row.prompt_length for row in new]), torch.from_numpy(noise))
        self.engine.prefill(slots, rows, batch.tokens[which], batch.lengths[which])

    def _decode(self, slots: Slots, live: list[_Live]) -> None:
        steps = min(self.pace.tokens_per_check, self.cfg.max_new_tokens - min(row.count for row in live))
        num_rows = min(self.pace.rows(len(live)), slots.size)
        filled = max(row.prompt_length + row.count for row in live)
        # The fused kernel stops at each row's own end, so one graph serves all lengths.
        reads_whole_span = self.engine.model.kernels.is_plain("decode_attention")
        for ahead in range(steps):
            span = min(self.pace.span(filled + ahead), slots.length) if reads_whole_span else slots.length
            step = partial(self.engine.decode, slots, num_rows, span)
            if self._graphs is None:
                step()
            else:
                self._graphs.run((num_rows, span), step)
                self.uses_graphs = self._graphs.failure is None

    def _retire(self, slots: Slots, live: list[_Live]) -> list[tuple[_Live, Completion]]:
        """Removes the finished completions from `live`, and fills their slots from its end."""
        state = torch.cat([slots.count, slots.done], dim=1)[: len(live)].tolist()
        finished = []
        for slot, (count, done) in reversed(list(enumerate(state))):
            live[slot].count = count
            if done:
                finished.append((live[slot], self._completion(slots, slot, count)))
                last = live.pop()
                if slot < len(live):
                    slots.move(len(live), slot, last.prompt_length + last.count)
                    live[slot] = last
        return finished

    def _completion(self, slots: Slots, slot: int, count: int) -> Completion:
        token_ids, logprobs = slots.tokens[slot, :count].tolist(), slots.logprobs[slot, :count].tolist()
        if not math.isfinite(sum(logprobs)):
            raise Diverged("The policy's logits are not finite. Check its weights, or lower optimizer.lr.")
        if token_ids[-1] in self.stop_ids:
            return Completion(self.tokenizer.decode(token_ids[:-1]), token_ids, "stop", logprobs)
        return Completion(self.tokenizer.decode(token_ids), token_ids, "length", logprobs)
