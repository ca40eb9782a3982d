"""Runs one turn's calls. Whatever goes wrong becomes a result for the model to read."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from time import monotonic
from typing import Any

from torchtune_judges.config.schema import EnvironmentConfig
from torchtune_judges.environments.calls import MALFORMED, Call
from torchtune_judges.environments.threads import finish, in_thread
from torchtune_judges.redaction import redact

Tools = Mapping[str, Callable[..., Any]]
CUT = "\n[The rest is cut off.]"
ERROR_START, NO_SUCH_TOOL = "{'error': ", "There is no tool"
# How the results start that say nothing about a tool
MODEL_ERRORS = (str({"error": MALFORMED})[:30], f"{ERROR_START}'{NO_SUCH_TOOL}")


@dataclass(frozen=True)
class Result:
    text: str
    is_error: bool = False

    @classmethod
    def error(cls, cause: str) -> "Result":
        return cls(str({"error": redact(cause)}), is_error=True)  # as in TRL


def run_calls(
    calls: Sequence[Call], functions: Tools, methods: Tools, cfg: EnvironmentConfig
) -> list[Result]:
    """All run at once, but for an environment's sync methods: they share its state, and so go in order."""
    tools, started = {**functions, **methods}, []
    for call in calls:
        future = in_thread(lambda call=call: _run(call, tools, cfg.timeout_seconds))  # type: ignore[misc]
        started.append((future, monotonic() + cfg.timeout_seconds))
        if call.name in methods and not inspect.iscoroutinefunction(methods[call.name]):
            wait([future], cfg.timeout_seconds)
    results = (_within(future, deadline, cfg.timeout_seconds) for future, deadline in started)
    return [Result(limited(one.text, cfg.max_result_characters), one.is_error) for one in results]


def _run(call: Call, tools: Tools, timeout: float) -> Result:
    if call.arguments is None:
        return Result.error(MALFORMED)
    if call.name not in tools:
        return Result.error(f"{NO_SUCH_TOOL} {call.name}. The tools are: {', '.join(tools)}.")
    # A little longer than the caller waits, so that it is always the caller who reports a time-out.
    return Result(as_text(finish(tools[call.name](**copy.deepcopy(call.arguments)), timeout + 0.5)))


def _within(future: Future[Result], deadline: float, timeout: float) -> Result:
    if not wait([future], max(0, deadline - monotonic())).done:
        return Result.error(f"The tool did not answer within {timeout:g} seconds.")
    if (error := future.exception()) is not None:
        return Result.error(str(error) or type(error).__name__)
    return future.result()


def as_text(value: Any) -> str:
    """TRL also takes a list of parts, such as {"type": "text", "text": "..."}."""
    parts = value if isinstance(value, list) else []
    if parts and all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        return "".join(str(part.get("text", "")) for part in parts)
    return str(value)


def limited(text: str, most: int | None = None) -> str:
    """The text for the model: without secrets, or half of a character, which no tokenizer takes."""
    text = redact(text)
    text = text if most is None or len(text) <= most else text[:most] + CUT
    return text.encode(errors="replace").decode()
