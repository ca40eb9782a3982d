"""Schedules multi-turn episodes over the built-in sampler's slots.

When its turn ends, an episode is parked: it leaves its slot but keeps its blocks. Its environment replies in
a thread while the others keep decoding. It then gets a slot again, and only the new tokens are computed.

Rounding depends on which sequences are batched together. For reproducibility, episodes therefore rejoin at
points that depend only on the tokens, and the schedule waits there for their replies. Once a reply takes
longer than `environment.patience_seconds`, the rest of the batch stops waiting, and depends on timing.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial

from torchtune_judges.config.parts import ByPart
from torchtune_judges.environments.episode import EpisodeRunner, EpisodeSetup, SingleTurn, abandon
from torchtune_judges.environments.threads import in_thread
from torchtune_judges.records import Prompt, Rollout
from torchtune_judges.sampling.base import StopConditions, sample_seed
from torchtune_judges.sampling.local.scheduler import Scheduler, SequenceState


@dataclass(frozen=True, eq=False)
class _Parked:
    row: SequenceState
    episode: EpisodeRunner | SingleTurn
    answered: Future[None]

    @property
    def new_ids(self) -> list[int]:
        """The tokens that the cache lacks: the turn's last token, and the environment's reply."""
        return self.episode.token_ids[self.row.length - 1 :]


class EpisodeSchedule:
    """Runs the episodes of one batch, and with them any of its prompts that have no environment."""

    def __init__(
        self,
        scheduler: Scheduler,
        episodes: ByPart[EpisodeSetup],
        prompts: Sequence[Prompt],
        stops: Sequence[StopConditions],
        samples: int,
        seed: Sequence[int],
    ) -> None:
        self.scheduler, self.prompts, self.samples, self.seed = scheduler, prompts, samples, seed
        self.stops, self.setups = stops, [episodes.of(prompt.part) for prompt in prompts]
        self.groups = [
            [
                EpisodeRunner(setup, prompt, own.max_new_tokens) if setup else SingleTurn(prompt)
                for _ in range(samples)
            ]
            for setup, prompt, own in zip(self.setups, prompts, stops, strict=True)
        ]
        self.num_open: Counter[EpisodeSetup | None] = Counter()
        self.num_opened = self.longest_prompt = 0  # prompts are opened in the batch's order
        self.waiting: deque[int] = deque()  # prompts that are open, but have no slots yet
        self.parked: list[_Parked] = []
        self.num_over = [0] * len(prompts)
        self.patience = max(setup.spec.cfg.patience_seconds for setup in self.setups if setup)

    def finished_rollouts(self) -> Iterator[list[Rollout]]:
        """Yields the rollouts in the batch's order, so that the order does not depend on timing."""
        try:
            for index, (prompt, group) in enumerate(zip(self.prompts, self.groups, strict=True)):
                while self.num_over[index] < self.samples:
                    self._advance()
                yield [Rollout(prompt, tuple(one.completion for one in group if one.completion))]
        finally:
            abandon([episode for group in self.groups[: self.num_opened] for episode in group])

    def _open_more(self) -> None:
        """Opens as many prompts as each environment's `max_open` allows, and one if it has none open."""
        first = self.num_opened
        for setup in self.setups[first:]:
            most = (setup and setup.spec.cfg.max_open) or 2 * self.scheduler.slots.size
            if self.num_open[setup] and self.num_open[setup] + self.samples > most:
                break
            self.num_open[setup] += self.samples
            self.num_opened += 1
        indices = range(first, self.num_opened)
        episodes = [episode for index in indices for episode in self.groups[index]]
        for opened in [in_thread(episode.open) for episode in episodes]:
            opened.result()
        self.longest_prompt = max([self.longest_prompt, *(len(episode.token_ids) for episode in episodes)])
        self.waiting += indices

    def _advance(self) -> None:
        scheduler = self.scheduler
        if not self.waiting:
            self._open_more()
        if answered := self._take_answered():
            self._resume(answered)
        elif count := scheduler.num_schedulable(
            len(self.waiting), self.samples, self.longest_prompt, len(self.parked)
        ):
            self._start([self.waiting.popleft() for _ in range(count)])
        elif scheduler.has_work:
            # Decoding a sequence past its end would corrupt its recurrent state.
            scheduler.advance(1 if scheduler.slots.cache.states else None)
        else:
            wait([one.answered for one in self.parked], return_when=FIRST_COMPLETED)
        for row, turn in scheduler.retire(park=True):
            episode = self.groups[row.prompt][row.sample]
            self.parked.append(_Parked(row, episode, in_thread(partial(episode.answer, turn))))

    def _take_answered(self) -> list[_Parked]:
        """Takes the parked episodes that have a reply, once there are enough to be worth a forward pass."""
        enough = len(self.scheduler.live) / 2
        if len(self.parked) < enough:
            return []
        done, late = wait([one.answered for one in self.parked], self.patience)
        if late:
            self.patience = 0
        answered = [one for one in self.parked if one.answered in done] if len(done) >= enough else []
        self.parked = [one for one in self.parked if one not in answered]
        return answered

    def _start(self, indices: list[int]) -> None:
        groups = [
            [
                SequenceState(
                    index,
                    sample,
                    sample_seed(episode.prompt, sample, self.seed),
                    list(episode.token_ids),
                    self.stops[index],
                )
                for sample, episode in enumerate(self.groups[index])
            ]
            for index in indices
        ]
        # A prompt's episodes differ from the start only if their environments tell them different things.
        if any(row.context != group[0].context for group in groups for row in group):
            groups = [[row] for group in groups for row in group]
        for first in range(0, len(groups), len(indices)):
            self.scheduler.start(groups[first : first + len(indices)])

    def _resume(self, answered: list[_Parked]) -> None:
        going_on = []
        for one in answered:
            one.answered.result()
            if one.episode.completion is None:
                going_on.append(one)
            else:
                self.num_over[one.row.prompt] += 1
                self.num_open[self.setups[one.row.prompt]] -= 1
                self.scheduler.release(one.row)
        going_on.sort(key=lambda one: -len(one.new_ids))
        while going_on:
            size = max(1, self.scheduler.scheduling.prefill_tokens // len(going_on[0].new_ids))
            now, going_on = going_on[:size], going_on[size:]
            new_ids = [one.new_ids for one in now]
            for one in now:
                one.row.context, one.row.turn_start = list(one.episode.token_ids), one.row.count
            self.scheduler.resume([one.row for one in now], new_ids)
