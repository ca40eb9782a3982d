"""Waits for a server that is down or busy, so that an outage costs time and no prompts."""

import logging
import threading
import time

from torchtune_judges.errors import RunError

log = logging.getLogger(__name__)

LONGEST_PAUSE_SECONDS = 10.0
NOTICE_SECONDS = 30.0
# An address at which nothing has ever answered is more likely wrong than down.
FIRST_CONTACT_SECONDS = 60.0


class Unavailable(Exception):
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

    def pause_after(self, failure: Unavailable, attempt: int) -> float:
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
