"""Runs each completion's code against its row's tests."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torchtune_judges.columns import RequiredColumns
from torchtune_judges.errors import FailureStreak, excerpt
from torchtune_judges.records import as_chat
from torchtune_judges.rewards.arguments import LogExtra, answer_texts, check_lists
from torchtune_judges.rewards.code.extraction import function_code, program_code, starter_code, with_body
from torchtune_judges.rewards.code.function_tests import FunctionTests
from torchtune_judges.rewards.code.tasks import Case, is_test_column, read_tests
from torchtune_judges.sandbox import Sandbox, SandboxFailure

MAX_CONSECUTIVE_FAILURES = 20


class CodeReward:
    __name__ = "code_reward"
    thread_safe = True

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.required_columns = RequiredColumns({}, checks=[self._read_tests])
        self._failures = FailureStreak("sandbox", "gives no reward", MAX_CONSECUTIVE_FAILURES, lambda: None)

    def _read_tests(self, row: Mapping[str, Any]) -> FunctionTests | list[Case]:
        return read_tests(row, self.sandbox.modules)

    def __call__(
        self,
        completions: Sequence[Any],
        prompts: Sequence[Any] | None = None,
        completion_answers: Sequence[str] | None = None,
        log_extra: LogExtra | None = None,
        **columns: Any,
    ) -> list[float | None]:
        answers = answer_texts(completions, completion_answers)
        questions = [""] * len(answers) if prompts is None else prompts
        given = {name: cells for name, cells in columns.items() if is_test_column(name)}
        check_lists(completions=answers, prompts=questions, **given)
        tests = [self._read_tests({name: given[name][i] for name in given}) for i in range(len(answers))]

        pool = ThreadPoolExecutor(self.sandbox.workers, "sandbox")
        try:
            results = list(pool.map(self._score, answers, map(_last_question, questions), tests))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        for question, own, (reward, cause) in zip(questions, tests, results, strict=True):
            self._failures.count(repr((question, own)), cause if reward is None else None)
        if log_extra is not None:
            log_extra("code_failure", [cause for _, cause in results])
            log_extra("sandbox_failed", [reward is None for reward, _ in results])
        return [reward for reward, _ in results]

    def _score(self, answer: str, prompt: str, tests: FunctionTests | list[Case]) -> tuple[float | None, str]:
        """Returns the reward and, unless that is 1, its cause."""
        try:
            if not answer.strip():
                failure: str | None = "The answer is empty."
            elif isinstance(tests, FunctionTests):
                failure = self._test_function(answer, prompt, tests)
            else:
                failure = self._test_program(program_code(answer), tests)
        except SandboxFailure as error:
            return None, str(error)
        return float(failure is None), failure or ""

    def _test_function(self, answer: str, prompt: str, tests: FunctionTests) -> str | None:
        starter = starter_code(prompt, tests.entry_point) if tests.entry_point else ""
        code = function_code(answer, tests.names, starter)
        shown = [starter, *(starter_code(prompt, name) for name in tests.helpers)]
        starters = list(map(with_body, dict.fromkeys(shown)))
        own = {"starters": starters, "code": tests.code, "names": tests.names, "helpers": tests.helpers}
        return self.sandbox.run_tests(own, {"starters": starters, "code": code}).failure

    def _test_program(self, code: str, cases: Sequence[Case]) -> str | None:
        for number, case in enumerate(cases, start=1):
            stdin = case.stdin.removesuffix("\n") + "\n"
            outcome = self.sandbox.run(code, stdin, max_output=2 * len(case.stdout.encode(errors="replace")))
            if outcome.failure:
                return f"Case {number}: {outcome.failure}"
            if _lines(outcome.stdout) != _lines(case.stdout):
                return f"Case {number}: it printed {excerpt(outcome.stdout)}, not {excerpt(case.stdout)}."
        return None


def _last_question(prompt: Any) -> str:
    return next((turn["content"] for turn in reversed(as_chat(prompt)) if turn["role"] == "user"), "")


def _lines(output: str) -> list[str]:
    """Returns an output's lines, without the spaces at their ends or blank lines at its own."""
    return [line.rstrip() for line in output.rstrip().split("\n")]
