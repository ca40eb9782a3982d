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
class ChatReply:
    answer: str  # without the reasoning
    has_reasoning: bool
    is_truncated: bool
    first_tokens: list[tuple[str, float]]  # the likeliest, with their probabilities, if the server gave them
    prompt_tokens: int  # 0 if the server did not count
    is_from_ollama: bool

    @classmethod
    def read(cls, response: Any) -> "ChatReply":
        """Raises `RequestRefused` if the model declined, or the response is no chat completion."""
        try:
            choice = response["choices"][0]
            if choice.get("finish_reason") in ("content_filter", "refusal"):
                raise RequestRefused("a content filter stopped the reply")
            message = choice["message"]
            if message.get("refusal"):
                raise RequestRefused(shortened(f"the model refused: {message['refusal']}"))
            text = _text(message.get("content") or "")
            answer = split_reasoning(text).answer
            first = ((choice.get("logprobs") or {}).get("content") or [{}])[0].get("top_logprobs") or []
            return cls(
                answer,
                has_reasoning=answer != text or any(map(message.get, REASONING_KEYS)),
                is_truncated=choice.get("finish_reason") == "length",
                # llama.cpp writes the logarithm of 0 as null.
                first_tokens=[
                    (str(o["token"]), math.exp(o["logprob"])) for o in first if o["logprob"] is not None
                ],
                prompt_tokens=int((response.get("usage") or {}).get("prompt_tokens") or 0),
                is_from_ollama=response.get("system_fingerprint") == "fp_ollama",
            )
        except (ValueError, AttributeError, LookupError, TypeError, OverflowError):
            raise RequestRefused(shortened(f"unexpected response: {json.dumps(response)}")) from None


def _text(content: Any) -> str:
    """Joins the text parts, without the reasoning, and replaces lone surrogates, which break tokenizers."""
    if not isinstance(content, str):
        content = "".join(part["text"] for part in content if part.get("type", "text") == "text")
    return content.encode(errors="replace").decode()
