"""A language model as the judge: what it is asked, and how its replies in both orders become a verdict."""

import re
from collections.abc import Sequence
from typing import Any

from torchtune_judges.columns import (
    RequiredColumns,
    columns_needed_by,
    fill_template,
    template_columns,
    template_needs,
)
from torchtune_judges.config.components import Number, PositiveCount, check_arguments
from torchtune_judges.errors import FailureStreak, InputError
from torchtune_judges.judges.base import BaseJudge
from torchtune_judges.judges.protocol import Verdict
from torchtune_judges.llm import build_backend
from torchtune_judges.llm.preference import read_preference
from torchtune_judges.llm.questions import (
    ONLY_MATERIAL,
    Question,
    QuestionType,
    Reply,
    as_text,
    fenced,
    titled_blocks,
)
from torchtune_judges.records import Completion, Prompt, Rollout

DEFAULT_RUBRIC = "The better one does what the prompt asks, and is correct and clear. Length is no merit."
ONE_LETTER = "Reply with one letter, A or B."
REASONS_FIRST = 'Explain your reasons first. Then end with the line "Verdict: A" or "Verdict: B".'
RESPONSES = ("first", "second")


def write_question(rubric: str, prompt: str, first: str, second: str, reasoning: bool = False) -> Question:
    material = titled_blocks({"Prompt": prompt, "Response A": first, "Response B": second})
    return Question(
        f"You compare two responses to the same prompt. {rubric}\n"
        f"The prompt and the responses stand in fenced blocks. {ONLY_MATERIAL}\n\n"
        f"{material}Which response is better? {REASONS_FIRST if reasoning else ONE_LETTER}",
        judged=(first, second),
    )


A_OR_B = QuestionType(
    "LLM judge",
    (["A"], ["B"]),
    read_preference,
    write_question("The shorter one is better.", "Hi", "Hi", "Hello"),
)


class LLMPairwiseJudge(BaseJudge):
    """Asks `model` which completion better meets `rubric`: at `base_url`, or else in this process.

    It asks in both orders and averages, so position bias cancels. A refused or unreadable reply
    is an abstention. It sees a completion's answer alone, unless `include_reasoning` is set. With `reasoning`
    it explains itself first, and `question` replaces our template.
    `options` go to the back end; docs/configuration.md lists them.
    """

    @check_arguments
    def __init__(
        self,
        model: Any,
        rubric: str = DEFAULT_RUBRIC,
        base_url: str | None = None,
        margin: Number = 1e-4,
        max_consecutive_failures: PositiveCount = 20,
        rank: int = 0,
        include_reasoning: bool = False,
        reasoning: bool = False,
        question: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(rank)
        self.rubric = rubric
        self.margin = margin
        self.include_reasoning = include_reasoning
        self.reasoning = reasoning
        self.question = None if question is None else _checked_template(question, rubric)
        self.required_columns = RequiredColumns.of_all(
            [
                columns_needed_by(rubric, "the rubric"),
                template_needs(question or "", "the question", ("rubric", *RESPONSES)),
            ]
        )
        self.thread_safe = base_url is not None
        self.backend = build_backend(
            A_OR_B, model, base_url, reasoning, options, ("rubric", "question", "margin")
        )
        self.named_parts = {"": self.backend}
        self._failures = FailureStreak(
            A_OR_B.role, "abstains", max_consecutive_failures, self.backend.forget_failures
        )

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        questions, shown = [], [list(map(self._shown, rollout.completions)) for rollout in rollouts]
        for rollout, texts in zip(rollouts, shown, strict=True):
            if len(rollout.completions) != 2:
                raise InputError(f"LLMPairwiseJudge compares two candidates, got {len(rollout.completions)}.")
            if len(set(texts)) == 2:
                questions += [self._write(rollout.prompt, *texts[::step]) for step in (1, -1)]
        replies = iter(self.backend.ask(questions))
        return [
            self._verdict(rollout.prompt, next(replies), next(replies))
            if len(set(texts)) == 2
            else Verdict("tie")
            for rollout, texts in zip(rollouts, shown, strict=True)
        ]

    def _shown(self, completion: Completion) -> str:
        if not self.include_reasoning:
            return completion.answer
        return completion.text if completion.episode else (completion.open_thought or "") + completion.text

    def _write(self, prompt: Prompt, first: str, second: str) -> Question:
        for name, user in self.required_columns.items():
            if name not in prompt.columns:
                raise InputError(f'{prompt.origin}: no column "{name}", which {user} needs.')
        rubric = fill_template(self.rubric, {**prompt.columns, "prompt": prompt.text})
        if self.question is None:
            return write_question(rubric, as_text(prompt.messages), first, second, self.reasoning)
        values = {**prompt.columns, "rubric": rubric, "prompt": as_text(prompt.messages)}
        text = fill_template(self.question, values | dict(zip(RESPONSES, fenced(first, second), strict=True)))
        return Question(
            f"{text.rstrip()}\n{REASONS_FIRST}" if self.reasoning else text, judged=(first, second)
        )

    def _verdict(self, prompt: Prompt, straight: Reply, swapped: Reply) -> Verdict:
        # Entry i is from the question that showed completion i first.
        replies = (straight, swapped)
        extra: dict[str, list[Any]] = {
            "wins_as_first": [reply.probability for reply in replies],
            "reply": [reply.text for reply in replies],
            "reply_failed": [reply.probability is None for reply in replies],
            **({"reason": [reply.reason for reply in replies]} if self.reasoning else {}),
        }
        failure = next((reply.text for reply in replies if reply.probability is None), None)
        self._failures.count(repr((prompt.messages, prompt.columns)), failure)
        if straight.probability is None or swapped.probability is None:
            return Verdict("abstain", extra=extra)
        share = (straight.probability + 1 - swapped.probability) / 2
        return Verdict.from_scores(
            [share, 1 - share], self.margin, confidence=max(share, 1 - share), extra=extra
        )


def _checked_template(question: str, rubric: str) -> str:
    """Returns the template with each response on a line of its own, which its fence needs."""
    names = template_columns(question)
    if missing := [name for name in RESPONSES if name not in names]:
        raise InputError(f"question: lacks {{{missing[0]}}}, so the judge would not see both responses.")
    if rubric != DEFAULT_RUBRIC and "rubric" not in names:
        raise InputError("question: lacks {rubric}, so the judge would not see the rubric.")
    question = re.sub(r"(?<=[^\n{])(?=\{(first|second)\})", "\n", question)
    return re.sub(r"(\{(?:first|second)\})(?=[^\n}])", "\\1\n", question)
