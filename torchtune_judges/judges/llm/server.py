"""Asks a judge on an OpenAI-compatible server, and waits out an outage so that it costs no prompts."""

import itertools
import json
import logging
import math
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from torchtune_judges.config.components import Count, Number, Options, PositiveCount, check_arguments
from torchtune_judges.errors import RunError
from torchtune_judges.hosted import ChatClient, HostedModelUnavailable, RequestRefused, reply_text, shortened
from torchtune_judges.judges.llm.judge import LABELS, Reply, read_reply, write_question
from torchtune_judges.records import Message, Prompt

log = logging.getLogger(__name__)

LONGEST_PAUSE_SECONDS = 10.0
NOTICE_SECONDS = 30.0
# An address at which nothing has ever answered is more likely wrong than down.
FIRST_CONTACT_SECONDS = 60.0

PROBE = write_question(
    "The shorter one is better.", Prompt("Hi", [{"role": "user", "content": "Hi"}]), "Hi", "Hello"
)


class Outage:
    """Times an outage across all of a judge's requests, from a failure until any request succeeds."""

    def __init__(self, limit_seconds: float) -> None:
        self.limit_seconds = limit_seconds
        self._lock = threading.Lock()
        self._has_contact = False
        self._start: float | None = None
        self._next_notice = 0.0

    def end(self) -> None:
        with self._lock:
            if self._next_notice and self._start is not None:
                log.warning(f"The LLM judge's server is back after {time.monotonic() - self._start:.0f} s.")
            self._has_contact, self._start, self._next_notice = True, None, 0.0

    def retry_delay(self, failure: HostedModelUnavailable, attempt: int) -> float:
        """Returns the seconds to wait before the next try, or raises once the limit has passed."""
        now = time.monotonic()
        with self._lock:
            self._has_contact |= failure.status is not None
            self._start = now if self._start is None else self._start
            limit = (
                self.limit_seconds if self._has_contact else min(self.limit_seconds, FIRST_CONTACT_SECONDS)
            )
            waited = now - self._start
            if waited >= limit:
                raise RunError(
                    f"The LLM judge's server was down for {waited:.0f} s (max_outage_seconds): {failure}"
                    + ("" if self._has_contact else " It has never answered, so check base_url.")
                )
            backoff = min(0.5 * 2 ** min(attempt, 10), LONGEST_PAUSE_SECONDS)
            pause = min(failure.retry_after or backoff, limit - waited)
            if waited + pause > 2 and now >= self._next_notice:
                self._next_notice = now + NOTICE_SECONDS
                log.warning(
                    f"Waiting for the LLM judge's server, for up to {limit - waited:.0f} s more. "
                    f"The next try is in {pause:.0f} s. {failure}"
                )
            return pause


class ServerBackend:
    @check_arguments
    def __init__(
        self,
        model: str,
        base_url: str,
        api_key_env: str | None = None,
        max_concurrency: PositiveCount = 16,
        timeout: Number = 60.0,
        max_retries: Count = 3,
        logprobs: bool = False,
        request: Options | None = None,
        max_outage_seconds: Number = 900.0,
    ) -> None:
        self.client = ChatClient(model, base_url, api_key_env, timeout, max_retries=0)
        self.max_retries = max_retries
        self.logprobs = logprobs
        self.body = _request_body(logprobs, request or {})
        self.outage = Outage(max_outage_seconds)
        self.threads = ThreadPoolExecutor(max_concurrency, "llm")

    def ask(self, questions: Sequence[list[Message]]) -> list[Reply]:
        abandoned = threading.Event()
        try:
            return list(self.threads.map(lambda question: self._ask_one(question, abandoned), questions))
        finally:
            abandoned.set()

    def _ask_one(self, question: list[Message], abandoned: threading.Event) -> Reply:
        """Retries through an outage, but gives up on a question that fails while others succeed."""
        served_meanwhile = 0
        for attempt in itertools.count():
            try:
                return self._request(question)
            except HostedModelUnavailable as failure:
                is_slow = failure.status == 200 and attempt >= self.max_retries
                if self.max_retries == 0 or is_slow or (served_meanwhile == 2 and failure.status != 429):
                    self.outage.end()
                    return Reply(None, str(failure))
                if attempt >= self.max_retries and failure.status != 429:
                    served_meanwhile = served_meanwhile + 1 if self._is_serving() else 0
                if abandoned.wait(self.outage.retry_delay(failure, attempt)):
                    break
        raise CancelledError

    def _is_serving(self) -> bool:
        with suppress(HostedModelUnavailable):
            self._request(PROBE)
            return True
        return False

    def _request(self, question: list[Message]) -> Reply:
        try:
            choice = self.client.complete(question, self.body)
        except RequestRefused as refusal:
            self.outage.end()
            return Reply(None, str(refusal))
        self.outage.end()
        try:
            return _read_logprobs(choice) if self.logprobs else _read_text(choice)
        except (ValueError, AttributeError, LookupError, TypeError):
            return Reply(None, shortened(f"unexpected response: {json.dumps(choice)}"))


def _request_body(logprobs: bool, request: Mapping[str, Any]) -> dict[str, Any]:
    body: dict[str, Any] = {"logprobs": True, "top_logprobs": 20} if logprobs else {}
    if request.get("max_completion_tokens") is None:  # a reasoning model takes that, and refuses these two
        body |= {"temperature": 0, "max_tokens": 1 if logprobs else 512}
    return {key: value for key, value in {**body, **request}.items() if value is not None}


def _read_text(choice: Any) -> Reply:
    return read_reply(reply_text(choice), is_truncated=choice.get("finish_reason") == "length")


def _read_logprobs(choice: Any) -> Reply:
    if not choice.get("logprobs"):
        return Reply(None, "the server sent no log-probs; set logprobs: false")
    options = choice["logprobs"]["content"][0]["top_logprobs"]
    first, second = (
        sum(math.exp(o["logprob"]) for o in options if o["token"].strip() == label) for label in LABELS
    )
    if not first + second > 0:
        return Reply(
            None, f"neither label is among the likeliest tokens: {[o['token'] for o in options[:5]]}"
        )
    return Reply(first / (first + second), reply_text(choice))
