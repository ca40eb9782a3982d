"""Asks an OpenAI-compatible server."""

import math
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torchtune_judges.errors import InputError
from torchtune_judges.judges.llm.question import LABELS, Reply, read_reply
from torchtune_judges.records import Message
from torchtune_judges.rewards.arguments import check_count, check_number

try:
    import openai
except ImportError:
    raise InputError(
        "A judge on a server needs the openai package. In the project's folder, run: pip install '.[llm]'"
    ) from None


class ServerBackend:
    def __init__(
        self,
        model: str,
        base_url: str,
        api_key_env: str = "OPENAI_API_KEY",
        max_concurrency: int = 16,
        timeout: float = 60.0,
        max_retries: int = 3,
        logprobs: bool = False,
        request: Mapping[str, Any] | None = None,
    ) -> None:
        check_count("max_concurrency", max_concurrency, at_least=1)
        check_count("max_retries", max_retries, at_least=0)
        check_number("timeout", timeout)
        if not str(base_url).startswith(("http://", "https://")):
            raise InputError(f"base_url must start with http:// or https://, got {base_url!r}.")
        if api_key_env != "OPENAI_API_KEY" and api_key_env not in os.environ:
            raise InputError("api_key_env must be the name of an environment variable that is set.")
        self._key = os.environ.get(api_key_env, "").strip()
        # A local server needs no key, but the client insists on one.
        self.client = openai.OpenAI(
            base_url=base_url, api_key=self._key or "none", timeout=timeout, max_retries=max_retries
        )
        self.model = model
        self.logprobs = logprobs
        one_token = {"max_tokens": 1, "logprobs": True, "top_logprobs": 20}
        body = {"temperature": 0, **(one_token if logprobs else {"max_tokens": 512}), **(request or {})}
        self.body = {key: value for key, value in body.items() if value is not None}
        self.threads = ThreadPoolExecutor(max_concurrency, "llm")

    def ask(self, questions: Sequence[list[Message]]) -> list[Reply]:
        replies = self.threads.map(self._ask_one, questions)
        # Some servers repeat a wrong key in their error.
        return [
            Reply(r.first_wins, r.text.replace(self._key, "<secret>") if self._key else r.text)
            for r in replies
        ]

    def _ask_one(self, question: list[Message]) -> Reply:
        # A server would read text such as <|im_end|> as a special token. A zero-width space prevents that.
        messages: Any = [
            message | {"content": message["content"].replace("<|", "<\u200b|")} for message in question
        ]
        try:
            response = self.client.chat.completions.create(
                model=self.model, messages=messages, extra_body=self.body
            )
        except (openai.OpenAIError, ValueError) as error:  # ValueError: a body that is not JSON
            return Reply(None, f"{type(error).__name__}: {error}")
        try:
            choice = response.choices[0]
            return _read_logprobs(choice) if self.logprobs else read_reply(choice.message.content or "")
        except (AttributeError, IndexError, KeyError, TypeError):  # the client does not validate what it gets
            return Reply(None, f"unexpected response: {str(response)[:300]}")


def _read_logprobs(choice: Any) -> Reply:
    if not choice.logprobs:
        return Reply(None, "the server sent no log-probs; set logprobs: false")
    options = choice.logprobs.content[0].top_logprobs
    first, second = (
        sum(math.exp(o.logprob) for o in options if o.token.strip() == label) for label in LABELS
    )
    if not first + second > 0:
        return Reply(None, f"neither label is among the likeliest tokens: {[o.token for o in options[:5]]}")
    return Reply(first / (first + second), choice.message.content or "")
