"""A simulated user, played by a model on an OpenAI-compatible server."""

from typing import Any

from torchtune_judges.columns import fill_template, template_columns
from torchtune_judges.config.components import Count, Number, Options, check_arguments
from torchtune_judges.records import Message

END = "[END]"
PART = (
    "You play a person who is talking to an assistant. {instructions}\n"
    "Write only that person's next message. Once the person has nothing more to ask, write {end} alone."
)
OTHER_SIDE = {"user": "assistant", "assistant": "user"}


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
    ) -> None:
        from torchtune_judges.hosted import ChatClient  # it needs the openai package

        self.client = ChatClient(model, base_url, api_key_env, timeout, max_retries)
        self.instructions = instructions
        self.request = {"temperature": 0, **(request or {})}
        self.required_columns = dict.fromkeys(template_columns(instructions), "environment.user")

    def __call__(self, messages: list[Message], /, **columns: Any) -> str | None:
        """Returns the next user message, or None. The server sees swapped roles and no tool calls."""
        from torchtune_judges.hosted import reply_text

        part = PART.format(instructions=fill_template(self.instructions, columns), end=END)
        chat = [{"role": "user", "content": part}]
        for message in messages:
            if message["role"] in OTHER_SIDE and not message.get("tool_calls"):
                chat.append({"role": OTHER_SIDE[message["role"]], "content": message["content"]})
        text = reply_text(self.client.complete(chat, self.request)).rpartition("</think>")[2].strip()
        return None if not text or text.endswith(END) else text
