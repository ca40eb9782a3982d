"""Turns a conversation into token ids, and sampled ids into text."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from jinja2 import TemplateError
from transformers import AutoTokenizer

from torchtune_judges.errors import InputError
from torchtune_judges.models.helpers import open_helper
from torchtune_judges.records import Message

# A Unicode noncharacter: it is reserved for a program's own use, so texts do not hold it.
BREAK = "\ufdd0"


class ChatTokenizer(Protocol):
    pad_id: int
    stop_ids: frozenset[int]

    def encode_chat(self, messages: list[Message], options: Mapping[str, Any]) -> tuple[list[int], str]:
        """The ids and the text that ask for the assistant's next turn."""
        ...

    def token_id(self, token: str) -> int | None:
        """The id of the one token with this text, if there is one."""
        ...

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text, without special tokens."""
        ...

    def save(self, folder: Path) -> None: ...


class HuggingFaceTokenizer:
    """A folder's own tokenizer and chat template. With no template, a prompt is plain text."""

    def __init__(self, name: Path | str) -> None:
        if Path(name).is_dir() and not has_tokenizer(Path(name)):
            raise InputError(f"{name} has no tokenizer. Save one there with save_pretrained().")
        self.inner = open_helper(AutoTokenizer.from_pretrained, str(name))
        self.stop_ids = frozenset({self.inner.eos_token_id, *configured_stop_ids(Path(name))} - {None})
        self.pad_id = self.inner.pad_token_id or 0
        special = {i: token.content for i, token in self.inner.added_tokens_decoder.items() if token.special}
        self._special_ids = set(special)
        self._special_start = re.compile(
            "|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in special.values()) or "(?!)"
        )

    def encode_chat(self, messages: list[Message], options: Mapping[str, Any]) -> tuple[list[int], str]:
        if self.inner.chat_template is None:
            text = "\n\n".join(message["content"] for message in messages)
            ids = self.inner.encode(text, split_special_tokens=True)
            # Some tokenizers close every text with EOS, but a prompt is to be continued.
            return (ids[:-1] if ids and ids[-1] == self.inner.eos_token_id else ids), text

        # Special-token text in a message must stay text, so it is broken up while the template is applied.
        guarded = [m | {"content": self._special_start.sub(rf"\g<0>{BREAK}", m["content"])} for m in messages]
        try:
            text = self.inner.apply_chat_template(
                guarded, tokenize=False, **{"add_generation_prompt": True, **options}
            )
        except TemplateError as error:
            raise InputError(f"the model's chat template refuses this conversation: {error}") from None
        ids = self._encode_guarded(text) if BREAK in text else self.encode(text)
        return ids, text.replace(BREAK, "")

    def encode(self, text: str, **options: bool) -> list[int]:
        return self.inner.encode(text, add_special_tokens=False, verbose=False, **options)

    def _encode_guarded(self, text: str) -> list[int]:
        """Keeps the template's special tokens, and encodes each guarded stretch between them as text."""
        encoding = self.inner(text, add_special_tokens=False, return_offsets_mapping=True)
        ids: list[int] = []
        stretch: list[int] = []
        start = 0
        tokens = zip(encoding["input_ids"], encoding["offset_mapping"], strict=True)
        for token, (left, right) in [*tokens, (None, (len(text), len(text)))]:
            if token is not None and (token not in self._special_ids or BREAK in text[left:right]):
                stretch.append(token)
                continue
            if BREAK in text[start:left]:
                stretch = self.encode(text[start:left].replace(BREAK, ""), split_special_tokens=True)
            ids += stretch if token is None else [*stretch, token]
            stretch, start = [], right
        return ids

    def token_id(self, token: str) -> int | None:
        ids = self.encode(token)
        return ids[0] if len(ids) == 1 else None

    def decode(self, token_ids: Sequence[int]) -> str:
        kept = [token for token in token_ids if token not in self._special_ids]
        return self.inner.decode(kept, clean_up_tokenization_spaces=False)

    def save(self, folder: Path) -> None:
        self.inner.save_pretrained(folder)


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() or (folder / "tokenizer_config.json").exists()


def configured_stop_ids(folder: Path) -> list[int]:
    """The end tokens in a folder's configs. A chat model often lists its end-of-turn token only there."""
    ids = []
    for path in (folder / "config.json", folder / "generation_config.json"):
        eos = json.loads(path.read_text(encoding="utf-8")).get("eos_token_id") if path.exists() else None
        if eos is not None:
            ids += eos if isinstance(eos, list) else [eos]
    return ids
