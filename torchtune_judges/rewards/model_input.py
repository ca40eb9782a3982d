"""The input of a reward model. Training one and scoring with it both go through this."""

from contextlib import suppress

from torchtune_judges.chat.transcript import transcript
from torchtune_judges.errors import InputError
from torchtune_judges.models.tokenizer import SPLIT, HuggingFaceTokenizer
from torchtune_judges.records import Message


class ModelInput:
    def __init__(self, tokenizer: HuggingFaceTokenizer, include_prompt: bool) -> None:
        self.tokenizer = tokenizer
        self.include_prompt = include_prompt

    def readable(self, chat: list[Message]) -> list[Message]:
        """Returns the chat, or its transcript as one message if its template cannot show its tool calls."""
        if not any(message.get("tool_calls") for message in chat):
            return chat
        if self.tokenizer.inner.chat_template is not None:
            with suppress(InputError):  # it may know no tools, or only one call at a time
                self.encode(chat, "")
                return chat
        return [{"role": "user", "content": transcript(chat)}]

    def encode(self, chat: list[Message], text: str) -> dict[str, list[int]]:
        if self.tokenizer.inner.chat_template is not None:
            messages = [*(chat if self.include_prompt else []), {"role": "assistant", "content": text}]
            options = {"add_generation_prompt": False}
            with suppress(InputError):
                return {"input_ids": self.tokenizer.encode_chat(messages, options)[0]}
            # Mistral's templates refuse an empty message. This character fills it, and becomes no token.
            filled = [message | {"content": message["content"] or SPLIT} for message in messages]
            return {"input_ids": self.tokenizer.encode_chat(filled, options)[0]}
        prompt = "\n\n".join(message["content"] for message in chat)
        parts = [prompt, text] if self.include_prompt else [text]
        return dict(
            self.tokenizer.inner(
                *parts, split_special_tokens=True, return_attention_mask=False, verbose=False
            )
        )
