"""Judges with a Hugging Face model in this process, from the probabilities of the two labels."""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torchtune.data import left_pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

from torchtune_judges.config.components import Options, PositiveCount, check_arguments
from torchtune_judges.errors import InputError
from torchtune_judges.judges.llm.judge import LABELS, Reply
from torchtune_judges.models.judge_models import judge_model_bytes, load_judge_model, load_pretrained
from torchtune_judges.models.tokenizer import HuggingFaceTokenizer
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
    ) -> None:
        self.config = load_pretrained(AutoConfig.from_pretrained, model)
        self.context = self.config.max_position_embeddings
        self.name = model
        self.device = device
        self.batch_size = batch_size
        # A model that starts by thinking would give neither label as its first token.
        self.options = {"enable_thinking": False, **(chat_template_kwargs or {})}
        self.tokenizer = HuggingFaceTokenizer(model)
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

    @cached_property
    def model(self) -> Any:
        return load_judge_model(AutoModelForCausalLM, self.name, self.device)

    def memory_bytes(self, device: torch.device, row_tokens: int) -> int:
        """Estimates the memory needed, for questions that each hold two completions and the rubric."""
        tokens = self.batch_size * min(self.context, 2 * row_tokens + RUBRIC_TOKENS)
        return judge_model_bytes(AutoModelForCausalLM, self.config, self.device, device, tokens)

    def ask(self, questions: Sequence[list[Message]]) -> list[Reply]:
        with self._lock:
            rows = [self.tokenizer.encode_chat(question, self.options)[0] for question in questions]
            replies = [Reply(None, f"{len(row)} tokens exceed the context of {self.context}") for row in rows]
            order = sorted(
                (i for i, row in enumerate(rows) if len(row) <= self.context), key=lambda i: len(rows[i])
            )
            for start in range(0, len(order), self.batch_size):
                batch = order[start : start + self.batch_size]
                for index, probability in zip(batch, self._first_wins([rows[i] for i in batch]), strict=True):
                    replies[index] = Reply(probability, "")
            return replies

    @torch.no_grad()
    def _first_wins(self, rows: list[list[int]]) -> list[float]:
        ids = left_pad_sequence([torch.tensor(row) for row in rows], True, -1).to(self.model.device)
        mask = ids >= 0
        inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(dim=1) - 1).clamp(min=0)}
        logits = (
            self.model(ids.clamp(min=0), **inputs, logits_to_keep=1, use_cache=False).logits[:, -1].double()
        )
        first, second = (logits[:, tokens].logsumexp(dim=1) for tokens in self.label_ids)
        return (first - second).sigmoid().tolist()
