"""A simulated user, played by a model on an OpenAI-compatible server."""

from typing import Any

from torchtune_judges.chat.transcript import without_reasoning
from torchtune_judges.columns import fill_template, template_columns
from torchtune_judges.config.components import (
    Count,
    NonNegative,
    Number,
    Options,
    Positive,
    PositiveCount,
    check_arguments,
)
from torchtune_judges.errors import FailureStreak, RequestRefused
from torchtune_judges.hosted.meter import Meter
from torchtune_judges.hosted.replies import ChatReply
from torchtune_judges.records import Message

END = "[END]"
PART = (
    "You play a person who is talking to an assistant. {instructions}\n"
    "Write only that person's next message. Once the person has nothing more to ask, write {end} alone."
)
OTHER_SIDE = {"user": "assistant", "assistant": "user"}
ROLE = "simulated user"


class LLMUser:
    """Simulates the user. `instructions` say who they are and what they want; `{name}` is a row's column."""

    has_own_timeout = True

    @check_arguments
    def __init__(
        self,
        model: str,
        base_url: str,
        instructions: str = "Follow up on what the assistant says.",
        api_key_env: str | None = None,
        timeout: Number = 60.0,
        max_retries: Count = 5,
        request: Options | None = None,
        max_outage_seconds: Number = 900.0,
        max_consecutive_failures: PositiveCount = 20,
        price: Options | None = None,
        max_cost: NonNegative | None = None,
        requests_per_minute: Positive | None = None,
        cache: Any = True,
    ) -> None:
        from torchtune_judges.hosted.client import ChatClient, request_fields  # it needs the openai package

        fields = request_fields({"temperature": 0}, request or {})
        meter = Meter(price, max_cost, requests_per_minute, cache)
        self.client = ChatClient(
            ROLE, model, base_url, api_key_env, fields, timeout, max_retries, max_outage_seconds, meter
        )
        self.named_parts = {"": meter}
        self.instructions = instructions
        self.required_columns = dict.fromkeys(template_columns(instructions), "environment.user")
        self._failures = FailureStreak(
            ROLE,
            "cuts an episode short",
            max_consecutive_failures,
            meter.forget_unusable,
        )

    def __call__(self, messages: list[Message], /, **columns: Any) -> str | None:
        """Returns the next user message, or None. The server sees swapped roles, and no reasoning or calls.

        If the model gives neither a message nor a goodbye, this raises `RequestRefused`.
        """
        part = PART.format(instructions=fill_template(self.instructions, columns), end=END)
        chat = [{"role": "user", "content": part}]
        for message in without_reasoning(messages):
            if message["role"] in OTHER_SIDE and not message.get("tool_calls"):
                chat.append({"role": OTHER_SIDE[message["role"]], "content": message["content"]})
        opening = repr((chat[:2], columns))
        try:
            text = self._ask(chat)
        except RequestRefused as refusal:
            self._failures.count(opening, str(refusal))
            raise
        self._failures.count(opening, None)
        return None if not text or END in text else text

    def _ask(self, chat: list[Message]) -> str:
        reply = self.client.ask(chat, is_usable=lambda reply: _fault(reply) is None)
        if fault := _fault(reply):
            raise RequestRefused(fault)
        return reply.answer.strip()


def _fault(reply: ChatReply) -> str | None:
    if reply.is_truncated:
        advice = "raise max_tokens, or a reasoning model's max_completion_tokens, in the user's `request`"
        return f"the reply was cut off; {advice}"
    return (
        "the reply has reasoning, but no message"
        if reply.has_reasoning and not reply.answer.strip()
        else None
    )
