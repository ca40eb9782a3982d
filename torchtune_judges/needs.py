"""The columns that a judge needs of a row. Where prompts are routed, they depend on the row."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torchtune_judges.errors import InputError, suggest

PART_COLUMN = "dataset"  # where a mixture puts the name of a row's part


@dataclass(frozen=True)
class Route:
    """The value in one column chooses among several judges, or other things of one `kind`."""

    column: str
    needs: Mapping[str, "Needs"]  # by the judges' names
    default: str | None = None
    kind: str = "judge"

    def choose(self, value: Any) -> str:
        name = str(value) if str(value) in self.needs else self.default
        if name is None:
            raise InputError(
                f'no {self.kind} is called "{value}", as the column "{self.column}" asks. '
                f"{suggest(str(value), self.needs, 'Judges' if self.kind == 'judge' else 'Names')}"
            )
        return name


class Needs(dict[str, str]):
    """Maps each column that all rows must have to whoever needs it. `routes` has what only some rows need."""

    def __init__(self, columns: Mapping[str, str], routes: Iterable[Route] = ()) -> None:
        super().__init__(columns)
        self.routes: list[Route] = [*getattr(columns, "routes", ()), *routes]

    @classmethod
    def of_all(cls, each: Iterable[Mapping[str, str]]) -> "Needs":
        each = [cls(needs) for needs in each]
        columns = {name: user for needs in each for name, user in needs.items()}
        return cls(columns, [route for needs in each for route in needs.routes])

    def given(self, column: str, value: str) -> "Needs":
        """What is left to ask of rows that all get this value in this column."""
        others = {name: user for name, user in self.items() if name != column}
        open_routes = [route for route in self.routes if route.column != column]
        taken = (route.needs[route.choose(value)] for route in self.routes if route.column == column)
        return Needs.of_all([Needs(others, open_routes), *(needs.given(column, value) for needs in taken)])

    def check(self, columns: Mapping[str, Any]) -> None:
        if missing := [name for name in self if name not in columns]:
            raise InputError(
                f'no column "{missing[0]}", which {self[missing[0]]} needs. Columns: {", ".join(columns)}.'
            )
        for route in self.routes:
            route.needs[route.choose(columns[route.column])].check(columns)
