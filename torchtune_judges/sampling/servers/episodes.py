"""Plays episodes on servers. Each turn is a request, whose start is in the server's prefix cache."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from torchtune_judges.config import SamplingConfig
from torchtune_judges.environments.episodes import Episodes
from torchtune_judges.environments.live import LiveEpisode, abandon
from torchtune_judges.environments.running import in_thread
from torchtune_judges.errors import RunError
from torchtune_judges.records import Completion, Prompt, Rollout
from torchtune_judges.sampling.servers.pool import Pool, request_for
from torchtune_judges.sampling.servers.versions import Version
from torchtune_judges.sampling.stops import Stops


class Playing:
    """The episodes that are open. A prompt's wait until there is room for them all, or no other is open."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.episodes: set[LiveEpisode] = set()
        self._changed = threading.Condition()

    @contextmanager
    def admit(self, group: list[LiveEpisode]) -> Iterator[None]:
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


def play(
    shared: Episodes,
    pool: Pool,
    playing: Playing,
    prompt: Prompt,
    seed: Sequence[int],
    cfg: SamplingConfig,
    version: Version,
    stops: Stops,
) -> Rollout:
    """All of a prompt's episodes at once, and on one server. Meanwhile they are in `playing`."""
    home = pool.next_home()

    def play_one(sample: int, episode: LiveEpisode) -> Completion:
        episode.open()
        while episode.completion is None:
            so_far, done = replace(prompt, token_ids=episode.token_ids), episode.num_sampled
            rest = replace(cfg, num_samples=1, max_new_tokens=cfg.max_new_tokens - done)
            request = request_for(so_far, (*seed, sample, done), rest, stops)
            episode.answer(*pool.sample(prompt, request, version, stops, home).completions)
        return episode.completion

    episodes = [LiveEpisode(shared, prompt, cfg.max_new_tokens) for _ in range(cfg.num_samples)]
    with playing.admit(episodes):
        if pool.closed.is_set():
            raise RunError("The run has ended.")
        futures = [in_thread(partial(play_one, *numbered)) for numbered in enumerate(episodes)]
        return Rollout(prompt, tuple(future.result() for future in futures))
