"""A rubric as a reward: a language model says whether a completion meets each of its weighted criteria."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchtune_judges.chat.transcript import transcript, without_reasoning
from torchtune_judges.columns import RequiredColumns, fill_template, placeholders, template_needs
from torchtune_judges.errors import FailureStreak, InputError
from torchtune_judges.llm import build_backend
from torchtune_judges.llm.questions import (
    ONLY_MATERIAL,
    Question,
    QuestionType,
    Reply,
    as_text,
    titled_blocks,
)
from torchtune_judges.llm.yes_no import read_yes_no
from torchtune_judges.rewards.arguments import LogExtra, answer_texts, check_lists, completion_texts
from torchtune_judges.rewards.criteria import Criterion, row_criteria

Grade = tuple[Criterion, Reply]

ONE_WORD = "Reply with one word, yes or no."
REASONS_FIRST = 'Explain your reasons first. Then end with the line "Verdict: yes" or "Verdict: no".'
OWN_KEYS = ("criteria", "column")
NO_POSITIVE_WEIGHT = "no criterion has a positive weight, and the reward is a share of those"


def write_question(prompt: str, response: str, criterion: str, reasoning: bool = False) -> Question:
    """The criterion comes last, so that all before it is computed once, here or in a server's cache."""
    return Question(
        f"You grade a response to a prompt. Both stand in fenced blocks. {ONLY_MATERIAL}\n\n"
        f"{titled_blocks({'Prompt': prompt, 'Response': response})}"
        "Does the criterion below hold for the response, whether that is good or bad? "
        f"{REASONS_FIRST if reasoning else ONE_WORD}\nCriterion:",
        f" {criterion}",
        judged=(response,),
    )


YES_OR_NO = QuestionType(
    "rubric's grader",
    (["yes", "Yes", "YES"], ["no", "No", "NO"]),
    read_yes_no,
    write_question("Hi", "Hello", "Is a greeting."),
)


def share_met(grades: Sequence[Grade]) -> float | None:
    """Returns the weight met over the sum of the positive weights, or None if a grade is missing."""
    counted = [(criterion.weight, reply.probability) for criterion, reply in grades if criterion.weight]
    possible = sum(weight for weight, _ in counted if weight > 0)
    if not possible or any(met is None for _, met in counted):
        return None
    return sum(weight * (met or 0) for weight, met in counted) / possible


class RubricReward:
    """See `get_rubric_reward`."""

    __name__ = "rubric"  # TRL logs a reward under this

    def __init__(
        self,
        model: Any,
        criteria: list[Criterion],
        column: str | None,
        base_url: str | None,
        reasoning: bool,
        include_reasoning: bool,
        max_consecutive_failures: int,
        options: Mapping[str, Any],
    ) -> None:
        if column is None and not criteria:
            raise InputError("a rubric needs criteria, or the column that holds each row's.")
        if column is None and not any(one.weight > 0 for one in criteria):
            raise InputError(
                f"criteria: {NO_POSITIVE_WEIGHT}. For penalties alone, make their weights positive and the "
                "reward's own weight negative."
            )
        self.criteria = criteria
        self.criterion_names = [str(one.name) for one in criteria]
        if column in self.criterion_names:
            raise InputError(f"criteria.{column}: has the name of the column, whose criteria log under it.")
        self.column = column
        self.reasoning = reasoning
        self.include_reasoning = include_reasoning
        templates = [
            template_needs(one.text, f'the criterion "{one.name}"', refuses_null=True) for one in criteria
        ]
        # A call reads a row's criteria anyway, so it checks only these.
        self._other_needs = RequiredColumns.of_all([{column: "the rubric"} if column else {}, *templates])
        self.required_columns = RequiredColumns(
            self._other_needs, checks=[self._row_criteria] if column else []
        )
        names = [column or "", *(name for one in criteria for name in placeholders(one.text))]
        self._columns_read = {*names, *(name.partition(".")[0] for name in names)}
        self.thread_safe = base_url is not None
        self.backend = build_backend(YES_OR_NO, model, base_url, reasoning, options, OWN_KEYS)
        self.named_parts = {"": self.backend}
        self._failures = FailureStreak(
            YES_OR_NO.role,
            "gives no reward",
            max_consecutive_failures,
            self.backend.forget_failures,
        )

    def __call__(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        completion_answers: Sequence[str] | None = None,
        log_extra: LogExtra | None = None,
        log_criterion: LogExtra | None = None,
        **columns: Any,
    ) -> list[float | None]:
        needed = {name: values for name, values in columns.items() if name in self._columns_read}
        check_lists(prompts=prompts, completions=completions, **needed)
        rubrics, questions = [], []
        for index, response in enumerate(self._responses(completions, completion_answers)):
            prompt = prompts[index] if isinstance(prompts[index], str) else as_text(prompts[index])
            row = {name: values[index] for name, values in needed.items()} | {"prompt": prompt}
            self._other_needs.check(row)
            filled = [replace(one, text=fill_template(one.text, row)) for one in self.criteria]
            rubrics.append(filled + self._row_criteria(row))
            questions += [write_question(prompt, response, one.text, self.reasoning) for one in rubrics[-1]]
        replies = iter(self.backend.ask(questions))
        graded = [[(criterion, next(replies)) for criterion in rubric] for rubric in rubrics]

        rewards = list(map(share_met, graded))
        failures = [next((r.text for _, r in grades if r.probability is None), None) for grades in graded]
        for prompt, reward, failure in zip(prompts, rewards, failures, strict=True):
            self._failures.count(repr(prompt), failure if reward is None else None)
        if log_criterion is not None:
            self._log_criteria(graded, log_criterion)
        if log_extra is not None:
            log_extra("reply_failed", [failure is not None for failure in failures])
            log_extra("failure", [failure or "" for failure in failures])
            if self.reasoning or self.column:
                log_extra("grades", [[_as_record(*grade) for grade in grades] for grades in graded])
        return rewards

    def _responses(self, completions: Sequence[Any], answers: Sequence[str] | None) -> list[str]:
        """Returns what the grader sees of each completion. For an episode, that is its transcript."""
        texts = (
            completion_texts(completions) if self.include_reasoning else answer_texts(completions, answers)
        )
        return [
            transcript(one if self.include_reasoning else without_reasoning(one))
            if isinstance(one, list) and (one[1:] or one[0].get("tool_calls"))
            else text
            for one, text in zip(completions, texts, strict=True)
        ]

    def _row_criteria(self, columns: Mapping[str, Any]) -> list[Criterion]:
        own = row_criteria(columns[self.column], self.column) if self.column else []
        if not any(one.weight > 0 for one in (*self.criteria, *own)):
            raise InputError(f'the column "{self.column}": {NO_POSITIVE_WEIGHT}.')
        return own

    def _log_criteria(self, graded: Sequence[Sequence[Grade]], log: LogExtra) -> None:
        """Logs how far each criterion is met. A row's own differ from row to row, so they are pooled."""
        for index, criterion in enumerate(self.criteria):
            log(str(criterion.name), [grades[index][1].probability for grades in graded])
        if self.column and self.criteria:
            log(self.column, [share_met(grades[len(self.criteria) :]) for grades in graded])


def _as_record(criterion: Criterion, reply: Reply) -> dict[str, Any]:
    return {
        "criterion": criterion.text,
        "weight": criterion.weight,
        "met": reply.probability,
        "reason": reply.reason or "",
    }
