"""What a failed request means: wait, give up on this one question, or stop the run.

Services disagree on status codes, so the words of the error decide too. docs/judges.md has the table.
"""

import re

from torchtune_judges.errors import RequestRefused, RunError, printable

TOO_LARGE = re.compile(
    r"request.too.large|context.(length|size|window)|prompt is too long|token count.*exceeds|max_model_len",
    re.I,
)
FILTERED = re.compile(r"content.(filter|policy|management)|moderation|flagged|guardrail", re.I)
# Gemini words a limit per minute as OpenAI words a spent quota, with "exceeded your current quota".
SPENT_QUOTA = re.compile(
    r"insufficient.(quota|credits|balance)|credit balance|billing.(hard.limit|not.active)|usage limits"
    r"|key limit exceeded|PerDayPer|free-models-per-day",
    re.I,
)
WRONG_KEY = re.compile(r"api.key.(not valid|invalid|expired)|(valid|incorrect).api.key", re.I)
NAMES_A_SETTING = re.compile(r"model|tokens|temperature|logprobs|param|field|argument|unknown name", re.I)


class Unavailable(RunError):
    """An outage, or a rate limit. `status` is None if there was no response at all."""

    def __init__(
        self, cause: str, status: int | None = None, retry_after: float | None = None, is_slow: bool = False
    ) -> None:
        super().__init__(cause)
        self.status = status
        self.retry_after = retry_after
        self.is_slow = is_slow  # the server took the request, and did not finish in time


class Unusable(RunError):
    """No request will succeed until the user changes something.

    Unless that `is_certain`, the question may be the cause: a firewall may block it, or an error quote it.
    """

    def __init__(self, cause: str, status: int) -> None:
        super().__init__(cause)
        self.is_certain = status in (200, 401, 402, 404, 429)


def classify(status: int, body: str, retry_after: float | None, has_key: bool) -> RunError:
    """Returns the error for a failed request: `Unavailable`, `RequestRefused` or `Unusable`."""
    said = shortened(f"status {status}: {body}")
    if status == 408 or status >= 500:
        return Unavailable(said, status, retry_after)
    if status != 401 and (status == 413 or TOO_LARGE.search(body)):
        return RequestRefused(f"the question is too large, {said}")
    if status not in (401, 429) and FILTERED.search(body):
        return RequestRefused(f"a content filter refused the question, {said}")
    if status == 402 or SPENT_QUOTA.search(body):
        return Unusable(f"the account's quota or credit is spent. Add more, then resume. {said}", status)
    if status == 429:
        return Unavailable(said, status, retry_after)
    if status == 404:
        return Unusable(f"no such model is at this address. Check model and base_url. {said}", status)
    if status in (401, 403) or WRONG_KEY.search(body):
        advice = "Check api_key_env." if has_key else "No key was sent: name its variable in api_key_env."
        return Unusable(f"the API key is wrong, or may not use this model. {advice} {said}", status)
    if status == 200:  # the provider behind a router has failed
        return Unavailable(said, 502)
    if status == 400 and not NAMES_A_SETTING.search(body):
        return RequestRefused(said)
    advice = "In `request`, null removes a field, and a reasoning model needs max_completion_tokens."
    return Unusable(f"it refuses the request, {said} {advice}", status)


def shortened(text: str) -> str:
    """Returns the start of a server's text, made safe for a terminal."""
    return printable(text)[:300]
