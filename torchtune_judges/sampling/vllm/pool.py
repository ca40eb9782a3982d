"""Builds completion requests, and routes each to the least busy server that has the right weight version."""

import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchtune_judges.config import SamplingConfig
from torchtune_judges.config.blocks import ServerConfig
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.records import Completion, Prompt, Rollout
from torchtune_judges.sampling.base import StopConditions, sample_seed
from torchtune_judges.sampling.vllm.server import FAILED, UPDATING, Server, ServerUnavailable, WeightVersion
from torchtune_judges.sampling.vllm.weights import WeightFiles

PAUSE_SECONDS = 0.05  # between polls of the servers, while none is ready
REST_SECONDS = 1.0  # before a server that failed is tried again
GRACE_SECONDS = 0.5  # the minimum wait for the other servers, once the first has new weights
MAX_FAILURES = 8  # per prompt, on servers that were ready

# vLLM's limits. It raises a lower temperature to the lowest, and refuses the rest.
MAX_STOP_STRINGS, MAX_STOP_TOKENS = 4, 128
LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE = 0.01, 2.0


def check_settings(cfg: SamplingConfig, stops: StopConditions, key: str) -> None:
    if cfg.temperature and not LOWEST_TEMPERATURE <= cfg.temperature <= HIGHEST_TEMPERATURE:
        raise InputError(
            f"{key}.temperature: a vLLM server takes {LOWEST_TEMPERATURE:g} to {HIGHEST_TEMPERATURE:g}, "
            f"got {cfg.temperature:g}."
        )
    if len(stops.ids) > MAX_STOP_TOKENS:
        raise InputError(f"{key}.stop_tokens: a vLLM server takes {MAX_STOP_TOKENS}, with the model's own.")


def request_for(
    prompt: Prompt, seed: Sequence[int], cfg: SamplingConfig, stops: StopConditions
) -> dict[str, Any]:
    """Builds a completion request. Every setting is explicit, so the server's defaults have no effect."""
    return {
        "prompt": list(prompt.token_ids),
        "n": cfg.num_samples,
        "seed": int(np.random.SeedSequence(sample_seed(prompt, 0, seed)).generate_state(1)[0]),
        "max_tokens": cfg.max_new_tokens,
        "temperature": cfg.temperature,
        "top_k": cfg.top_k or 0,
        "top_p": cfg.top_p,
        "min_p": cfg.min_p,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "ignore_eos": True,
        "stop_token_ids": sorted(stops.ids),
        "stop": list(stops.strings[:MAX_STOP_STRINGS]),  # the others are found in the reply
        "skip_special_tokens": False,
        "logprobs": 0,
        "return_token_ids": True,
        "return_weight_versions": True,
    }


def request_completions(
    server: Server, request: dict[str, Any], version: WeightFiles, stops: StopConditions
) -> tuple[Completion, ...]:
    """Sends a request. Raises `ServerUnavailable` unless this weight version sampled every token."""
    model = {"model": version.name} if version.adapter else {}
    choices = server.post("/v1/completions", **request, **model)["choices"]
    completions = []
    for choice in sorted(choices, key=lambda choice: choice["index"]):
        names = {WeightVersion.parse(span["version"]).name for span in choice["weight_versions"] or ()}
        if names != {version.name} or choice["finish_reason"] not in ("stop", "length"):
            raise ServerUnavailable(f"{server.url} changed its weights, or gave up, within a completion.")
        ids, logprobs = choice["token_ids"], (choice["logprobs"] or {}).get("token_logprobs") or []
        if not ids or len(logprobs) != len(ids) or any(p is None or math.isnan(p) for p in logprobs):
            raise ServerUnavailable(f"{server.url} sent a completion that lacks a token's log-prob.")
        end = stops.string_end(ids, 0) if stops.strings else None
        completions.append(stops.completion(ids[:end], logprobs[:end]))
    return tuple(completions)


class ServerPool:
    """Balances requests over the servers, and retries those that fail. One rank's threads share it."""

    def __init__(
        self, servers: Sequence[Server], cfg: ServerConfig, rank: int, updater_errors: Callable[[], list[str]]
    ) -> None:
        first = rank % len(servers)
        self.servers = [*servers[first:], *servers[:first]]
        self.cfg = cfg
        self.updater_errors = updater_errors
        self.closed = threading.Event()
        self._lock = threading.Lock()
        self._load: Counter[Server] = Counter()
        self._ready: dict[Server, str] = {}  # each server's last seen weight version
        self._next_poll: dict[Server, float] = dict.fromkeys(servers, 0.0)
        self._errors: dict[Server, str] = {}
        self._down: set[Server] = set()
        self._grace = "", 0.0  # the newest weight version, and the deadline for all servers to have it
        self._last_progress = time.monotonic()
        self.next_affinity = itertools.count().__next__

    def sample(
        self,
        prompt: Prompt,
        request: dict[str, Any],
        version: WeightFiles,
        stops: StopConditions,
        affinity: int | None = None,
    ) -> Rollout:
        """Samples a prompt. Requests with one `affinity` go to one server, unless one comes or goes."""
        asked = time.monotonic()
        for _ in range(MAX_FAILURES):
            server = self._take(version.name, asked, affinity)
            try:
                return Rollout(prompt, request_completions(server, request, version, stops))
            except ServerUnavailable as failure:
                if failure.status == 400:
                    raise RunError(f"{prompt.origin} was refused: {failure}") from None
                self._ready.pop(server, None)
                self._down.add(server)
                self._next_poll[server] = time.monotonic() + REST_SECONDS
                self._errors[server] = cause = str(failure)
                asked = time.monotonic()
            finally:
                with self._lock:
                    self._load[server] -= 1
        raise RunError(f"{prompt.origin} failed {MAX_FAILURES} times. The last time, {cause}")

    def _take(self, name: str, asked: float, affinity: int | None) -> Server:
        while not self.closed.is_set():
            with self._lock:
                now = time.monotonic()
                for server in self.servers:
                    if self._ready.get(server) != name and now >= self._next_poll[server]:
                        self._next_poll[server] = float("inf")
                        threading.Thread(target=self._poll, args=[server], daemon=True).start()
                ready = [server for server in self.servers if self._ready.get(server) == name]
                if ready and not self._waits_for_others(ready, name, now - asked):
                    server = (
                        min(ready, key=self._load.__getitem__)
                        if affinity is None
                        else ready[affinity % len(ready)]
                    )
                    self._load[server] += 1
                    return server
            if not ready and now - max(asked, self._last_progress) > self.cfg.max_outage_seconds:
                causes = " ".join(self.updater_errors() or self._errors.values())
                raise RunError(
                    f"No server has had this run's weights for {self.cfg.max_outage_seconds:g} s "
                    f"(sampling.server.max_outage_seconds). {causes}"
                )
            self.closed.wait(PAUSE_SECONDS)
        raise RunError("The run has ended.")

    def _waits_for_others(self, ready: list[Server], name: str, waited: float) -> bool:
        """Whether to wait (up to half as long again) for other servers, lest one get the whole step."""
        if self._grace[0] != name:
            self._grace = name, time.monotonic() + GRACE_SECONDS + waited / 2
        return len({*ready, *self._down}) < len(self.servers) and time.monotonic() < self._grace[1]

    def _poll(self, server: Server) -> None:
        """Polls a server's weight version. It runs in its own thread, so a hung server delays no prompt."""
        pause = PAUSE_SECONDS
        try:
            self._ready[server] = server.weight_version().name
            if self._ready[server] == UPDATING:
                self._last_progress = time.monotonic()
            if self._ready[server] == FAILED:
                self._down.add(server)
            else:
                self._down.discard(server)
        except ServerUnavailable as failure:
            self._down.add(server)
            self._errors[server], pause = str(failure), REST_SECONDS
        finally:
            self._next_poll[server] = time.monotonic() + pause
