"""Data sets whose prompts come with answers: demonstrations, or labelled pairs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Literal

from pydantic import Field, StrictInt

from torchtune_judges.config.components import Block
from torchtune_judges.config.loading import parse_block
from torchtune_judges.config.settings import Settings
from torchtune_judges.data.dataset import PromptDataset, RunTokenizer, prompt_reading
from torchtune_judges.data.demonstrations import DemonstrationReader
from torchtune_judges.data.labelled_pairs import PairColumns, PairReader
from torchtune_judges.data.reading_rules import CURRENT_RULES
from torchtune_judges.data.sources import read_rows
from torchtune_judges.errors import InputError
from torchtune_judges.records import Message, Prompt

Kind = Literal["demonstrations", "pairs"]
Answers = tuple[list[Message], ...]  # one list of turns, or the chosen and the rejected one
Parsed = tuple[list[Message], Answers, Mapping[str, Any]]  # a row's prompt, answers and other columns
ANSWERS = "stored answers"  # the column that carries them. A fingerprint stores this name.
MAX_NAMED_ROWS = 20


class Unusable(Exception):
    """A row that is left out. The message gives the reason, such as "empty"."""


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


class StoredKeys(Settings):
    """The keys that both kinds take. docs/configuration.md says what they do."""

    source: str
    prompt_column: str | None = None
    labels: list[StrictInt | str] = Field(default_factory=list)
    column_map: dict[str, str] | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_prompt_tokens: int | None = Field(default=None, ge=1)
    template: str | None = None
    system_prompt: str | None = None
    examples: list[Any] | None = None
    chat_template_kwargs: Block | None = None
    rendered: bool | None = None
    split: str = "train"
    name: str | None = None
    revision: Any = None
    data_dir: str | None = None
    data_files: Any = None


class PairKeys(StoredKeys):
    first_column: str | None = None
    second_column: str | None = None
    label_column: str | None = None


class DemonstrationKeys(StoredKeys):
    messages_column: str | None = None
    completion_column: str | None = None


def pair_dataset(
    tokenizer: Any, source: str, required_columns: Mapping[str, str] | None = None, **keys: Any
) -> StoredDataset:
    """Reads labelled pairs, in any layout that `audit` reads. It takes the `PairKeys`."""
    cfg = parse_block({"source": source, **keys}, PairKeys)
    named = cfg.model_dump(include=PairColumns.model_fields.keys() - {"column_map"})
    reader = PairReader(PairColumns(**named), "dataset")

    def read(row: Any, origin: str) -> Parsed:
        pair = reader.read(row, origin)
        if pair.outcome != "pair":
            raise Unusable("neither side is preferred")
        if pair.answers[0] == pair.answers[1]:
            raise Unusable("the same on both sides")
        return pair.prompt, pair.answers, pair.columns

    return _build(
        tokenizer, cfg, _Layout("pairs", reader.wanted, read, reader.holds_whole_texts), required_columns
    )


def demonstration_dataset(
    tokenizer: Any, source: str, required_columns: Mapping[str, str] | None = None, **keys: Any
) -> StoredDataset:
    """Reads chats, prompts with completions, plain texts or pairs' better sides. See `DemonstrationKeys`."""
    cfg = parse_block({"source": source, **keys}, DemonstrationKeys)
    reader = DemonstrationReader(cfg.messages_column, cfg.prompt_column, cfg.completion_column, cfg.labels)

    def read(row: Any, origin: str) -> Parsed:
        if (shown := reader.read(row, origin)) is None:
            raise Unusable("not labelled as good")
        return shown.prompt, () if shown.turns is None else (shown.turns,), shown.columns

    layout = _Layout("demonstrations", reader.wanted, read, reader.holds_plain_text)
    return _build(tokenizer, cfg, layout, required_columns)


@dataclass(frozen=True)
class _Layout:
    kind: Kind
    wanted: list[str]  # the columns by which a file's header is found
    read: Callable[[Any, str], Parsed]
    holds_plain_text: Callable[[Any], bool]


def _build(
    tokenizer: Any, cfg: StoredKeys, layout: _Layout, needs: Mapping[str, str] | None
) -> StoredDataset:
    tokenizer, skipped = RunTokenizer.of(tokenizer), SkippedRows()
    if not hasattr(tokenizer, "encode_document"):
        raise InputError("stored answers need the model's own tokenizer. Remove the `tokenizer` block.")
    hub_options = cfg.model_dump(include={"name", "revision", "data_dir", "data_files"})
    rows = _filled(read_rows(cfg.source, layout.wanted, cfg.split, hub_options), skipped)
    first = list(islice(rows, 1))
    is_plain_text = any(_at(origin, layout.holds_plain_text, row) for origin, row in first)

    prompts = cfg.template, cfg.system_prompt, cfg.examples, cfg.chat_template_kwargs, cfg.column_map
    # A plain text may hold chat markup of its own.
    rendered = False if is_plain_text else cfg.rendered
    reader, preamble = prompt_reading(tokenizer, CURRENT_RULES, needs, *prompts, rendered)
    entries = _entries(chain(first, rows), layout, is_plain_text, skipped)
    dataset = StoredDataset(entries, reader, tokenizer, preamble, cfg.max_prompt_tokens, bool(cfg.rendered))
    dataset.kind, dataset.max_tokens, dataset.skipped = layout.kind, cfg.max_tokens, skipped
    dataset.is_plain_text = is_plain_text and not cfg.rendered
    if not len(dataset):
        raise InputError(" ".join([f"{cfg.source} holds no {layout.kind} to train on.", *skipped.describe()]))
    return dataset


def _filled(rows: Iterable[tuple[str, Any]], skipped: SkippedRows) -> Iterator[tuple[str, Any]]:
    for origin, row in rows:
        if row:
            yield origin, row
        else:
            skipped.add("empty", origin)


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
