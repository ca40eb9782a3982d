"""A data set of prompts: checked in one pass, kept in a temporary file, and tokenized on demand."""

import hashlib
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torchtune_judges.data.columns import ColumnMapper
from torchtune_judges.data.conversation import (
    apply_template,
    is_blank,
    read_messages,
    read_prompt,
)
from torchtune_judges.data.readers import MAX_ROW_CHARACTERS, too_long
from torchtune_judges.data.sources import read_rows
from torchtune_judges.errors import InputError
from torchtune_judges.records import Message, Prompt
from torchtune_judges.templates import template_columns

if TYPE_CHECKING:
    from torchtune_judges.models import ChatTokenizer

# Origin, prompt (empty if the row has none), other columns.
Entry = tuple[str, str | list[Message], dict[str, Any]]


class PromptDataset:
    """Prompts by index, at 16 bytes of memory a row."""

    def __init__(
        self,
        entries: Iterable[Entry],
        tokenizer: "ChatTokenizer",
        preamble: list[Message],
        chat_template_kwargs: Mapping[str, Any],
        max_prompt_tokens: int | None,
    ) -> None:
        self.tokenizer = tokenizer
        self.preamble = preamble
        self.chat_template_kwargs = chat_template_kwargs
        self.max_prompt_tokens = max_prompt_tokens
        self.num_empty = 0
        self.prompt_hashes = array("q")  # equal for equal prompts
        self._offsets = array("q", [0])
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        digest = hashlib.sha256()
        for origin, content, columns in entries:
            if not content:
                self.num_empty += 1
                continue
            prompt, others = _encoded(content, origin), repr(columns).encode()
            if len(prompt) + len(others) > MAX_ROW_CHARACTERS < len(str(content)) + len(str(columns)):
                raise too_long(origin)
            digest.update(prompt + others)
            self.prompt_hashes.frombytes(hashlib.blake2b(prompt, digest_size=8).digest())
            self._offsets.append(
                self._offsets[-1] + self._file.write(pickle.dumps((origin, content, columns)))
            )
        self._file.flush()
        self.fingerprint = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return len(self.prompt_hashes)

    def __getitem__(self, row: int) -> Prompt:
        row = range(len(self))[row]
        start, end = self._offsets[row], self._offsets[row + 1]
        origin, content, columns = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        own = [{"role": "user", "content": content}] if isinstance(content, str) else content
        # A row's own system prompt takes the place of the config's.
        system = [own[0]] if own[0]["role"] == "system" else []
        preamble = [message for message in self.preamble if not (system and message["role"] == "system")]
        messages = system + preamble + own[len(system) :]
        try:
            token_ids, rendered = self.tokenizer.encode_chat(messages, self.chat_template_kwargs)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
        return Prompt(content, messages, columns, token_ids, rendered, row, origin)


def _encoded(content: str | list[Message], origin: str) -> bytes:
    text = (
        content if isinstance(content, str) else "\0".join(m["role"] + "\0" + m["content"] for m in content)
    )
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{origin}: the prompt holds {text[error.start]!r}, half of a character.") from None


def prompt_dataset(
    tokenizer: "ChatTokenizer",
    source: str,
    *,
    prompt_column: str = "prompt",
    template: str | None = None,
    system_prompt: str | None = None,
    examples: list[Message] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    column_map: Mapping[str, str] | None = None,
    max_prompt_tokens: int | None = None,
    split: str = "train",
    name: str | None = None,
    revision: str | None = None,
    data_dir: str | None = None,
    data_files: Any = None,
    required_columns: Mapping[str, str] | None = None,
) -> PromptDataset:
    """Prompts from a file, a folder or a hub data set. docs/data.md describes each argument.

    `required_columns` comes from the judge: it maps each column that a row must have to whoever needs it.
    """
    for key, value, kind, expected in [
        ("source", source, str, "a path or a hub id"),
        ("prompt_column", prompt_column, str, "a column's name"),
        ("template", template, str | None, 'text, in quotes if it starts with "{"'),
        ("system_prompt", system_prompt, str | None, "text"),
        ("examples", examples, list | None, "a list of messages"),
        ("chat_template_kwargs", chat_template_kwargs, Mapping | None, "a block of keys"),
        ("column_map", column_map, Mapping | None, "a block such as {solution: answer}"),
        ("max_prompt_tokens", max_prompt_tokens, int | None, "a whole number"),
    ]:
        if not isinstance(value, kind):
            raise InputError(f"{key} must be {expected}, got {value!r}.")

    template = "{prompt}" if template is None else template
    fields = template_columns(template)
    if not fields:
        raise InputError(f"template names no column, so all prompts would be equal: {template!r}.")
    needs = {field: "the run" if field == "prompt" else "dataset.template" for field in fields}
    mapper = ColumnMapper(
        {**(required_columns or {}), **needs}, {"prompt": prompt_column, **(column_map or {})}
    )
    hub_options = {"name": name, "revision": revision, "data_dir": data_dir, "data_files": data_files}
    rows = read_rows(source, mapper.stored_names.values(), split, hub_options)

    preamble = [{"role": "system", "content": system_prompt}] if system_prompt else []
    preamble += read_messages(examples or [])
    entries = _entries(rows, mapper, template)
    dataset = PromptDataset(entries, tokenizer, preamble, chat_template_kwargs or {}, max_prompt_tokens)
    if not len(dataset):
        raise InputError(f"{source} holds no prompt ({dataset.num_empty} empty rows).")
    return dataset


def _entries(rows: Iterable[tuple[str, Any]], mapper: ColumnMapper, template: str) -> Iterator[Entry]:
    fields = template_columns(template)
    for origin, row in rows:
        try:
            if not row or (isinstance(row, str) and is_blank(row)):
                yield origin, "", {}
                continue
            columns = mapper(
                row if isinstance(row, dict) else {mapper.stored_names.get("prompt", "prompt"): row}
            )
            prompt = read_prompt(columns.pop("prompt")) if "prompt" in fields else ""
            if prompt or ("prompt" not in fields and not all(is_blank(columns[field]) for field in fields)):
                prompt = prompt if template == "{prompt}" else apply_template(template, columns, prompt)
            yield origin, prompt, columns
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
