"""Asks an OpenAI-compatible server."""

import itertools
import json
import logging
import math
import os
import re
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from torchtune_judges.config.arguments import Count, Number, Options, PositiveCount, check_arguments
from torchtune_judges.config.secrets import track_credentials
from torchtune_judges.errors import InputError, RunError, printable
from torchtune_judges.judges.llm.judge import LABELS, Reply, read_reply, write_question
from torchtune_judges.records import Message, Prompt
from torchtune_judges.redaction import redact, track_secret

try:
    import openai
except ImportError:
    raise InputError(
        "A judge or a user on a server needs the openai package. "
        "In the project's folder, run: pip install '.[llm]'"
    ) from None


log = logging.getLogger(__name__)


LONGEST_PAUSE_SECONDS = 10.0
NOTICE_SECONDS = 30.0
# An address at which nothing has ever answered is more likely wrong than down.
FIRST_CONTACT_SECONDS = 60.0


# The start of what some model reads as a special token: <|im_end|>, </s>, <end_of_turn>, <<SYS>>, [INST].
SPECIAL_START = re.compile(
    r"<(?=[|\uff5c]|\w+\|>|/?\w*_\w*>|/?(?:s|bos|eos|pad|unk|mask|sep|cls|sop|eop|think|SYS|unused\d+)>)"
    r"|\[(?=/?g?[A-Z][A-Z_]{2,}\])"
)
OPENAI_KEY, OPENAI_URL = "OPENAI_API_KEY", re.compile(r"https://([\w-]+\.)?api\.openai\.com(:443)?(/|$)")
NO_KEY = "none"  # a local server needs none, but the client insists on one
PROBE = write_question(
    "The shorter one is better.", Prompt("Hi", [{"role": "user", "content": "Hi"}]), "Hi", "Hello"
)


class HostedModelUnavailable(Exception):
    """A request failed in a way that may pass. `status` is None if there was no response at all."""

    def __init__(self, cause: str, status: int | None = None, retry_after: float | None = None) -> None:
        super().__init__(cause)
        self.status = status
        self.retry_after = retry_after


class Outage:
    """One clock for all of a judge's requests. It runs from a failure until any request succeeds."""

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

    def pause_after(self, failure: HostedModelUnavailable, attempt: int) -> float:
        """The seconds to wait before the next try. Past the limit, it raises."""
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
                    f"The LLM judge's server was out for {waited:.0f} s (max_outage_seconds): {failure}"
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


def connect(base_url: str, api_key_env: str | None, timeout: float, max_retries: int) -> openai.OpenAI:
    """OpenAI's key goes only to OpenAI, unless `api_key_env` names it."""
    if not str(base_url).startswith(("http://", "https://")):
        raise InputError("base_url must start with http:// or https://.")
    if api_key_env not in (None, OPENAI_KEY) and api_key_env not in os.environ:
        raise InputError("api_key_env must be the name of an environment variable that is set.")
    track_credentials("base_url", base_url)
    track_secret(os.environ.get(OPENAI_KEY, ""))
    is_openai = OPENAI_URL.match(base_url) is not None
    variable = api_key_env or (OPENAI_KEY if is_openai else "")
    track_secret(key := os.environ.get(variable, "").strip())
    client = openai.OpenAI(base_url=base_url, api_key=key or NO_KEY, timeout=timeout, max_retries=max_retries)
    if not is_openai and api_key_env != OPENAI_KEY:  # the client has read these from the environment
        client.organization = client.project = None
    return client


def key_advice(client: openai.OpenAI, status: int) -> str:
    """What to add to a refusal that a missing key may explain."""
    return " No key was sent: name its variable in api_key_env." * (
        status in (401, 403) and client.api_key == NO_KEY
    )


def without_special_tokens(messages: Sequence[Message]) -> list[Message]:
    """A zero-width space keeps such text from being read as a token."""
    return [m | {"content": SPECIAL_START.sub("\\g<0>\u200b", m["content"])} for m in messages]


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
        self.client = connect(base_url, api_key_env, timeout, max_retries=0)  # its retries would wait unseen
        self.model = model
        self.timeout = timeout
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
        """It waits out an outage. A question that keeps failing while others are served is given up."""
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
                if abandoned.wait(self.outage.pause_after(failure, attempt)):
                    break
        raise CancelledError

    def _is_serving(self) -> bool:
        with suppress(HostedModelUnavailable):
            self._request(PROBE)
            return True
        return False

    def _request(self, question: list[Message]) -> Reply:
        messages: Any = without_special_tokens(question)
        deadline, body = time.monotonic() + self.timeout, bytearray()
        create = self.client.chat.completions.with_streaming_response.create
        try:
            with create(model=self.model, messages=messages, extra_body=self.body) as response:
                # The client's time-out is for each read, so a reply that trickles would never meet it.
                for chunk in response.iter_bytes():
                    body += chunk
                    if time.monotonic() > deadline:
                        raise HostedModelUnavailable(
                            f"timed out: the reply was not whole after {self.timeout:g} s", 200
                        )
        except openai.APIStatusError as error:
            cause = _shown(f"status {error.status_code}: {error.response.text}")
            if error.status_code in (408, 429) or error.status_code >= 500:
                raise HostedModelUnavailable(
                    cause, error.status_code, _retry_after(error.response.headers)
                ) from None
            self.outage.end()
            return Reply(None, cause + key_advice(self.client, error.status_code))
        except HostedModelUnavailable:
            raise
        except Exception as error:  # while a body is read, the errors are those of the client's HTTP library
            raise HostedModelUnavailable(_shown(f"{type(error).__name__}: {error}")) from None
        self.outage.end()
        return self._read(redact(body.decode(errors="replace")))  # some servers repeat the key

    def _read(self, body: str) -> Reply:
        try:
            choice = json.loads(body)["choices"][0]
            return _read_logprobs(choice) if self.logprobs else _read_text(choice)
        except (ValueError, RecursionError, AttributeError, LookupError, TypeError):
            return Reply(None, _shown(f"unexpected response: {body}"))


def _shown(text: str) -> str:
    return printable(text)[:300]


def _request_body(logprobs: bool, request: Mapping[str, Any]) -> dict[str, Any]:
    body: dict[str, Any] = {"logprobs": True, "top_logprobs": 20} if logprobs else {}
    if request.get("max_completion_tokens") is None:  # a reasoning model takes that, and refuses these two
        body |= {"temperature": 0, "max_tokens": 1 if logprobs else 512}
    return {key: value for key, value in {**body, **request}.items() if value is not None}


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "")):
            return float(value) * unit
    return None


def _content(choice: Any) -> str:
    content = choice["message"].get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _read_text(choice: Any) -> Reply:
    return read_reply(_content(choice), is_cut_off=choice.get("finish_reason") == "length")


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
    return Reply(first / (first + second), _content(choice))
