"""Finds the columns that a config names among those that a file has."""

import re
from collections.abc import Mapping
from typing import Any

from torchtune_judges.errors import InputError
from torchtune_judges.nested import dig


def fold(name: str) -> str:
    """A column's name, without regard to case and spacing."""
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
