"""The tokenizer interface and its Hugging Face implementation, which escapes special tokens in messages."""

import json
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from jinja2 import TemplateError
from transformers import AutoTokenizer

from torchtune_judges.chat.reasoning import marker_tokens
from torchtune_judges.errors import InputError
from torchtune_judges.models.config_files import as_ids, read_json
from torchtune_judges.records import Message

# A Unicode noncharacter. These are reserved for a program's internal use, so real text does not contain it.
BREAK = "\ufdd0"
SPLIT = "\ufdd1"  # another noncharacter, at which a text is split before it is tokenized
ANSWER_WORDS = re.compile(r"think|thought|reason|answer|solution|tool_?call|box", re.IGNORECASE)

QUESTION, ANSWER = {"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}


def answer_tags(special: Mapping[int, str], structural: Collection[int | None]) -> frozenset[int]:
    """Returns the special tokens that are part of what a model says, such as <think>, and stay in its text.

    They come in opening and closing pairs, or are named for a part of an answer. `structural` ones never are.
    """
    texts = set(special.values())

    def is_tag(text: str) -> bool:
        partner = text[0] + text[2:] if text[1:2] == "/" else f"{text[0]}/{text[1:]}"
        return partner in texts or bool(ANSWER_WORDS.search(text))

    return frozenset(token for token, text in special.items() if token not in structural and is_tag(text))


class SpecialTokenEscaper:
    """Breaks up special-token text while a chat template is applied."""

    def __init__(self, texts: Iterable[str], mark: str = BREAK) -> None:
        self._mark = mark
        starts = (f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in texts)
        self._start = re.compile("|".join(starts) or "(?!)")

    def __call__(self, value: Any) -> Any:
        """Escapes every string within `value`, however deeply nested, such as a tool call's arguments."""
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        return self._start.sub(rf"\g<0>{self._mark}", value) if isinstance(value, str) else value


class ChatTokenizer(Protocol):
    pad_id: int
    stop_ids: frozenset[int]
    answer_tags: frozenset[int]  # special tokens such as <think>, which belong in a completion's text
    embedding_rows: int  # the model's vocabulary size. The tokenizer may have tokens that were added later.

    def encode_chat(self, messages: list[Message], options: Mapping[str, Any]) -> tuple[list[int], str]:
        """Returns the ids and the text of the prompt for the assistant's next turn."""
        ...

    def token_id(self, token: str) -> int | None:
        """Returns the id of the single token with this text, or None."""
        ...

    def decode(self, token_ids: Sequence[int]) -> str:
        """Decodes the ids. It keeps tags such as <think>, and drops all other special tokens."""
        ...


class HuggingFaceTokenizer:
    """A folder's own tokenizer and chat template. With no template, a prompt is plain text."""

    def __init__(
        self, name: Path | str, trust_remote_code: bool = False, embedding_rows: int | None = None
    ) -> None:
        if Path(name).is_dir() and not has_tokenizer(Path(name)):
            raise InputError(f"{name} has no tokenizer. Save one there with save_pretrained().")
        try:
            # With mistral_common installed, transformers would return its tokenizer, which has no template.
            self.inner = AutoTokenizer.from_pretrained(
                name, trust_remote_code=trust_remote_code, mistral_format=False
            )
        except (OSError, ValueError) as error:
            raise InputError(f'The tokenizer of "{name}" cannot be loaded: {error}') from None
        # A multimodal model may keep its template where only its processor looks.
        if self.inner.chat_template is None and (path := Path(name, "chat_template.json")).is_file():
            self.inner.chat_template = read_json(path).get("chat_template")
        self.pad_id = self.inner.pad_token_id or 0
        self.embedding_rows = embedding_rows or sys.maxsize
        special = {i: token.content for i, token in self.inner.added_tokens_decoder.items() if token.special}
        self._special_ids = set(special)
        self._escape = SpecialTokenEscaper(special.values())
        kept = marker_tokens(set(special.values()))
        markers = {token for token, text in special.items() if text in kept}
        question, after_answer = self._turn_markers()
        # A base model's EOS ends a document, and is not what its template puts after an answer.
        end_of_turn = [token for token in after_answer if token not in markers][:1]
        end_of_turn = [token for token in end_of_turn if token in self.inner.added_tokens_decoder]
        self.stop_ids = frozenset(
            {self.inner.eos_token_id, *configured_stop_ids(Path(name)), *end_of_turn} - {None}
        )
        named = (self.inner.bos_token_id, self.inner.pad_token_id, self.inner.unk_token_id)
        tags = answer_tags(special, {*named, *self.stop_ids, *question})
        self.escape_answer = SpecialTokenEscaper(special[token] for token in self._special_ids - tags)
        self.answer_tags = tags | markers
        self._hidden_ids = self._special_ids - self.answer_tags

    def _turn_markers(self) -> tuple[list[int], list[int]]:
        """Returns the ids of a templated question, and the ids that the template puts after an answer."""
        if self.inner.chat_template is not None:
            with suppress(TemplateError, TypeError, ValueError):  # it may insist on a system turn or on tools
                question, exchange = (
                    self.inner.apply_chat_template(chat, tokenize=False)
                    for chat in ([QUESTION], [QUESTION, ANSWER])
                )
                _, answer, after = exchange.rpartition(ANSWER["content"])
                return self.encode(question), self.encode(after.strip()) if answer else []
        return [], []

    def encode_chat(self, messages: list[Message], options: Mapping[str, Any]) -> tuple[list[int], str]:
        if self.inner.chat_template is None:
            text = "\n\n".join(message["content"] for message in messages)
            ids = self.inner.encode(text, split_special_tokens=True)
            # Some tokenizers close every text with EOS, but a prompt is to be continued.
            return (ids[:-1] if ids and ids[-1] == self.inner.eos_token_id else ids), text
        text = self.render(messages, options)
        return self.encode_rendered(text), unmarked(text)

    def render(self, messages: list[Message], options: Mapping[str, Any]) -> str:
        """Applies the chat template, leaving in the escape marks that `encode_rendered` needs."""
        # Special-token text in a message or a tool's description must stay text.
        guarded = {
            key: value if key == "chat_template" or key.endswith("_token") else self._escape(value)
            for key, value in {"add_generation_prompt": True, **options}.items()
        }
        # In an answer, a tag such as <think> is the model's own token.
        chat = [(self.escape_answer if m["role"] == "assistant" else self._escape)(m) for m in messages]
        try:
            with suppress(TypeError):  # DeepSeek's take a call's arguments only as JSON text
                return self.inner.apply_chat_template(chat, tokenize=False, **guarded)
            return self.inner.apply_chat_template(
                list(map(_with_json_calls, chat)), tokenize=False, **guarded
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the model's chat template refuses this conversation: {error}") from None

    def encode_rendered(self, text: str) -> list[int]:
        pieces = (
            self._encode_escaped(one) if BREAK in one else self.encode(one) for one in text.split(SPLIT)
        )
        return [token for piece in pieces for token in piece]

    def without_control_tokens(self, text: str) -> str:
        """Escapes, for `render`, the template's control tokens that are not marked as special."""
        return self._escape_control(unmarked(text))

    @cached_property
    def _escape_control(self) -> SpecialTokenEscaper:
        """Escapes tokens such as Qwen's and Granite's <tool_response>, and any that the embedding lacks."""
        template, rows = str(self.inner.chat_template), self.embedding_rows
        added = {i: one.content for i, one in self.inner.added_tokens_decoder.items() if not one.special}
        return SpecialTokenEscaper(
            (text for i, text in added.items() if i >= rows or (text.strip() and text in template)), SPLIT
        )

    def encode(self, text: str, **options: bool) -> list[int]:
        return self.inner.encode(text, add_special_tokens=False, verbose=False, **options)

    def encode_document(self, text: str) -> list[int]:
        """Encodes a plain text as in pretraining, with any BOS token, but leaves it open at its end."""
        ids, own = self.inner.encode(text, verbose=False), self.encode(text)
        start = self.inner.bos_token_id
        return [start, *own] if ids[:1] == [start] != own[:1] else own

    def _encode_escaped(self, text: str) -> list[int]:
        """Keeps the template's special tokens, and encodes each escaped stretch between them as text."""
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
        kept = [token for token in token_ids if token not in self._hidden_ids]
        return self.inner.decode(kept, clean_up_tokenization_spaces=False)


def _with_json_calls(message: Message) -> Message:
    def encoded(call: dict[str, Any]) -> dict[str, Any]:
        function = call.get("function", {})
        if not isinstance(arguments := function.get("arguments"), Mapping):
            return call
        return call | {"function": function | {"arguments": json.dumps(arguments, ensure_ascii=False)}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(encoded, calls))} if calls else message


def unmarked(text: str) -> str:
    return text.replace(BREAK, "").replace(SPLIT, "")


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(name)) for name in ("tokenizer*", "vocab.*", "*.model", "tekken.json"))


def configured_stop_ids(folder: Path) -> list[int]:
    """Returns the EOS ids in a folder's configs. Often a chat model's end-of-turn token is only there."""
    paths = [path for path in (folder / "config.json", folder / "generation_config.json") if path.exists()]
    return [token for path in paths for token in as_ids(read_json(path).get("eos_token_id"))]


def stop_token_id(token: int | str, tokenizer: ChatTokenizer, vocab_size: int) -> int:
    token_id = tokenizer.token_id(token) if isinstance(token, str) else token
    if token_id is None or not 0 <= token_id < vocab_size:
        raise InputError(f"sampling.stop_tokens: {token!r} is not one token of this model.")
    return token_id
