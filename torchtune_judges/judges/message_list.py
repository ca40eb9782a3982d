"""Notices a reward that takes a completion for text, when it is given a list of messages."""

from collections.abc import Iterator
from typing import Any

HINT = (
    "It seems to take each completion for text, but gets a list with one message. Set `format: trl` beside "
    'its fn to get text where the prompt is text, as in TRL, or read completion[0]["content"].'
)


class MessageList(list[Any]):
    """`"+" in completion` and `len(completion)` work on a list too, and silently mean something else."""

    was_opened = False
    was_used_as_text = False

    @property
    def is_mistaken_for_text(self) -> bool:
        return self.was_used_as_text and not self.was_opened

    def __getitem__(self, index: Any) -> Any:
        self.was_opened = True
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        self.was_opened = True
        return super().__iter__()

    def __len__(self) -> int:
        self.was_used_as_text = True
        return super().__len__()

    def __contains__(self, item: Any) -> bool:
        self.was_used_as_text |= isinstance(item, str)
        return super().__contains__(item)

    def __eq__(self, other: object) -> bool:
        self.was_used_as_text |= isinstance(other, str)
        return super().__eq__(other)

    def count(self, item: Any) -> int:
        self.was_used_as_text |= isinstance(item, str)
        return super().count(item)
