"""Judges with a Hugging Face model in this process, from the probabilities of the two labels."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torchtune.data import left_pad_sequence

from torchtune_judges.chat.reasoning import open_thought
from torchtune_judges.config.components import Options, PositiveCount, check_arguments
from torchtune_judges.errors import InputError
from torchtune_judges.judges.llm.verdicts import LABELS, Reply, from_probabilities
from torchtune_judges.models.judge_models import JudgeModel
from torchtune_judges.models.tokenizer import QUESTION
from torchtune_judges.records import Message

RUBRIC_TOKENS = 512  # includes the question's fixed text


class LocalBackend:
    @check_arguments
    def __init__(
        self,
        model: Any,
        device: Any = None,
        batch_size: PositiveCount = 4,
        chat_template_kwargs: Options | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.model = JudgeModel(model, revision, trust_remote_code, device, is_classifier=False)
        self.context = self.model.context
        self.batch_size = batch_size
        # A model that starts by thinking would give neither label as its first token.
        self.options = {"enable_thinking": False, **(chat_template_kwargs or {})}
        self.tokenizer = self.model.tokenizer
        if opened := open_thought(self.tokenizer.encode_chat([QUESTION], self.options)[1]):
            raise InputError(
                f'"{model}" always thinks first, as its chat template opens {opened}. In this process a '
                "judge must answer with its first token. Serve it, and set base_url."
            )
        self.label_ids = [
            list(
                {
                    token
                    for text in (label, f" {label}")
                    if (token := self.tokenizer.token_id(text)) is not None
                }
            )
            for label in LABELS
        ]
        if not all(self.label_ids):
            raise InputError(f'"{model}" cannot judge: "A" and "B" must each be one token.')
        self._lock = threading.Lock()

    def memory_bytes(self, device: torch.device, row_tokens: int) -> int:
        """Estimates the memory needed, for questions that each hold two completions and the rubric."""
        tokens = self.batch_size * min(self.context, 2 * row_tokens + RUBRIC_TOKENS)
        return self.model.memory_bytes(device, tokens)

    def ask(self, questions: Sequence[list[Message]]) -> list[Reply]:
        with self._lock:
            rows = [self.tokenizer.encode_chat(question, self.options)[0] for question in questions]
            replies = [Reply(None, f"{len(row)} tokens exceed the context of {self.context}") for row in rows]
            order = sorted(
                (i for i, row in enumerate(rows) if len(row) <= self.context), key=lambda i: len(rows[i])
            )
            for start in range(0, len(order), self.batch_size):
                batch = order[start : start + self.batch_size]
                for index, reply in zip(batch, self._replies([rows[i] for i in batch]), strict=True):
                    replies[index] = reply
            return replies

    @torch.no_grad()
    def _replies(self, rows: list[list[int]]) -> list[Reply]:
        model = self.model.module
        ids = left_pad_sequence([torch.tensor(row) for row in rows], True, -1).to(model.device)
        mask = ids >= 0
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
        options = self.model.accepted(position_ids=positions, logits_to_keep=1)
        output = model(input_ids=ids.clamp(min=0), attention_mask=mask, use_cache=False, **options)
        probabilities = output.logits[:, -1].double().softmax(dim=1)
        firsts, seconds = (probabilities[:, tokens].sum(dim=1).tolist() for tokens in self.label_ids)
        highest, tokens = (part.tolist() for part in probabilities.max(dim=1))
        likeliest = zip((self.tokenizer.inner.decode([token]) for token in tokens), highest, strict=True)
        return list(map(from_probabilities, firsts, seconds, likeliest))
