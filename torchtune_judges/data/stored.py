"""Data sets whose prompts come with answers: demonstrations, or labelled pairs."""

import hashlib
import logging
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from typing import Any, Literal

from pydantic import Field, StrictInt

from torchtune_judges.columns import placeholders
from torchtune_judges.config.components import Block
from torchtune_judges.config.loading import parse_block
from torchtune_judges.config.settings import Settings
from torchtune_judges.data.dataset import PromptDataset, RunTokenizer, prompt_reading
from torchtune_judges.data.demonstrations import DemonstrationReader
from torchtune_judges.data.labelled_pairs import PairColumns, PairReader
from torchtune_judges.data.reading_rules import CURRENT_RULES
from torchtune_judges.data.rows import ColumnMapper, RowReader
from torchtune_judges.data.sources import read_rows
from torchtune_judges.errors import InputError
from torchtune_judges.records import Message, Prompt

log = logging.getLogger(__name__)

Kind = Literal["demonstrations", "pairs"]
Answers = tuple[list[Message], ...]  # one list of turns, or the chosen and the rejected one
Parsed = tuple[list[Message], Answers, Mapping[str, Any]]  # a row's prompt, answers and other columns
ANSWERS = "stored answers"  # the column that carries them. A fingerprint stores this name.
MAX_NAMED_ROWS = 20
# `column_map` renames these before a row's layout is told.
LAYOUT_COLUMNS = ("prompt", "chosen", "rejected", "completion", "messages", "text", "label", "system")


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
            more = f" and {count - MAX_NAMED_ROWS:,} more" * (count > MAX_NAMED_ROWS)
            rows = "1 row" if count == 1 else f"{count:,} rows"
            by_file = groupby(
                (origin.rpartition(", row ") for origin in self._origins[reason]), itemgetter(0)
            )
            named = "; ".join(f"{file}, row {', '.join(one[2] for one in own)}" for file, own in by_file)
            sentences.append(f"Skipped {rows} ({reason}): {named}{more}.")
        return sentences


@dataclass(frozen=True)
class StoredRow:
    prompt: Prompt
    answers: Answers


class StoredDataset(PromptDataset):
    """Gives prompts by index, like any data set, and each with its answers through `stored`."""

    kind: Kind
    max_tokens: int | None
    openings: array  # a hash of each row's first question, which the rows of one conversation share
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
    label_column: str | None = None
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


class DemonstrationKeys(StoredKeys):
    messages_column: str | None = None
    completion_column: str | None = None


def pair_dataset(
    tokenizer: Any, source: str, required_columns: Mapping[str, str] | None = None, **keys: Any
) -> StoredDataset:
    """Reads labelled pairs, in any layout that `audit` reads. It takes the `PairKeys`."""
    cfg = parse_block({"source": source, **keys}, PairKeys)
    reader = _pair_reader(cfg)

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
    reader = DemonstrationReader(_pair_reader(cfg), cfg.messages_column, cfg.completion_column)

    def read(row: Any, origin: str) -> Parsed:
        if (shown := reader.read(row, origin)) is None:
            raise Unusable("not labelled as good")
        return shown.prompt, () if shown.turns is None else (shown.turns,), shown.columns

    layout = _Layout("demonstrations", reader.wanted, read, reader.holds_plain_text)
    return _build(tokenizer, cfg, layout, required_columns)


def _pair_reader(cfg: StoredKeys) -> PairReader:
    named = cfg.model_dump(include=PairColumns.model_fields.keys() - {"column_map"})
    reader = PairReader(PairColumns(**named), "dataset")
    reader.joins_input &= "input" not in placeholders(cfg.template or "")
    return reader


@dataclass(frozen=True)
class _Layout:
    kind: Kind
    wanted: list[str]  # the columns by which a file's header is found
    read: Callable[[Any, str], Parsed]
    holds_plain_text: Callable[[Any], bool]


def _build(
    tokenizer: Any, cfg: StoredKeys, layout: _Layout, needs: Mapping[str, str] | None
) -> StoredDataset:
    tokenizer = RunTokenizer.of(tokenizer)
    if not hasattr(tokenizer, "encode_document"):
        raise InputError("stored answers need the model's own tokenizer. Remove the `tokenizer` block.")
    others = {name: stored for name, stored in (cfg.column_map or {}).items() if name not in LAYOUT_COLUMNS}
    prompts = cfg.template, cfg.system_prompt, cfg.examples, cfg.chat_template_kwargs, others, cfg.rendered
    reader, preamble = prompt_reading(tokenizer, CURRENT_RULES, needs, *prompts)
    rows = _PromptRows(cfg, layout, reader)
    dataset = StoredDataset(rows, reader, tokenizer, preamble, cfg.max_prompt_tokens, bool(cfg.rendered))
    dataset.kind, dataset.max_tokens, dataset.openings = layout.kind, cfg.max_tokens, rows.openings
    dataset.is_plain_text = bool(rows.is_plain_text) and not cfg.rendered
    if not len(dataset):
        raise InputError(
            " ".join([f"{cfg.source} holds no {layout.kind} to train on.", *rows.skipped.describe()])
        )
    for sentence in rows.skipped.describe():
        log.warning(sentence)
    if rows.unused:
        log.info(f"The model is not shown these columns of {cfg.source}: {', '.join(rows.unused)}.")
    return dataset


class _PromptRows:
    """Yields the usable rows in the layout of prompts, with their answers in a column."""

    def __init__(self, cfg: StoredKeys, layout: _Layout, reader: RowReader) -> None:
        self.cfg, self.layout, self.reader = cfg, layout, reader
        self.renamed = {k: v for k, v in (cfg.column_map or {}).items() if k in LAYOUT_COLUMNS}
        self.mapper = ColumnMapper(dict.fromkeys(self.renamed, "dataset.column_map"), self.renamed)
        self.skipped = SkippedRows()
        self.openings = array("q")
        self.is_plain_text: bool | None = None  # as the first usable row decides
        self.unused: list[str] = []

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        cfg, wanted = self.cfg, [*self.layout.wanted, *self.renamed.values()]
        hub_options = cfg.model_dump(include={"name", "revision", "data_dir", "data_files"})
        for origin, row in read_rows(cfg.source, wanted, cfg.split, hub_options):
            try:
                yield origin, self._converted(row, origin)
            except Unusable as reason:
                self.skipped.add(str(reason), origin)
            except InputError as error:
                raise InputError(f"{origin}: {error}") from None

    def _converted(self, row: Any, origin: str) -> dict[str, Any]:
        if not row:
            raise Unusable("empty")
        row = self.mapper(row) if self.renamed and isinstance(row, dict) else row
        prompt, answers, columns = self.layout.read(row, origin)
        if not prompt or not all(map(_says_something, answers)):
            raise Unusable("empty")
        if prompt[-1]["role"] == "assistant":
            raise Unusable("the prompt ends in the assistant's words, which belong in the answer")
        _check_encodable(answers)
        is_plain_text = self.layout.holds_plain_text(row)
        if self.is_plain_text is None:
            self._note_first(prompt, answers, columns, is_plain_text)
        elif is_plain_text != self.is_plain_text:
            raise InputError("the rows mix plain texts and chats. Keep them in separate files.")
        self.openings.frombytes(_opening(prompt, is_plain_text and bool(answers)))
        # The template and the judge may name a column that has become the prompt or an answer.
        wanted = {name: row[name] for name in self.reader.wanted if name in row}
        return {
            **wanted,
            **columns,
            "prompt": prompt[0]["content"] if len(prompt) == 1 else prompt,
            ANSWERS: answers,
        }

    def _note_first(
        self, prompt: list[Message], answers: Answers, columns: Mapping[str, Any], is_plain_text: bool
    ) -> None:
        self.is_plain_text = is_plain_text
        if is_plain_text:  # it may hold chat markup of its own
            self.reader.cue = None
        shown = "\n".join(turn["content"] for turns in (prompt, *answers) for turn in turns)
        texts = {
            name: cell for name, cell in columns.items() if isinstance(cell, str) and " " in cell.strip()
        }
        self.unused = [
            name for name, cell in texts.items() if cell not in shown and name not in self.reader.wanted
        ]


def _opening(prompt: list[Message], is_shared_start: bool) -> bytes:
    """Hashes the first question. Two texts' shared start may run on into their answers."""
    text = next((turn["content"] for turn in prompt if turn["role"] == "user"), "").strip()
    text = re.split(r"[.?!\n]", text)[0] if is_shared_start else text
    return hashlib.blake2b(" ".join(text.split()).encode(errors="replace"), digest_size=8).digest()


def _says_something(turns: list[Message]) -> bool:
    own = [turn for turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0]
    return bool(own) and all(turn["content"].strip() or turn.get("tool_calls") for turn in own)


def _check_encodable(answers: Answers) -> None:
    try:
        "".join(turn["content"] for turns in answers for turn in turns).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"an answer holds {error.object[error.start]!r}, a lone surrogate.") from None
