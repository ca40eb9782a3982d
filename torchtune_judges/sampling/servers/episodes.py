"""Plays episodes on servers. Each turn is a request, whose start is in the server's prefix cache."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torchtune_judges.config import SamplingConfig
from torchtune_judges.environments.episodes import Episodes
from torchtune_judges.environments.live import LiveEpisode, abandon
from torchtune_judges.environments.running import in_thread
from torchtune_judges.records import Completion, Prompt, Rollout
from torchtune_judges.sampling.servers.pool import Pool, request_for
from torchtune_judges.sampling.servers.versions import Version
from torchtune_judges.sampling.stops import Stops


def play(
    shared: Episodes,
    pool: Pool,
    playing: set[LiveEpisode],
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
    playing.update(episodes)
    try:
        futures = [in_thread(partial(play_one, *numbered)) for numbered in enumerate(episodes)]
        return Rollout(prompt, tuple(future.result() for future in futures))
    finally:
        abandon(episodes)
        playing.difference_update(episodes)
