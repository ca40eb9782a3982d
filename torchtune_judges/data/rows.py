"""From the rows of a file to prompts with their columns."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchtune_judges.data.columns import ColumnMapper, fold
from torchtune_judges.data.conversation import apply_template, is_blank, read_prompt, template_options
from torchtune_judges.errors import InputError
from torchtune_judges.needs import Needs
from torchtune_judges.nested import checked_depth
from torchtune_judges.records import Message
from torchtune_judges.templates import OLD_PLACEHOLDER, PLACEHOLDER, look_up, placeholders

# Origin, prompt (empty if the row has none), other columns.
Entry = tuple[str, str | list[Message], dict[str, Any]]


def placeholder_pattern(old_rules: bool) -> re.Pattern[str]:
    return OLD_PLACEHOLDER if old_rules else PLACEHOLDER


@dataclass
class RowReader:
    mapper: ColumnMapper
    template: str
    chat_template_kwargs: Mapping[str, Any]
    old_rules: bool
    cue: str | None  # what the chat template puts after a question, if a prompt that holds it is refused
    needs: Needs | None = None  # for those that depend on the row
    _hashes: dict[str, Any] = field(default_factory=lambda: defaultdict(hashlib.sha256))

    def __post_init__(self) -> None:
        self._pattern = placeholder_pattern(self.old_rules)
        self._names = placeholders(self.template, self._pattern)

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
                prompt = self._prompt(columns)
                if prompt and self.needs and self.needs.routes:
                    self.needs.check(columns)
            except InputError as error:
                raise InputError(f"{origin}: {error}") from None
            if prompt:
                count += 1
                for name, value in row.items():
                    self._hashes[name].update(f"{count} {value!r}".encode())
            yield origin, prompt, columns

    @property
    def column_digests(self) -> dict[str, str]:
        """Of the columns as they are stored, so whichever of them a judge needs."""
        return {fold(name): digest.hexdigest()[:16] for name, digest in self._hashes.items()}

    def _prompt(self, columns: dict[str, Any]) -> str | list[Message]:
        """Takes the prompt's own cell out of `columns`."""
        prompt: str | list[Message] = ""
        if "prompt" in self._names:
            options = {} if self.old_rules else {**self.chat_template_kwargs, **template_options(columns)}
            prompt = read_prompt(
                columns.pop("prompt"), bool(options.get("continue_final_message")), self.old_rules
            )
            if not prompt:
                return ""
        elif all(map(is_blank, self._values(columns))):
            return ""
        if self.template != "{prompt}":
            prompt = apply_template(self.template, columns, prompt, self._pattern)
        if self.cue and isinstance(prompt, str) and self.cue in prompt and prompt.lstrip()[0] in "<[":
            raise InputError(
                "the prompt looks as if the chat template had been applied to it already. Set "
                "dataset.rendered=true to take prompts as they are, or dataset.rendered=false to treat this "
                "one as a user's text."
            )
        return prompt

    def _values(self, columns: Mapping[str, Any]) -> list[Any]:
        known = [name for name in self._names if name in columns or name.partition(".")[0] in columns]
        if not known:
            raise InputError(
                f'no column "{self._names[0]}", which dataset.template needs. Columns: {", ".join(columns)}.'
            )
        return [look_up(name, columns) for name in known]
