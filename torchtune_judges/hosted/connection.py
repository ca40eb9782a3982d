"""Sends one chat request through the openai package, and gives each key only to its own server."""

import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl

from torchtune_judges.config.secrets import track_credentials
from torchtune_judges.errors import InputError, RequestRefused
from torchtune_judges.hosted.failures import Unavailable, classify, shortened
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
    r"|\[(?!END\])(?=/?g?[A-Z][A-Z_]{2,}\])"
)
OPENAI_KEY, OPENAI_URL = "OPENAI_API_KEY", re.compile(r"https://([\w-]+\.)?api\.openai\.com(:443)?(/|$)")
NO_KEY = "none"  # a local server needs none, but the client insists on one


def connect(base_url: str, api_key_env: str | None, timeout: float) -> openai.OpenAI:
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
    # Azure's portal gives the whole address, with /chat/completions?api-version=..., and its own key header.
    address, _, query = base_url.partition("?")
    parameters = dict(parse_qsl(query))
    client = openai.OpenAI(
        base_url=address.rstrip("/").removesuffix("/chat/completions"),
        api_key=key or NO_KEY,
        default_query=parameters,
        default_headers={"api-key": key} if key and "api-version" in parameters else None,
        timeout=timeout,
        max_retries=0,  # its waits are silent, and it would retry a spent quota
    )
    if not is_openai and api_key_env != OPENAI_KEY:  # the client has read these from the environment
        client.organization = client.project = None
    return client


def post(
    client: openai.OpenAI, model: str, messages: Sequence[Message], fields: Mapping[str, Any], timeout: float
) -> Any:
    """Returns the response's JSON, or raises what `classify` makes of its error."""
    create, body = client.chat.completions.with_streaming_response.create, bytearray()
    chat: Any = [m | {"content": SPECIAL_START.sub("\\g<0>\u200b", m["content"])} for m in messages]
    has_key, deadline = client.api_key != NO_KEY, time.monotonic() + timeout
    too_slow = f"timed out: the server took the request, but needs over {timeout:g} s. Raise timeout."
    try:
        with create(model=model, messages=chat, extra_body=fields) as response:
            # The client's time-out applies to each read, so a reply that trickles in would never hit it.
            for chunk in response.iter_bytes():
                body += chunk
                if time.monotonic() > deadline:
                    raise Unavailable(too_slow, 200, is_slow=True)
    except openai.APIStatusError as error:
        wait = _retry_after(error.response.headers)
        raise classify(error.status_code, error.response.text, wait, has_key) from None
    except Unavailable:
        raise
    except Exception as error:  # while a body is read, the errors are those of the client's HTTP library
        if "ReadTimeout" in (type(error).__name__, type(error.__cause__).__name__):
            raise Unavailable(too_slow, is_slow=True) from None
        raise Unavailable(shortened(f"{type(error).__name__}: {error}")) from None
    return _decoded(redact(body.decode(errors="replace")), has_key)  # some servers repeat the key


def _decoded(body: str, has_key: bool) -> Any:
    """OpenRouter answers with status 200 before the model has run, so its errors come in the body."""
    try:
        response = json.loads(body)
        choice = (response.get("choices") or [{}])[0]
        error = (
            response.get("error")
            or choice.get("error")
            or (choice.get("finish_reason") == "error" and "finish_reason: error")
        )
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        cause, is_cut_off = shortened(f"unexpected response: {body}"), body.strip()[:1] in ("", "{")
        raise (Unavailable(cause, 200) if is_cut_off else RequestRefused(cause)) from None
    if not error:
        return response
    code = str(error.get("code")) if isinstance(error, dict) else ""
    raise classify(int(code) if re.fullmatch("[45][0-9]{2}", code) else 200, json.dumps(error), None, has_key)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "")):
            return float(value) * unit
    return None
