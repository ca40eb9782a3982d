"""The tool with which a policy runs Python in a sandbox."""

from collections.abc import Callable, Sequence

from torchtune_judges.config.components import PositiveCount, check_arguments
from torchtune_judges.sandbox.process import Megabytes, Sandbox, Timeout


@check_arguments
def get_python_tool(
    timeout: Timeout = 5.0,
    memory_mb: Megabytes = 1024,
    packages: Sequence[str] = (),
    workers: PositiveCount | None = None,
) -> Callable[[str], str]:
    """Returns the tool `run_python`. Each call gets a new sandbox, as `get_code_reward`'s solutions do."""
    sandbox = Sandbox(timeout, memory_mb, packages, workers)

    def run_python(code: str) -> str:
        """Runs a Python program, and returns what it prints. Nothing is kept between calls.

        Args:
            code: The program.
        """
        outcome = sandbox.run(str(code), echo=True)
        if outcome.failure is None:
            return outcome.stdout.rstrip("\n") or "The program printed nothing."
        # The cause comes first, since a long result is cut off.
        printed = f"\nBefore that, it printed:\n{outcome.stdout.rstrip()}" if outcome.stdout.strip() else ""
        raise RuntimeError(outcome.failure + printed)

    return run_python
