"""Where a completion ends: at a stop token, or with the token that completes a stop string."""

from collections.abc import Sequence

from torchtune_judges.config import SamplingConfig
from torchtune_judges.errors import InputError
from torchtune_judges.models import ChatTokenizer
from torchtune_judges.models.tokenizer import stop_token_id
from torchtune_judges.records import Completion

CONTEXT_TOKENS = 4  # a tokenizer may drop a leading space, and a character may take several tokens


class Stops:
    def __init__(self, cfg: SamplingConfig, tokenizer: ChatTokenizer, vocab_size: int) -> None:
        self.tokenizer = tokenizer
        self.ids = tokenizer.stop_ids | {stop_token_id(t, tokenizer, vocab_size) for t in cfg.stop_tokens}
        self.strings = cfg.stop_strings
        for text in self.strings:
            if not text:
                raise InputError("sampling.stop_strings: an empty one would end every completion at once.")
            if (token := tokenizer.token_id(text)) is not None and not tokenizer.decode([token, token]):
                raise InputError(
                    f"sampling.stop_strings: {text!r} is a special token. Put it in stop_tokens."
                )
        self._reach = CONTEXT_TOKENS + max((len(text.encode()) for text in self.strings), default=0)

    def string_end(self, token_ids: Sequence[int], num_checked: int) -> int | None:
        """The fewest of these tokens that hold a stop string. The first `num_checked` hold none."""
        if self._first_end(self.tokenizer.decode(token_ids[max(0, num_checked - self._reach) :])) is None:
            return None
        counts = range(num_checked + 1, len(token_ids) + 1)
        return next((n for n in counts if self._first_end(self.tokenizer.decode(token_ids[:n]))), None)

    def completion(self, token_ids: list[int], logprobs: list[float]) -> Completion:
        """From the tokens up to its end. Its text keeps a stop string, and nothing after that."""
        is_stopped = token_ids[-1] in self.ids
        text = self.tokenizer.decode(token_ids[:-1] if is_stopped else token_ids)
        end = self._first_end(text)
        return Completion(text[:end], token_ids, "stop" if is_stopped or end else "length", logprobs)

    def _first_end(self, text: str) -> int | None:
        return min((text.index(stop) + len(stop) for stop in self.strings if stop in text), default=None)
