"""The reward for JSON that fits its row's schema."""

from collections.abc import Sequence
from typing import Any

from torchtune_judges.concurrency.workers import GaveUp, Worker, shared_workers
from torchtune_judges.rewards.arguments import LogExtra, answer_texts, check_lists, checks_rows, thread_safe
from torchtune_judges.rewards.json_schema.schemas import read_schema

# On some answers, a pattern such as ^(\w+ ?)*$ or a recursive union takes exponential time.
TIMEOUT_SECONDS = 2.0


@thread_safe
@checks_rows(lambda row: read_schema(row["schema"]))
def json_schema_reward(
    completions: Sequence[Any],
    schema: Sequence[Any],
    completion_answers: Sequence[str] | None = None,
    log_extra: LogExtra | None = None,
    **kwargs: Any,
) -> list[float | None]:
    """Gives 1.0 if the whole answer is JSON that fits the schema, bare or in one code block, and else 0.0.

    >>> json_schema_reward(["[1, 2]", '[1, "2"]', "Here: [1]"], [{"items": {"type": "integer"}}] * 3)
    [1.0, 0.0, 0.0]
    """
    answers = answer_texts(completions, completion_answers)
    check_lists(completions=answers, schema=schema)
    schemas, [worker] = list(map(read_schema, schema)), shared_workers(_one_worker)

    def failure(answer: str, own: str) -> str:
        try:
            return worker.call(TIMEOUT_SECONDS, "failure", answer, own)
        except GaveUp:
            return f"It is nested too deeply, or takes over {TIMEOUT_SECONDS:g} s to check."

    failures = list(worker.thread.map(failure, answers, schemas))
    if log_extra is not None:
        log_extra("json_failure", failures)
    return [float(not one) for one in failures]


def _one_worker() -> list[Worker]:
    return [Worker("torchtune_judges.rewards.json_schema.validation", "JSON validator")]
