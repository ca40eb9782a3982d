"""Asks a Hugging Face model in this process, and reads the probabilities of the two labels."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from torchtune_judges.chat.reasoning import open_thought, split_reasoning
from torchtune_judges.config.components import Options, PositiveCount, check_arguments
from torchtune_judges.errors import InputError
from torchtune_judges.llm.questions import Question, QuestionType, Reply
from torchtune_judges.llm.runners import Row, choose_runner
from torchtune_judges.models.judge_models import JudgeModel
from torchtune_judges.models.source import DTYPES
from torchtune_judges.models.tokenizer import QUESTION

FIXED_TOKENS = 512  # for the memory plan: a question's own text, with its rubric or its criteria
# In one pass. Recurrent layers and soft-capped attention still hold each question's copy of a shared text.
MAX_PADDED_TOKENS = 2**15
VERDICT_CUE = "\n\nVerdict:"


class LocalBackend:
    @check_arguments
    def __init__(
        self,
        kind: QuestionType,
        reasoning: bool,
        model: Any,
        device: Any = None,
        dtype: Literal["fp32", "bf16"] | None = None,
        batch_size: PositiveCount = 4,
        max_new_tokens: PositiveCount = 512,
        chat_template_kwargs: Options | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.kind = kind
        self.model = JudgeModel(
            model, revision, trust_remote_code, device, "generate", dtype and DTYPES[dtype]
        )
        self.batch_size = batch_size
        self.new_tokens = max_new_tokens if reasoning else 0
        # A model that starts by thinking would give neither label as its first token.
        self.options = {"enable_thinking": False, **(chat_template_kwargs or {})}
        self.tokenizer = self.model.tokenizer
        self.opened = open_thought(self.tokenizer.encode_chat([QUESTION], self.options)[1])
        if self.opened and not reasoning:
            raise InputError(
                f'"{model}" always thinks first, as its chat template opens {self.opened}. '
                "Set reasoning: true."
            )
        self.label_ids = [
            list({self.tokenizer.token_id(gap + text) for text in spellings for gap in ("", " ")} - {None})
            for spellings in kind.labels
        ]
        if not (all(self.label_ids) or reasoning):
            first, second = (spellings[0] for spellings in kind.labels)
            raise InputError(
                f'"{model}" cannot judge: "{first}" and "{second}" must each be one token, or else set '
                "reasoning: true."
            )
        self.runner = choose_runner(self.model, self.new_tokens)
        self.cue = self.tokenizer.encode(VERDICT_CUE) if reasoning else []
        self.room = self.runner.context - self.new_tokens - len(self.cue)
        if self.room <= 0:
            raise InputError(f"max_new_tokens: must be below the model's context of {self.runner.context}.")
        self._lock = threading.Lock()

    def memory_bytes(self, device: torch.device, row_tokens: int) -> int:
        """Estimates the memory needed, for questions that each hold two completions and the rubric."""
        length = min(self.runner.context, 2 * row_tokens + FIXED_TOKENS + self.new_tokens)
        weights_and_pass = self.model.memory_bytes(device, self.batch_size * length)
        return weights_and_pass and weights_and_pass + self.runner.cache_bytes(length)

    def forget_failures(self) -> None:
        """Does nothing, since a local reply is not stored."""

    def ask(self, questions: Sequence[Question]) -> list[Reply]:
        with self._lock:
            rows = {
                one: self.tokenizer.encode_chat(one.messages, self.options)[0]
                for one in dict.fromkeys(questions)
            }
            replies = {
                one: Reply(None, f"{len(row)} tokens exceed the {self.room} that the context has room for")
                for one, row in rows.items()
                if len(row) > self.room
            }
            rows = {one: row for one, row in rows.items() if one not in replies}
            replies |= self._explained(rows) if self.new_tokens and rows else self._by_next_token(rows)
            return [replies[question] for question in questions]

    def _by_next_token(self, rows: dict[Question, Row]) -> dict[Question, Reply]:
        replies: dict[Question, Reply] = {}
        for batch in self._batches(rows):
            probabilities = (
                self.runner.next_token_logits([rows[one] for one in batch]).double().softmax(dim=1)
            )
            firsts, seconds = (probabilities[:, tokens].sum(dim=1).tolist() for tokens in self.label_ids)
            highest, tokens = (part.tolist() for part in probabilities.max(dim=1))
            likeliest = zip((self.tokenizer.inner.decode([token]) for token in tokens), highest, strict=True)
            replies |= zip(batch, map(self.kind.from_probabilities, firsts, seconds, likeliest), strict=True)
        return replies

    def _batches(self, rows: dict[Question, Row]) -> Iterator[list[Question]]:
        """Yields `batch_size` texts of similar length at a time, each with all the questions about it."""
        groups: dict[Any, list[Question]] = defaultdict(list)
        for question in rows:
            groups[question.shared if self.runner.shares_prefixes else question].append(question)
        ordered = sorted(groups.values(), key=lambda group: len(rows[group[0]]))
        for start in range(0, len(ordered), self.batch_size):
            batch = [question for group in ordered[start : start + self.batch_size] for question in group]
            size = max(1, MAX_PADDED_TOKENS // max(len(rows[question]) for question in batch))
            yield from (batch[first : first + size] for first in range(0, len(batch), size))

    def _explained(self, rows: dict[Question, Row]) -> dict[Question, Reply]:
        """Lets the model write greedily. If it names no verdict, it is prompted for one after its reasons."""
        written = dict(zip(rows, self.runner.generate(list(rows.values()), self.batch_size), strict=True))
        reasons, replies, cued = {}, {}, {}
        for question, (ids, is_truncated) in written.items():
            reasons[question] = text = self.opened + self.tokenizer.decode(ids)
            replies[question] = self.kind.from_text(text, False, question.judged)
            if is_truncated and not split_reasoning(text).answer.strip():
                replies[question] = Reply(None, "the reply was cut off in a thought; raise max_new_tokens")
            elif is_truncated or replies[question].probability is None:
                cued[question] = [*rows[question], *ids, *self.cue]
        replies |= self._by_next_token(cued)
        return {question: replace(reply, reason=reasons[question]) for question, reply in replies.items()}
