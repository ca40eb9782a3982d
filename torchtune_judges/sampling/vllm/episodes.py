"""Runs multi-turn episodes on servers, with a request for each turn."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from torchtune_judges.config import SamplingConfig
from torchtune_judges.environments.episode import EpisodeRunner, EpisodeSetup, abandon
from torchtune_judges.environments.threads import in_thread
from torchtune_judges.errors import RunError
from torchtune_judges.records import Completion, Prompt, Rollout
from torchtune_judges.sampling.base import StopConditions
from torchtune_judges.sampling.vllm.pool import ServerPool, request_for
from torchtune_judges.sampling.vllm.weights import WeightFiles


class OpenEpisodes:
    """Limits the open episodes. A prompt's episodes wait until all of them fit, or no others are open."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.episodes: set[EpisodeRunner] = set()
        self._changed = threading.Condition()

    @contextmanager
    def admit(self, group: list[EpisodeRunner]) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self.episodes or len(self.episodes) + len(group) <= self.most)
            self.episodes.update(group)
        try:
            yield
        finally:
            abandon(group)
            with self._changed:
                self.episodes.difference_update(group)
                self._changed.notify_all()


def run_episodes(
    shared: EpisodeSetup,
    pool: ServerPool,
    open_episodes: OpenEpisodes,
    prompt: Prompt,
    seed: Sequence[int],
    cfg: SamplingConfig,
    version: WeightFiles,
    stops: StopConditions,
) -> Rollout:
    """Runs all of a prompt's episodes concurrently on one server. `open_episodes` tracks them."""
    affinity = pool.next_affinity()

    def run_one(sample: int, episode: EpisodeRunner) -> Completion:
        episode.open()
        while episode.completion is None:
            so_far, done = replace(prompt, token_ids=episode.token_ids), episode.num_sampled
            rest = cfg.model_copy(update={"num_samples": 1, "max_new_tokens": cfg.max_new_tokens - done})
            request = request_for(so_far, (*seed, sample, done), rest, stops)
            episode.answer(*pool.sample(prompt, request, version, stops, affinity).completions)
        return episode.completion

    episodes = [EpisodeRunner(shared, prompt, cfg.max_new_tokens) for _ in range(cfg.num_samples)]
    with open_episodes.admit(episodes):
        if pool.closed.is_set():
            raise RunError("The run has ended.")
        futures = [in_thread(partial(run_one, *numbered)) for numbered in enumerate(episodes)]
        return Rollout(prompt, tuple(future.result() for future in futures))
