"""One of torchtune's model tokenizers, as a `ChatTokenizer`."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torchtune.data import Message as TuneMessage

from torchtune_judges.errors import InputError
from torchtune_judges.models.special_tokens import answer_tags
from torchtune_judges.models.tokenizer import configured_stop_ids, has_tokenizer
from torchtune_judges.records import Message


class TorchtuneTokenizer:
    """`folder` is the checkpoint's. Its Hugging Face tokenizer is the one that is exported."""

    def __init__(self, inner: Any, folder: Path) -> None:
        if not has_tokenizer(folder):
            raise InputError(
                f"checkpointer.checkpoint_dir: {folder} has no tokenizer.json, which final/ needs. "
                "Download the model's whole Hugging Face folder."
            )
        self.inner = inner
        self.folder = folder
        # It would cut a long prompt without a word. dataset.max_prompt_tokens drops and counts instead.
        inner.max_seq_len = None
        self._special: dict[str, int] = getattr(inner, "special_tokens", {})
        self.pad_id = inner.pad_id or 0
        self.stop_ids = frozenset([*inner.stop_tokens, *configured_stop_ids(folder)])
        structural = {*self.stop_ids, inner.bos_id, inner.eos_id}
        self.answer_tags = answer_tags({token: text for text, token in self._special.items()}, structural)
        self._hidden_ids = {*self._special.values(), inner.bos_id, inner.eos_id} - self.answer_tags
        parameters = inspect.signature(inner.tokenize_messages).parameters
        self._open_ended = {"add_end_tokens" if "add_end_tokens" in parameters else "add_eos": False}
        # Qwen's tokenizers turn special-token text into special tokens, and cannot be told not to.
        self._reserved = [text for text, i in self._special.items() if self._encode(text) == [i]]

    def _encode(self, text: str) -> list[int]:
        return self.inner.encode(text, add_bos=False, add_eos=False)

    def encode_chat(self, messages: list[Message], options: Mapping[str, Any]) -> tuple[list[int], str]:
        if options:
            raise InputError(
                f"a torchtune tokenizer takes no {min(options)} for its template. Use `pretrained`."
            )
        for text in self._reserved:
            if any(text in message["content"] for message in messages):
                raise InputError(f"this torchtune tokenizer cannot keep {text} as text. Use `pretrained`.")
        turns = [TuneMessage(m["role"].replace("tool", "ipython"), m["content"]) for m in messages]
        turns.append(TuneMessage("assistant", ""))
        if self._special:
            ids, _ = self.inner.tokenize_messages(turns, **self._open_ended)
        else:  # Mistral's and Llama 2's would leave the EOS off every answer, and not only off the last
            ids = self.inner.tokenize_messages(turns)[0][:-1]
        return ids, self._text(ids)

    def _text(self, ids: list[int]) -> str:
        return self.inner.decode(ids, **({"skip_special_tokens": False} if self._special else {}))

    def token_id(self, token: str) -> int | None:
        ids = [self._special[token]] if token in self._special else self._encode(token)
        return ids[0] if len(ids) == 1 else None

    def decode(self, token_ids: Sequence[int]) -> str:
        # A model's output layer can be wider than its tokenizer's vocabulary.
        size = getattr(self.inner, "vocab_size", None) or len(self.inner.encoder)
        return self._text([i for i in token_ids if i < size and i not in self._hidden_ids])
