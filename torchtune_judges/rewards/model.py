"""A Hugging Face sequence classifier as a reward function."""

import bisect
import threading
from collections.abc import Sequence
from typing import Any

import torch

from torchtune_judges.chat.transcript import without_reasoning
from torchtune_judges.errors import InputError
from torchtune_judges.models.judge_models import READS_PADDING, JudgeModel
from torchtune_judges.models.reward_models.inputs import RewardInputs
from torchtune_judges.records import Message, as_chat
from torchtune_judges.rewards.arguments import LogExtra, answer_texts, check_lists, completion_texts
from torchtune_judges.rewards.model_input import ModelInput


class ModelReward:
    """See `get_model_reward`. The weights load at the first call, after a run's config has been checked."""

    __name__ = "model_reward"

    def __init__(
        self,
        model: JudgeModel,
        label: int | str | None,
        include_prompt: bool,
        include_reasoning: bool,
        max_tokens: int | None,
        batch_size: int,
    ) -> None:
        self.model = model
        self.label = _label_index(label, model.config.id2label)
        self.input = ModelInput(model.tokenizer, include_prompt)
        self.include_reasoning = include_reasoning
        self.batch_size = 1 if model.config.model_type in READS_PADDING else batch_size
        context = min(model.tokenizer.inner.model_max_length, model.positions)
        self.max_tokens = min(max_tokens or context, context)

    def memory_bytes(self, device: torch.device, row_tokens: int) -> int:
        return self.model.memory_bytes(device, self.batch_size * min(self.max_tokens, row_tokens))

    def __call__(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        log_extra: LogExtra | None = None,
        completion_answers: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> list[float | None]:
        texts = completion_texts(completions)
        check_lists(prompts=prompts, completions=texts)
        chats = [[*as_chat(p), *_earlier_turns(one)] for p, one in zip(prompts, completions, strict=True)]
        if not self.include_reasoning:
            chats = list(map(without_reasoning, chats))
            texts = answer_texts(completions, completion_answers)
        with _LOCK:
            fitted = [
                self._fit(self.input.readable(chat), text) for chat, text in zip(chats, texts, strict=True)
            ]
            inputs = {index: encoding for index, (encoding, _) in enumerate(fitted) if encoding is not None}
            order = sorted(inputs, key=lambda index: len(inputs[index]["input_ids"]))
            scores: dict[int, float] = {}
            for start in range(0, len(order), self.batch_size):
                batch = order[start : start + self.batch_size]
                scores |= zip(batch, self._score([inputs[index] for index in batch]), strict=True)
        if log_extra is not None:
            log_extra("prompt_cut", [was_cut for _, was_cut in fitted])
            log_extra("completion_too_long", [encoding is None for encoding, _ in fitted])
        return [scores.get(index) for index in range(len(texts))]

    def _fit(self, chat: list[Message], text: str) -> tuple[dict[str, list[int]] | None, bool]:
        """Returns the input, or None if the completion cannot fit, and whether the prompt was truncated."""

        def fits(cut: int) -> bool:
            return len(self.input.encode(_without_start(chat, cut), text)["input_ids"]) <= self.max_tokens

        if len((whole := self.input.encode(chat, text))["input_ids"]) <= self.max_tokens:
            return whole, False
        characters = sum(len(message["content"]) for message in chat)
        if not fits(characters):
            return None, False
        return self.input.encode(
            _without_start(chat, bisect.bisect_left(range(characters), True, key=fits)), text
        ), True

    @torch.no_grad()
    def _score(self, encodings: list[dict[str, list[int]]]) -> list[float]:
        model = self.model.module
        config = model.config.get_text_config()
        own_pad = getattr(config, "pad_token_id", None)
        if own_pad is None:  # a decoder reads its score at the last token that is not padding
            config.pad_token_id = min(
                set(range(len(encodings) + 1)) - {e["input_ids"][-1] for e in encodings}
            )
        padded = RewardInputs(encodings).padded(config.pad_token_id)
        batch = {key: value.to(model.device) for key, value in padded.items()}
        try:
            # In its KV cache, a decoder would keep every layer's keys and values.
            logits = model(**batch, **self.model.accepted(use_cache=False)).logits.float()
        finally:
            config.pad_token_id = own_pad
        if logits.shape[1] == 1 or model.config.problem_type in ("regression", "multi_label_classification"):
            return logits[:, self.label].tolist()
        # Log-odds, since probabilities near 1 would round to ties.
        others = logits[:, torch.arange(logits.shape[1]) != self.label]
        return (logits[:, self.label] - others.logsumexp(dim=1)).tolist()


_LOCK = threading.Lock()  # a fast tokenizer must not be used by two threads at once


def _earlier_turns(completion: Any) -> list[Message]:
    """Returns an episode's turns before the last. They count as part of the prompt."""
    turns = list(completion)[:-1] if isinstance(completion, list) and len(completion) > 1 else []
    return [turn | {"content": turn.get("content") or ""} for turn in turns]


def _without_start(chat: list[Message], characters: int) -> list[Message]:
    """Drops a chat's first characters. Emptied messages stay, since chat templates check their order."""
    cut = []
    for message in chat:
        cut.append(message | {"content": message["content"][characters:]})
        characters = max(0, characters - len(message["content"]))
    return cut


def _label_index(label: int | str | None, names: dict[int, str]) -> int:
    if label is None and len(names) == 1:
        return 0
    for index, name in names.items():
        if label == index or str(label).casefold() == name.casefold():
            return index
    raise InputError(f"label must name the class to reward, one of {names}, got {label!r}.")
