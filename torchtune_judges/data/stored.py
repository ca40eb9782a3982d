"""Data sets whose prompts come with answers: demonstrations, or labelled pairs."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from torchtune_judges.config.components import Options, PositiveCount, check_arguments
from torchtune_judges.data.dataset import PromptDataset, RunTokenizer, prompt_reading
from torchtune_judges.data.demonstrations import DemonstrationReader
from torchtune_judges.data.labelled_pairs import PairColumns, PairReader
from torchtune_judges.data.reading_rules import CURRENT_RULES
from torchtune_judges.data.sources import read_rows
from torchtune_judges.errors import InputError
from torchtune_judges.records import Message, Prompt

log = logging.getLogger(__name__)

Kind = Literal["demonstrations", "pairs"]
Source = Annotated[str, Field(description="a path or a hub id")]
Answers = tuple[list[Message], ...]  # one list of turns, or the chosen and the rejected one
ANSWERS = "stored answers"  # the column that carries them. A fingerprint stores this name.
MAX_NAMED_ROWS = 20


class Unusable(Exception):
    """A row that is left out. The message says what it is, as in "are empty"."""


class SkippedRows:
    """Counts the rows that are left out, by reason, and names the first of them."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._origins: dict[str, list[str]] = defaultdict(list)

    def add(self, reason: str, origin: str) -> None:
        self.counts[reason] += 1
        if self.counts[reason] <= MAX_NAMED_ROWS:
            self._origins[reason].append(origin)

    def describe(self) -> list[str]:
        sentences = []
        for reason, count in self.counts.items():
            more = f"; and {count - MAX_NAMED_ROWS:,} more" * (count > MAX_NAMED_ROWS)
            rows = "1 row" if count == 1 else f"{count:,} rows"
            sentences.append(f"Skipped {rows} ({reason}): {'; '.join(self._origins[reason])}{more}.")
        return sentences


@dataclass(frozen=True)
class StoredRow:
    prompt: Prompt
    answers: Answers


class StoredDataset(PromptDataset):
    """Gives prompts by index, like any data set, and each with its answers through `stored`."""

    kind: Kind
    max_tokens: int | None
    skipped: SkippedRows
    is_plain_text: bool  # whether an answer goes on from its prompt's text, without a chat template

    def stored(self, row: int) -> StoredRow:
        prompt = super().__getitem__(row)
        columns = dict(prompt.columns)
        answers = columns.pop(ANSWERS)
        return StoredRow(replace(prompt, columns=columns), answers)

    def __getitem__(self, row: int) -> Prompt:
        return self.stored(row).prompt

    def _encode(self, messages: list[Message], options: Mapping[str, Any]) -> tuple[list[int], str]:
        if not self.is_plain_text:
            return super()._encode(messages, options)
        text = "\n\n".join(message["content"] for message in messages)
        return self.tokenizer.encode_document(text), text  # type: ignore[attr-defined]

    def _size_of(self, columns: Mapping[str, Any]) -> int:
        return super()._size_of(columns) + len(str(columns[ANSWERS]))


@check_arguments
def pair_dataset(
    tokenizer: Any,
    source: Source,
    *,
    prompt_column: str | None = None,
    first_column: str | None = None,
    second_column: str | None = None,
    label_column: str | None = None,
    labels: list[int | str] | None = None,
    column_map: Options | None = None,
    max_tokens: PositiveCount | None = None,
    max_prompt_tokens: PositiveCount | None = None,
    template: str | None = None,
    system_prompt: str | None = None,
    examples: list[Any] | None = None,
    chat_template_kwargs: Options | None = None,
    rendered: bool | None = None,
    split: str = "train",
    name: str | None = None,
    revision: Any = None,
    data_dir: str | None = None,
    data_files: Any = None,
    required_columns: SkipValidation[Mapping[str, str] | None] = None,
) -> StoredDataset:
    """Reads labelled pairs, in any layout that `audit` reads. docs/configuration.md lists the keys."""
    columns = PairColumns(
        prompt_column=prompt_column,
        first_column=first_column,
        second_column=second_column,
        label_column=label_column,
        labels=labels or [],
    )
    reader = PairReader(columns, "dataset")

    def read(row: Any, origin: str) -> tuple[list[Message], Answers, Mapping[str, Any]]:
        pair = reader.read(row, origin)
        if pair.outcome != "pair":
            raise Unusable("neither side is preferred")
        if pair.answers[0] == pair.answers[1]:
            raise Unusable("the same on both sides")
        return pair.prompt, pair.answers, pair.columns

    hub_options = {"name": name, "revision": revision, "data_dir": data_dir, "data_files": data_files}
    rows = read_rows(source, reader.wanted, split, hub_options)
    prompts = _Prompts(template, system_prompt, examples, chat_template_kwargs, column_map, rendered)
    limits = max_tokens, max_prompt_tokens
    layout = _Layout("pairs", read, reader.holds_whole_texts)
    return _build(tokenizer, source, rows, layout, prompts, limits, required_columns)


@check_arguments
def demonstration_dataset(
    tokenizer: Any,
    source: Source,
    *,
    messages_column: str | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    labels: list[int | str] | None = None,
    column_map: Options | None = None,
    max_tokens: PositiveCount | None = None,
    max_prompt_tokens: PositiveCount | None = None,
    template: str | None = None,
    system_prompt: str | None = None,
    examples: list[Any] | None = None,
    chat_template_kwargs: Options | None = None,
    rendered: bool | None = None,
    split: str = "train",
    name: str | None = None,
    revision: Any = None,
    data_dir: str | None = None,
    data_files: Any = None,
    required_columns: SkipValidation[Mapping[str, str] | None] = None,
) -> StoredDataset:
    """Reads whole chats, prompts with completions, or plain texts. Of a pair, it takes the better side."""
    reader = DemonstrationReader(messages_column, prompt_column, completion_column, labels or [])

    def read(row: Any, origin: str) -> tuple[list[Message], Answers, Mapping[str, Any]]:
        if (shown := reader.read(row, origin)) is None:
            raise Unusable("not labelled as good")
        return shown.prompt, () if reader.holds_plain_text(row) else (shown.turns,), shown.columns

    hub_options = {"name": name, "revision": revision, "data_dir": data_dir, "data_files": data_files}
    rows = read_rows(source, reader.wanted, split, hub_options)
    prompts = _Prompts(template, system_prompt, examples, chat_template_kwargs, column_map, rendered)
    limits = max_tokens, max_prompt_tokens
    layout = _Layout("demonstrations", read, reader.holds_plain_text)
    return _build(tokenizer, source, rows, layout, prompts, limits, required_columns)


@dataclass(frozen=True)
class _Layout:
    kind: Kind
    read: Callable[[Any, str], tuple[list[Message], Answers, Mapping[str, Any]]]
    holds_plain_text: Callable[[Any], bool]


@dataclass(frozen=True)
class _Prompts:
    """The keys that `prompt_dataset` has too."""

    template: str | None
    system_prompt: str | None
    examples: list[Any] | None
    chat_template_kwargs: Options | None
    column_map: Options | None
    rendered: bool | None


def _build(
    tokenizer: Any,
    source: str,
    rows: Iterator[tuple[str, Any]],
    layout: _Layout,
    prompts: _Prompts,
    limits: tuple[int | None, int | None],
    required_columns: Mapping[str, str] | None,
) -> StoredDataset:
    tokenizer, skipped = RunTokenizer.of(tokenizer), SkippedRows()
    if not hasattr(tokenizer, "encode_document"):
        raise InputError("stored answers need the model's own tokenizer. Remove the `tokenizer` block.")
    rows = (one for one in rows if one[1] or skipped.add("empty", one[0]))  # type: ignore[func-returns-value]
    first = list(islice(rows, 1))
    is_plain_text = any(_at(origin, layout.holds_plain_text, row) for origin, row in first)

    reader, preamble = prompt_reading(tokenizer, CURRENT_RULES, required_columns, **vars(prompts))
    if is_plain_text:
        reader.cue = None
    entries = _entries(chain(first, rows), layout, is_plain_text, skipped)
    dataset = StoredDataset(entries, reader, tokenizer, preamble, limits[1], bool(prompts.rendered))
    dataset.kind, dataset.max_tokens, dataset.skipped = layout.kind, limits[0], skipped
    dataset.is_plain_text = is_plain_text and not prompts.rendered
    if not len(dataset):
        raise InputError(" ".join([f"{source} holds no {layout.kind} to train on.", *skipped.describe()]))
    return dataset


def _entries(
    rows: Iterable[tuple[str, Any]], layout: _Layout, is_plain_text: bool, skipped: SkippedRows
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields rows in the layout of prompts, with their answers in a column."""
    for origin, row in rows:
        try:
            prompt, answers, columns = _at(origin, layout.read, row, origin)
            if not prompt or not all(map(_says_something, answers)):
                raise Unusable("empty")
        except Unusable as reason:
            skipped.add(str(reason), origin)
            continue
        if layout.holds_plain_text(row) != is_plain_text:
            raise InputError(f"{origin}: the rows mix plain texts and chats. Keep them in separate files.")
        _at(origin, _check_encodable, answers)
        content = prompt[0]["content"] if len(prompt) == 1 else prompt
        yield origin, {**columns, "prompt": content, ANSWERS: answers}


def _at(origin: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def _says_something(turns: list[Message]) -> bool:
    own = [turn for turn in turns if turn["role"] == "assistant"]
    return bool(own) and all(turn["content"].strip() or turn.get("tool_calls") for turn in own)


def _check_encodable(answers: Answers) -> None:
    try:
        "".join(turn["content"] for turns in answers for turn in turns).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"an answer holds {error.object[error.start]!r}, a lone surrogate.") from None
