"""Turns the rows of a file into prompts with their columns."""

import hashlib
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from torchtune_judges.columns import (
    RequiredColumns,
    checked_depth,
    dig,
    look_up,
    placeholders,
)
from torchtune_judges.data.arrow import without_padding
from torchtune_judges.data.conversation import apply_template, is_blank, read_prompt, template_options
from torchtune_judges.data.reading_rules import ReadingRules
from torchtune_judges.data.separation import row_keys
from torchtune_judges.errors import InputError
from torchtune_judges.records import Message

# Origin, prompt (empty if the row has none), other columns.
Entry = tuple[str, str | list[Message], dict[str, Any]]

MEDIA_COLUMN = re.compile(r"(image|img|video|audio)s?([_ -](\d+|urls?|paths?))?", re.IGNORECASE)
MEDIA_TEXT = re.compile(
    r"^(data:|https?://)|^[\w+/=]{200}|'bytes'|\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac)\b", re.I
)


def fold(name: str) -> str:
    """Normalizes a column's name for case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


class ColumnMapper:
    """Renames a row's columns to the names in `needs`, which maps each to whoever needs it.

    A stored name such as `reward_model.ground_truth` may reach into a column.
    """

    def __init__(
        self, needs: Mapping[str, str], column_map: Mapping[str, str], section: str = "dataset"
    ) -> None:
        # A template that does not use {prompt} needs no prompt column.
        self.needs = {name: f"{section}.column_map" for name in column_map if name != "prompt"} | dict(needs)
        self.stored_names = {name: column_map.get(name, name) for name in self.needs}
        self._mapped = {name for name, stored in column_map.items() if name != stored}
        self._section = section
        self._header: tuple[str, ...] | None = None
        self._sources: dict[str, str] = {}
        self._paths: dict[str, list[str]] = {}

    def __call__(self, row: Mapping[str, Any]) -> dict[str, Any]:
        if (header := tuple(row)) != self._header:
            self._sources, self._header = self._match(header), header
        columns = {name: row[source] for name, source in self._sources.items()}
        return columns | {
            name: dig(columns[name], self._sources[name], path) for name, path in self._paths.items()
        }

    def _match(self, header: tuple[str, ...]) -> dict[str, str]:
        found, self._paths = {}, {}
        for name, stored in self.stored_names.items():
            matches = _spellings(stored, header)
            if not matches and "." in stored:
                column, *self._paths[name] = stored.split(".")
                matches = _spellings(column, header)
            if not matches:
                key = "prompt_column" if name == "prompt" else f"column_map.{name}"
                raise InputError(
                    f'no column "{stored}", which {self.needs[name]} needs. Columns: {", ".join(header)}. '
                    f"Set {self._section}.{key}."
                )
            if len(matches) > 1:
                raise InputError(f'the columns {matches} could each be "{stored}". Rename all but one.')
            found[name] = matches[0]
        # A mapped column stays under its own name too; one that differs only in spelling does not.
        respelled = {column for name, column in found.items() if name not in self._mapped}
        return {column.strip(): column for column in header if column not in respelled} | found


def _spellings(name: str, header: tuple[str, ...]) -> list[str]:
    return [name] if name in header else [column for column in header if fold(column) == fold(name)]


def _is_media(cell: Any) -> bool:
    """Returns whether a cell holds media. Other text, such as a container image's name, does not count."""
    if isinstance(cell, list | dict):
        return any(map(_is_media, cell.values() if isinstance(cell, dict) else cell))
    return (
        bool(MEDIA_TEXT.search(cell)) if isinstance(cell, str) else not isinstance(cell, int | float | None)
    )


@dataclass
class RowReader:
    mapper: ColumnMapper
    template: str
    chat_template_kwargs: Mapping[str, Any]
    rules: ReadingRules
    cue: str | None  # the chat template's text after a question; a prompt that contains it is refused
    needs: RequiredColumns | None = None  # for requirements that depend on the row
    row_keys: IO[bytes] = field(default_factory=tempfile.TemporaryFile)  # see `separation`
    _hashes: dict[str, Any] = field(default_factory=lambda: defaultdict(hashlib.sha256))

    def __post_init__(self) -> None:
        self._pattern = self.rules.placeholder
        self._names = placeholders(self.template, self._pattern)
        stored = self.mapper.stored_names
        self._by_stored_name = sorted(
            set(self._names), key=lambda name: (fold(stored.get(name) or name), name)
        )

    @property
    def wanted(self) -> list[str]:
        """The stored names of the columns that it needs."""
        return [*self.mapper.stored_names.values(), *(name for name in self._names if "." in name)]

    def entries(self, rows: Iterable[tuple[str, Any]]) -> Iterator[Entry]:
        count = 0
        for origin, row in rows:
            if not row or (isinstance(row, str) and is_blank(row)):
                yield origin, "", {}
                continue
            if not isinstance(row, dict):
                row = {self.mapper.stored_names.get("prompt", "prompt"): row}
            try:
                columns = self.mapper(checked_depth(row))
                prompt, inputs = self._prompt(columns)
                self._check_no_media(columns)
                if prompt and self.needs and (self.needs.routes or self.needs.checks):
                    self.needs.check(columns)
            except InputError as error:
                raise InputError(f"{origin}: {error}") from None
            if prompt:
                count += 1
                others = {name: value for name, value in columns.items() if name not in self._names}
                self.row_keys.write(row_keys(row, inputs, prompt, others))
                for name, value in row.items():
                    self._hashes[name].update(f"{count} {value!r}".encode())
                if "tools" in columns and self.rules.reads_template_options:
                    columns["tools"] = without_padding(columns["tools"])
            yield origin, prompt, columns

    @property
    def column_digests(self) -> dict[str, str]:
        """A digest of each column as stored, so that it does not depend on which ones a judge needs."""
        return {fold(name): digest.hexdigest()[:16] for name, digest in self._hashes.items()}

    def _prompt(self, columns: dict[str, Any]) -> tuple[str | list[Message], list[Any]]:
        """Returns the prompt and the cells that it is made of. It pops the prompt's cell from `columns`."""
        prompt: str | list[Message] = ""
        if "prompt" in self._names:
            options = {}
            if self.rules.reads_template_options:
                options = {**self.chat_template_kwargs, **template_options(columns)}
            prompt = read_prompt(
                columns.pop("prompt"), bool(options.get("continue_final_message")), self.rules
            )
            if not prompt:
                return "", []
        elif all(map(is_blank, self._values(columns, self._names))):
            return "", []
        inputs: list[Any] = [prompt]
        if self.template != "{prompt}":
            cells = columns | {"prompt": prompt}
            prompt = apply_template(self.template, columns, prompt, self._pattern)
            inputs = self._values(cells, self._by_stored_name)
        if self.cue and isinstance(prompt, str) and self.cue in prompt and prompt.lstrip()[0] in "<[":
            raise InputError(
                "the prompt looks as if the chat template had been applied to it already. Set "
                "dataset.rendered=true to take prompts as they are, or dataset.rendered=false to treat this "
                "one as a user's text."
            )
        return prompt, inputs

    def _check_no_media(self, columns: Mapping[str, Any]) -> None:
        """Refuses a media column, since the model would be trained on questions about what it never sees."""
        for name in columns:
            if MEDIA_COLUMN.fullmatch(name) and name not in self.mapper.needs and _is_media(columns[name]):
                raise InputError(
                    f'the column "{name}" holds media, but the model gets only text. Remove it, or set '
                    f"dataset.column_map.{name}={name} to train without it and pass it to the judge alone."
                )

    def _values(self, columns: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
        known = [name for name in names if name in columns or name.partition(".")[0] in columns]
        if not known:
            raise InputError(
                f'no column "{self._names[0]}", which dataset.template needs. Columns: {", ".join(columns)}.'
            )
        return [look_up(name, columns) for name in known]
