"""Schedules episodes of several turns over the built-in sampler's slots.

An episode whose turn has ended leaves its slot, and takes its cache along. While a thread of its own works
out the answer, the others decode on. It then gets a slot again, and only the answer's tokens are computed.

Rounding depends on which rows are computed together. So episodes return at points that the tokens alone
decide, and their answers are waited for there. Once one is later than `environment.patience_seconds`,
the rest of the batch goes by timing, and waits for nobody.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torchtune_judges.data import PromptBatch
from torchtune_judges.environments.episodes import Episodes
from torchtune_judges.environments.live import LiveEpisode, abandon
from torchtune_judges.environments.running import in_thread
from torchtune_judges.records import Prompt, Rollout
from torchtune_judges.sampling.decoding import Decoding, Live
from torchtune_judges.sampling.front import draw_key


@dataclass(frozen=True, eq=False)
class _Parked:
    row: Live
    past: Any
    episode: LiveEpisode
    answered: Future[None]

    @property
    def new_ids(self) -> list[int]:
        """Its turn's last token, which the cache lacks, and the answer."""
        return self.episode.token_ids[self.row.length - 1 :]


class EpisodeSchedule:
    """For one batch."""

    def __init__(
        self,
        decoding: Decoding,
        shared: Episodes,
        prompts: Sequence[Prompt],
        samples: int,
        seed: Sequence[int],
    ) -> None:
        self.decoding, self.prompts, self.samples, self.seed = decoding, prompts, samples, seed
        most = decoding.slots.max_new_tokens
        self.groups = [[LiveEpisode(shared, prompt, most) for _ in range(samples)] for prompt in prompts]
        self.waiting = deque(range(len(prompts)))
        self.parked: list[_Parked] = []
        self.num_over = [0] * len(prompts)
        self.patience = shared.spec.cfg.patience_seconds

    def waves(self) -> Iterator[list[Rollout]]:
        """In the batch's order, so that they do not depend on timing."""
        episodes = [episode for group in self.groups for episode in group]
        try:
            for opened in [in_thread(episode.open) for episode in episodes]:
                opened.result()
            longest = max(len(episode.token_ids) for episode in episodes)
            for index, (prompt, group) in enumerate(zip(self.prompts, self.groups, strict=True)):
                while self.num_over[index] < self.samples:
                    self._advance(longest)
                yield [Rollout(prompt, tuple(one.completion for one in group if one.completion))]
        finally:
            abandon(episodes)

    def _advance(self, longest_prompt: int) -> None:
        decoding = self.decoding
        if answered := self._take_answered():
            self._resume(answered)
        elif count := decoding.room(len(self.waiting), self.samples, longest_prompt, len(self.parked)):
            self._start([self.waiting.popleft() for _ in range(count)])
        elif decoding.live:
            # A row that decodes on after its end would spoil its recurrent state.
            decoding.decode(1 if decoding.slots.memory.states else None)
        else:
            wait([one.answered for one in self.parked], return_when=FIRST_COMPLETED)
        for row, turn, past in decoding.retire(with_past=True):
            episode = self.groups[row.prompt][row.sample]
            self.parked.append(_Parked(row, past, episode, in_thread(partial(episode.answer, turn))))

    def _take_answered(self) -> list[_Parked]:
        """None, until there are enough of them to be worth a pass through the model."""
        enough = len(self.decoding.live) / 2
        if len(self.parked) < enough:
            return []
        done, late = wait([one.answered for one in self.parked], self.patience)
        if late:
            self.patience = 0
        answered = [one for one in self.parked if one.answered in done] if len(done) >= enough else []
        self.parked = [one for one in self.parked if one not in answered]
        return answered

    def _start(self, indices: list[int]) -> None:
        rows, prompts = [], []
        for index in indices:
            for sample, episode in enumerate(self.groups[index]):
                draws = draw_key(episode.prompt, sample, self.seed)
                rows.append(Live(index, sample, draws, len(episode.token_ids)))
                prompts.append(replace(episode.prompt, token_ids=episode.token_ids))
        # A prompt's episodes differ from the start only if their environments tell them different things.
        if all(one.token_ids == prompts[n - n % self.samples].token_ids for n, one in enumerate(prompts)):
            prompts = prompts[:: self.samples]
        size, share = len(indices), len(rows) // len(prompts)
        for first in range(0, len(prompts), size):
            batch = PromptBatch.collate(prompts[first : first + size], pad_id=0)
            self.decoding.start(rows[first * share : (first + size) * share], batch.tokens, batch.lengths)

    def _resume(self, answered: list[_Parked]) -> None:
        for one in answered:
            one.answered.result()
            self.num_over[one.row.prompt] += one.episode.completion is not None
        going_on = [one for one in answered if one.episode.completion is None]
        going_on.sort(key=lambda one: -len(one.new_ids))
        while going_on:
            size = max(1, self.decoding.pace.prefill_tokens // len(going_on[0].new_ids))
            now, going_on = going_on[:size], going_on[size:]
            rows = [
                replace(one.row, given=len(one.episode.token_ids) - one.row.count, turn_start=one.row.count)
                for one in now
            ]
            self.decoding.resume(rows, [one.past for one in now], [one.new_ids for one in now])
