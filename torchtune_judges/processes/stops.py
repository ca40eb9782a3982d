"""The two ways in which a run ends early on all processes at once."""

from dataclasses import dataclass

from torchtune_judges.errors import InputError, RunError


class Stopped(BaseException):
    """Raised on every process at once. A judge's `except Exception` does not catch it."""

    def __init__(self, number: int) -> None:
        self.signal = number


class Failed(Stopped):
    """A stop because some process met an error. Once the run is saved, `error` is raised in its place."""

    def __init__(self, error: Exception) -> None:
        super().__init__(0)
        self.error = error

    def explain(self, place: str, outcome: str) -> None:
        if isinstance(self.error, InputError | RunError):
            self.error.args = (f"{place}: {self.error}\n{outcome}",)
        else:
            self.error.add_note(f"{place}: the error above ended the run. {outcome}")


@dataclass(frozen=True)
class Failure:
    """What a process that met an error sends to `World.gather`, in place of what the others expect."""

    description: str
