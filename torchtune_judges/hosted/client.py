"""Asks a hosted model, and waits out an outage so that it costs no prompts."""

import itertools
import logging
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any

from torchtune_judges.errors import RequestRefused, RunError
from torchtune_judges.hosted.cache import cache_key
from torchtune_judges.hosted.connection import connect, post
from torchtune_judges.hosted.failures import Unavailable, Unusable
from torchtune_judges.hosted.meter import Meter
from torchtune_judges.hosted.replies import ChatReply, TokenCounts
from torchtune_judges.records import Message
from torchtune_judges.redaction import MASK, redact

log = logging.getLogger(__name__)

LONGEST_PAUSE_SECONDS = 10.0
NOTICE_SECONDS = 30.0
# An address at which nothing has ever answered is more likely wrong than down.
FIRST_CONTACT_SECONDS = 60.0

TRIVIAL = [{"role": "user", "content": "Say hello."}]

WORD = re.compile(r"\w+")
WORDS_TO_SPARE = 100  # a few tokenizers join common words
SMALLEST_CONTEXT = 250  # in tokens. A shorter question is not worth a check.
PADDING = " 1 2 3 4"


def request_fields(defaults: Mapping[str, Any], request: Mapping[str, Any]) -> dict[str, Any]:
    """Lays a config's `request` over the defaults. A null removes a field."""
    # A reasoning model takes max_completion_tokens, and refuses these two.
    refused = () if request.get("max_completion_tokens") is None else ("temperature", "max_tokens")
    fields = {**{key: value for key, value in defaults.items() if key not in refused}, **request}
    return {key: value for key, value in fields.items() if value is not None}


class Outage:
    """Times an outage across all of a client's requests, from a failure until any request succeeds."""

    def __init__(self, role: str, limit_seconds: float) -> None:
        self.role = role
        self.limit_seconds = limit_seconds
        self._lock = threading.Lock()
        self._has_contact = False
        self._start: float | None = None
        self._next_notice = 0.0

    def end(self) -> None:
        with self._lock:
            if self._next_notice and self._start is not None:
                log.warning(f"The {self.role}'s server is back after {time.monotonic() - self._start:.0f} s.")
            self._has_contact, self._start, self._next_notice = True, None, 0.0

    def retry_delay(self, failure: Unavailable, attempt: int) -> float:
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
                state = "too slow" if failure.is_slow else "down"
                raise RunError(
                    f"The {self.role}'s server was {state} for {waited:.0f} s (max_outage_seconds): {failure}"
                    + (
                        ""
                        if self._has_contact or failure.is_slow
                        else " It has never answered, so check base_url."
                    )
                )
            backoff = min(0.5 * 2 ** min(attempt, 10), LONGEST_PAUSE_SECONDS)
            pause = min(failure.retry_after or backoff, limit - waited)
            if waited + pause > 2 and now >= self._next_notice:
                self._next_notice = now + NOTICE_SECONDS
                log.warning(
                    f"Waiting for the {self.role}'s server, for up to {limit - waited:.0f} s more. "
                    f"The next try is in {pause:.0f} s. {failure}"
                )
            return pause


class ChatClient:
    """A model on a server. `role` names it in messages, and `fields` go into each request."""

    def __init__(
        self,
        role: str,
        model: str,
        base_url: str,
        api_key_env: str | None,
        fields: Mapping[str, Any],
        timeout: float,
        max_retries: int,
        max_outage_seconds: float,
        meter: Meter,
        trivial_question: Sequence[Message] = TRIVIAL,
    ) -> None:
        self.role = role
        self.model = model
        self.fields = fields
        self.timeout = timeout
        self.max_retries = max_retries
        self.trivial_question = trivial_question  # if this fails too, the fault is not in a question
        self.connection = connect(base_url, api_key_env, timeout)
        meter.stand_alone(f"{model} at {redact(base_url, MASK).rstrip('/')}")  # a new key changes no answer
        self.meter = meter
        meter.random_fields = None if fields.get("temperature") == 0 else str(fields)
        self.outage = Outage(role, max_outage_seconds)
        self._is_at_limit: dict[int, bool] = {}  # by a question's tokens, as Ollama counted them

    def ask(
        self,
        messages: Sequence[Message],
        is_usable: Callable[[ChatReply], bool],
        abandoned: threading.Event | None = None,
    ) -> ChatReply:
        """Raises `RequestRefused` if this question gets no reply, and another `RunError` if none would.

        The reply may come from the cache. Once `abandoned` is set, it stops waiting for the server.
        """
        meter, abandoned = self.meter, abandoned or threading.Event()
        key = cache_key(meter.address, self.fields, messages, meter.replica)
        with meter.cache.lock_for(key), meter.budget.in_flight():
            if (response := meter.cache.get(key)) is not None:
                reply = ChatReply.read(response)
                meter.budget.save(meter.address, meter.usage(reply.tokens))
            else:
                reply = ChatReply.read(response := self._retrying(messages, self.fields, abandoned))
                if self._lost_its_start(messages, reply, abandoned):
                    raise RequestRefused(
                        f"the question is too large: the server cut it to {reply.prompt_tokens} tokens. Give "
                        "the server a longer context, which for Ollama is OLLAMA_CONTEXT_LENGTH"
                    )
                meter.cache.put(key, meter.address, response, reply.refusal is None and is_usable(reply))
                if reply.refusal is None:
                    meter.check_counted(reply.tokens, self.role)
        if reply.refusal is not None:
            raise RequestRefused(reply.refusal)
        return reply

    def _retrying(
        self, messages: Sequence[Message], fields: Mapping[str, Any], abandoned: threading.Event
    ) -> Any:
        """Retries through an outage, but gives up on a question that fails while others succeed."""
        times_alone = 0  # how often in a row it has failed while the trivial question got a reply
        for attempt in itertools.count():
            try:
                return self._request(messages, fields, abandoned)
            except Unusable as failure:
                if failure.is_certain or isinstance(self._trivial_failure(abandoned), Unusable):
                    raise RunError(f"The {self.role}'s server cannot be used: {failure}") from None
                raise RequestRefused(str(failure)) from None
            except Unavailable as failure:
                # A rate limit is nobody's fault, and status 200 shows that the server is up.
                is_suspect = attempt >= self.max_retries and failure.status != 429
                if self.max_retries == 0 or (is_suspect and (failure.status == 200 or times_alone == 2)):
                    self.outage.end()
                    raise RequestRefused(str(failure)) from None
                if is_suspect:
                    is_down = isinstance(self._trivial_failure(abandoned), Unavailable)
                    times_alone = 0 if is_down else times_alone + 1
                if not self.meter.budget.pause(self.outage.retry_delay(failure, attempt), abandoned):
                    break
        raise CancelledError

    def _request(
        self, messages: Sequence[Message], fields: Mapping[str, Any], abandoned: threading.Event
    ) -> Any:
        self.meter.budget.wait_for_turn(self.meter.address, abandoned)
        try:
            response = post(self.connection, self.model, messages, fields, self.timeout)
        except RequestRefused:
            self.outage.end()
            raise
        self.outage.end()
        self.meter.budget.pay(self.meter.address, self.meter.usage(TokenCounts.read(response)))
        return response

    def _trivial_failure(self, abandoned: threading.Event) -> RunError | None:
        try:
            self._request(self.trivial_question, self.fields, abandoned)
        except (RequestRefused, Unavailable, Unusable) as failure:
            return failure
        return None

    def _lost_its_start(
        self, messages: Sequence[Message], reply: ChatReply, abandoned: threading.Event
    ) -> bool:
        """Ollama drops the start of a question that exceeds its context, and only `usage` shows it."""
        tokens, words = reply.prompt_tokens, sum(len(WORD.findall(m["content"])) for m in messages)
        if tokens and tokens + WORDS_TO_SPARE < 0.8 * words:
            return True
        if not reply.is_from_ollama or tokens < SMALLEST_CONTEXT:
            return False
        # If more text gives no more tokens, it is at the limit. The server has the rest in its cache.
        if tokens not in self._is_at_limit:
            longer = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + PADDING}]
            probe = ChatReply.read(self._retrying(longer, {"max_tokens": 1}, abandoned))
            self._is_at_limit[tokens] = probe.prompt_tokens <= tokens
        return self._is_at_limit[tokens]
