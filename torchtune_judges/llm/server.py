"""Asks a model on an OpenAI-compatible server."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from torchtune_judges.config.components import (
    Count,
    NonNegative,
    Number,
    Options,
    Positive,
    PositiveCount,
    check_arguments,
)
from torchtune_judges.errors import InputError, RequestRefused
from torchtune_judges.hosted.client import ChatClient, request_fields
from torchtune_judges.hosted.meter import Meter
from torchtune_judges.hosted.replies import ChatReply
from torchtune_judges.llm.questions import Question, QuestionType, Reply

FOR_TEXT = {"temperature": 0, "max_tokens": 512}
FOR_REASONS = {"temperature": 0, "max_tokens": 1024}
FOR_LOGPROBS = {"temperature": 0, "max_tokens": 1, "logprobs": True, "top_logprobs": 20}


class ServerBackend:
    @check_arguments
    def __init__(
        self,
        kind: QuestionType,
        reasoning: bool,
        model: str,
        base_url: str,
        api_key_env: str | None = None,
        max_concurrency: PositiveCount = 16,
        timeout: Number = 60.0,
        max_retries: Count = 3,
        logprobs: bool = False,
        request: Options | None = None,
        max_outage_seconds: Number = 900.0,
        price: Options | None = None,
        max_cost: NonNegative | None = None,
        requests_per_minute: Positive | None = None,
        cache: Any = True,
    ) -> None:
        if logprobs and reasoning:
            raise InputError(
                "logprobs: reads the first token, so it cannot go with reasoning. Set one to false."
            )
        defaults = FOR_LOGPROBS if logprobs else FOR_REASONS if reasoning else FOR_TEXT
        self.client = ChatClient(
            kind.role,
            model,
            base_url,
            api_key_env,
            request_fields(defaults, request or {}),
            timeout,
            max_retries,
            max_outage_seconds,
            Meter(price, max_cost, requests_per_minute, cache),
            kind.trivial.messages,
        )
        self.named_parts = {"": self.client.meter}
        self.kind = kind
        self.reasoning = reasoning
        self.logprobs = logprobs
        self.threads = ThreadPoolExecutor(max_concurrency, "llm")

    def ask(self, questions: Sequence[Question]) -> list[Reply]:
        abandoned, distinct = threading.Event(), list(dict.fromkeys(questions))
        try:
            asked = self.threads.map(lambda question: self._ask_one(question, abandoned), distinct)
            replies = dict(zip(distinct, asked, strict=True))
        finally:
            abandoned.set()
        return [replies[question] for question in questions]

    def forget_failures(self) -> None:
        self.client.meter.forget_unusable()

    def _ask_one(self, question: Question, abandoned: threading.Event) -> Reply:
        def is_usable(reply: ChatReply) -> bool:
            return self._read(reply, question).probability is not None

        try:
            return self._read(self.client.ask(question.messages, is_usable, abandoned), question)
        except RequestRefused as refusal:
            return Reply(None, str(refusal))

    def _read(self, reply: ChatReply, question: Question) -> Reply:
        if self.reasoning:  # its verdict comes last, so a reply that was cut off has none
            reason = "\n\n".join(filter(None, [reply.reasoning, reply.answer.strip()]))
            text = "" if reply.is_truncated else reply.text
            return replace(self.kind.from_text(text, reply.is_truncated, question.judged), reason=reason)
        if not self.logprobs:
            return self.kind.from_text(reply.text, reply.is_truncated, question.judged)
        if reply.has_reasoning:  # its first token is the thought's, even if that is an "A"
            return Reply(None, "the model thinks before it answers; set logprobs: false")
        if not reply.first_tokens:
            return Reply(None, "the server sent no log-probs; set logprobs: false")
        first, second = (
            sum(p for token, p in reply.first_tokens if token.strip() in label) for label in self.kind.labels
        )
        return self.kind.from_probabilities(first, second, max(reply.first_tokens, key=lambda one: one[1]))
