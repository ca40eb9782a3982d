"""Reads a chat completion, wherever each service puts a model's answer and its reasoning."""

import json
import math
from dataclasses import dataclass
from typing import Any

from torchtune_judges.chat.reasoning import split_reasoning
from torchtune_judges.chat.transcript import REASONING_KEYS
from torchtune_judges.errors import RequestRefused
from torchtune_judges.hosted.failures import shortened


@dataclass(frozen=True)
class TokenCounts:
    input: int
    cached_input: int  # those of `input` that the server had in its cache
    output: int | None  # None if the server counted only the input

    @classmethod
    def read(cls, response: Any) -> "TokenCounts | None":
        """Returns None if the server did not count."""
        try:
            usage = response["usage"]
            inputs = int(usage["prompt_tokens"])
            cached = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
            # Some services count a model's thinking, which they bill, only in the total.
            outputs = max(
                int(usage.get("completion_tokens") or 0), int(usage.get("total_tokens") or 0) - inputs
            )
            has_output = (usage.get("completion_tokens"), usage.get("total_tokens")) != (None, None)
        except (ValueError, AttributeError, LookupError, TypeError, OverflowError):
            return None
        return (
            cls(inputs, min(max(cached, 0), inputs), max(outputs, 0) if has_output else None)
            if inputs > 0
            else None
        )


@dataclass(frozen=True)
class ChatReply:
    text: str
    answer: str  # without the reasoning
    reasoning: str
    has_reasoning: bool
    is_truncated: bool
    first_tokens: list[tuple[str, float]]  # the likeliest, with their probabilities, if the server gave them
    tokens: TokenCounts | None
    is_from_ollama: bool
    refusal: str | None  # why the model gave no answer

    @property
    def prompt_tokens(self) -> int:
        return self.tokens.input if self.tokens else 0

    @classmethod
    def read(cls, response: Any) -> "ChatReply":
        """Raises `RequestRefused` if the response is no chat completion."""
        try:
            choice = response["choices"][0]
            if choice.get("finish_reason") in ("content_filter", "refusal"):
                message, refusal = {}, "a content filter stopped the reply"
            else:
                message = choice["message"]
                refusal = message.get("refusal") and shortened(f"the model refused: {message['refusal']}")
            text = _text(message.get("content") or "")
            inline, answer = split_reasoning(text)
            thoughts = (one for one in map(message.get, REASONING_KEYS) if one and isinstance(one, str))
            first = ((choice.get("logprobs") or {}).get("content") or [{}])[0].get("top_logprobs") or []
            return cls(
                text,
                answer,
                reasoning=_text(next(thoughts, inline)).strip(),
                has_reasoning=answer != text or any(map(message.get, REASONING_KEYS)),
                is_truncated=choice.get("finish_reason") == "length",
                # llama.cpp writes the logarithm of 0 as null.
                first_tokens=[
                    (str(o["token"]), math.exp(o["logprob"])) for o in first if o["logprob"] is not None
                ],
                tokens=TokenCounts.read(response),
                is_from_ollama=response.get("system_fingerprint") == "fp_ollama",
                refusal=refusal or None,
            )
        except (ValueError, AttributeError, LookupError, TypeError, OverflowError):
            raise RequestRefused(shortened(f"unexpected response: {json.dumps(response)}")) from None


def _text(content: Any) -> str:
    """Joins the text parts, without the reasoning, and replaces lone surrogates, which break tokenizers."""
    if not isinstance(content, str):
        content = "".join(part["text"] for part in content if part.get("type", "text") == "text")
    return content.encode(errors="replace").decode()
