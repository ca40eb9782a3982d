"""Asks a judge on an OpenAI-compatible server."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from torchtune_judges.config.components import Count, Number, Options, PositiveCount, check_arguments
from torchtune_judges.errors import RequestRefused
from torchtune_judges.hosted import ChatClient, request_fields
from torchtune_judges.judges.llm.judge import write_question
from torchtune_judges.judges.llm.verdicts import LABELS, Reply, from_probabilities, read_reply
from torchtune_judges.records import Message, Prompt

FOR_TEXT = {"temperature": 0, "max_tokens": 512}
FOR_LOGPROBS = {"temperature": 0, "max_tokens": 1, "logprobs": True, "top_logprobs": 20}
TRIVIAL = write_question(
    "The shorter one is better.", Prompt("Hi", [{"role": "user", "content": "Hi"}]), "Hi", "Hello"
)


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
        fields = request_fields(FOR_LOGPROBS if logprobs else FOR_TEXT, request or {})
        self.client = ChatClient(
            "LLM judge",
            model,
            base_url,
            api_key_env,
            fields,
            timeout,
            max_retries,
            max_outage_seconds,
            TRIVIAL,
        )
        self.logprobs = logprobs
        self.threads = ThreadPoolExecutor(max_concurrency, "llm")

    def ask(self, questions: Sequence[list[Message]]) -> list[Reply]:
        abandoned = threading.Event()
        try:
            return list(self.threads.map(lambda question: self._ask_one(question, abandoned), questions))
        finally:
            abandoned.set()

    def _ask_one(self, question: list[Message], abandoned: threading.Event) -> Reply:
        try:
            reply = self.client.ask(question, abandoned)
        except RequestRefused as refusal:
            return Reply(None, str(refusal))
        if not self.logprobs:
            return read_reply(reply.answer, reply.is_truncated)
        if reply.has_reasoning:  # its first token is the thought's, even if that is an "A"
            return Reply(None, "the model thinks before it answers; set logprobs: false")
        if not reply.first_tokens:
            return Reply(None, "the server sent no log-probs; set logprobs: false")
        first, second = (
            sum(p for token, p in reply.first_tokens if token.strip() == label) for label in LABELS
        )
        return from_probabilities(first, second, max(reply.first_tokens, key=lambda option: option[1]))
