"""The one client for models behind an OpenAI-compatible API. LLM judges and simulated users both use it."""

import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from torchtune_judges.config.secrets import track_credentials
from torchtune_judges.errors import InputError, RunError, printable
from torchtune_judges.records import Message
from torchtune_judges.redaction import redact, track_secret

try:
    import openai
except ImportError:
    raise InputError(
        "A judge or a user on a server needs the openai package. "
        "In the project's folder, run: pip install '.[llm]'"
    ) from None

# The start of what some model reads as a special token: <|im_end|>, </s>, <end_of_turn>, <<SYS>>, [INST].
SPECIAL_START = re.compile(
    r"<(?=[|\uff5c]|\w+\|>|/?\w*_\w*>|/?(?:s|bos|eos|pad|unk|mask|sep|cls|sop|eop|think|SYS|unused\d+)>)"
    r"|\[(?=/?g?[A-Z][A-Z_]{2,}\])"
)
OPENAI_KEY, OPENAI_URL = "OPENAI_API_KEY", re.compile(r"https://([\w-]+\.)?api\.openai\.com(:443)?(/|$)")
NO_KEY = "none"  # a local server needs none, but the client insists on one


class HostedModelUnavailable(RunError):
    """A request failed, perhaps only temporarily. `status` is None if there was no response at all."""

    def __init__(self, cause: str, status: int | None = None, retry_after: float | None = None) -> None:
        super().__init__(cause)
        self.status = status
        self.retry_after = retry_after


class RequestRefused(RunError):
    """The server answered with an error, or with no chat completion. Trying again would not help."""


class ChatClient:
    """A chat client. `max_retries` goes to openai, whose waits are silent, so the LLM judge passes 0."""

    def __init__(
        self, model: str, base_url: str, api_key_env: str | None, timeout: float, max_retries: int
    ) -> None:
        self.model = model
        self.timeout = timeout
        self.client = connect(base_url, api_key_env, timeout, max_retries)

    def complete(self, messages: Sequence[Message], fields: Mapping[str, Any]) -> Any:
        """Sends one chat with these extra request `fields`, and returns the response's first choice."""
        body = self._post(without_special_tokens(messages), fields)
        try:
            return json.loads(body)["choices"][0]
        except (ValueError, RecursionError, LookupError, TypeError):
            raise RequestRefused(shortened(f"unexpected response: {body}")) from None

    def _post(self, messages: Any, fields: Mapping[str, Any]) -> str:
        create, body = self.client.chat.completions.with_streaming_response.create, bytearray()
        deadline = time.monotonic() + self.timeout
        try:
            with create(model=self.model, messages=messages, extra_body=fields) as response:
                if response.retries_taken:
                    deadline = time.monotonic() + self.timeout
                # The client's time-out applies to each read, so a reply that trickles in would never hit it.
                for chunk in response.iter_bytes():
                    body += chunk
                    if time.monotonic() > deadline:
                        cause = f"timed out: the reply was incomplete after {self.timeout:g} s"
                        raise HostedModelUnavailable(cause, 200)
        except openai.APIStatusError as error:
            status, cause = error.status_code, shortened(f"status {error.status_code}: {error.response.text}")
            if status in (408, 429) or status >= 500:
                raise HostedModelUnavailable(cause, status, _retry_after(error.response.headers)) from None
            if status in (401, 403) and self.client.api_key == NO_KEY:
                cause += " No key was sent: name its variable in api_key_env."
            raise RequestRefused(cause) from None
        except HostedModelUnavailable:
            raise
        except Exception as error:  # while a body is read, the errors are those of the client's HTTP library
            raise HostedModelUnavailable(shortened(f"{type(error).__name__}: {error}")) from None
        return redact(body.decode(errors="replace"))  # some servers repeat the key


def connect(base_url: str, api_key_env: str | None, timeout: float, max_retries: int) -> openai.OpenAI:
    """Creates the client. OPENAI_API_KEY is sent only to OpenAI, unless `api_key_env` names it."""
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


def reply_text(choice: Any) -> str:
    content = choice["message"].get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def shortened(text: str) -> str:
    """Returns the start of a server's text, made safe for a terminal."""
    return printable(text)[:300]


def without_special_tokens(messages: Sequence[Message]) -> list[Message]:
    """Inserts a zero-width space into text that a server might read as a special token."""
    return [m | {"content": SPECIAL_START.sub("\\g<0>\u200b", m["content"])} for m in messages]


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "")):
            return float(value) * unit
    return None
