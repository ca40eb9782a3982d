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
WRONG_KEY = re.compile(r"api.key.(not valid|invalid|expired)|(in)?valid.api.key", re.I)
WRONG_MODEL = re.compile(r"model_not_found|not a valid model", re.I)
WRONG_FIELD = re.compile(r"unsupported.(parameter|value)|unrecognized request argument|unknown name", re.I)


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
    """No request will succeed until the user changes something."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


def classify(status: int, body: str, retry_after: float | None, has_key: bool) -> RunError:
    """Returns the error for a failed request: `Unavailable`, `RequestRefused` or `Unusable`."""
    said = shortened(f"status {status}: {body}")
    if status == 408 or status >= 500:
        return Unavailable(said, status, retry_after)
    if status != 401 and (status == 413 or TOO_LARGE.search(body)):
        return RequestRefused(f"the question is too large, {said}")
    if status in (400, 403) and FILTERED.search(body):
        return RequestRefused(f"a content filter refused the question, {said}")
    if status == 402 or SPENT_QUOTA.search(body):
        return Unusable(f"the account's quota or credit is spent. Add more, then resume. {said}", status)
    if status == 429:
        return Unavailable(said, status, retry_after)
    if status == 404 or WRONG_MODEL.search(body):
        return Unusable(f"no such model is at this address. Check model and base_url. {said}", status)
    if status in (401, 403) or WRONG_KEY.search(body):
        advice = "Check api_key_env." if has_key else "No key was sent: name its variable in api_key_env."
        return Unusable(f"the API key is wrong, or may not use this model. {advice} {said}", status)
    if WRONG_FIELD.search(body):
        advice = (
            "Change it in `request`, where null removes one. A reasoning model needs max_completion_tokens."
        )
        return Unusable(f"the model does not take a field of the request. {advice} {said}", status)
    return RequestRefused(said)


def shortened(text: str) -> str:
    """Returns the start of a server's text, made safe for a terminal."""
    return printable(text)[:300]
