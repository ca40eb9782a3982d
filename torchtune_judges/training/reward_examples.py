"""Stored pairs as a reward model's examples, in the text that `get_model_reward` will give that model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchtune_judges.chat.transcript import without_reasoning
from torchtune_judges.data.stored import StoredDataset, StoredRow, Unusable
from torchtune_judges.errors import InputError
from torchtune_judges.models.reward_models import Encoding, RewardInputs
from torchtune_judges.records import Message, as_chat
from torchtune_judges.rewards.model_input import ModelInput
from torchtune_judges.training.stored_examples import number_in

MAX_MARGIN = 1000


@dataclass(frozen=True)
class RewardPair:
    chosen: Encoding
    rejected: Encoding
    margin: float  # by which the chosen one's score should be higher
    num_tokens: int
    longer_by: int  # the chosen answer, in characters

    @property
    def longest(self) -> int:
        return max(len(side["input_ids"]) for side in (self.chosen, self.rejected))


def reward_encoder(dataset: StoredDataset, shares_prompts: bool) -> Callable[[StoredRow], RewardPair]:
    """With `shares_prompts`, the model computes a pair's prompt once. Otherwise it pads the shorter side."""
    if dataset.kind != "pairs":
        raise InputError("dataset: a reward model learns from pairs. Use torchtune_judges.data.pair_dataset.")
    if dataset.rendered:
        raise InputError("dataset.rendered: a reward model gets its prompts through its own chat template.")
    model_input = ModelInput(dataset.tokenizer, include_prompt=True)  # type: ignore[arg-type]

    def encode(row: StoredRow) -> RewardPair:
        chats = [
            without_reasoning([*as_chat(row.prompt.content), *_up_to_last_answer(turns)])
            for turns in row.answers
        ]
        answers = [chat[-1]["content"] for chat in chats]
        chosen, rejected = (
            model_input.encode(model_input.readable(chat[:-1]), chat[-1]["content"]) for chat in chats
        )
        if chosen == rejected:
            raise Unusable("the same on both sides")
        sizes = [len(side["input_ids"]) for side in (chosen, rejected)]
        if max(*chosen["input_ids"], *rejected["input_ids"]) >= dataset.tokenizer.embedding_rows:
            raise InputError("an answer has a token that the model's embedding lacks. Remove that text.")
        tokens = sum(sizes) - min(len(row.prompt.token_ids), *sizes) if shares_prompts else 2 * max(sizes)
        margin = number_in(row, "margin", 0.0, -MAX_MARGIN, MAX_MARGIN)
        return RewardPair(chosen, rejected, margin, tokens, len(answers[0]) - len(answers[1]))

    return encode


def _up_to_last_answer(turns: list[Message]) -> list[Message]:
    last = max(index for index, turn in enumerate(turns) if turn["role"] == "assistant")
    if turns[last].get("tool_calls"):
        raise Unusable("a side ends in a tool call, which a reward model is not shown")
    return turns[: last + 1]


@dataclass(frozen=True)
class RewardBatch:
    inputs: RewardInputs  # all chosen sides, then all rejected ones
    margins: Tensor  # [pairs]

    @classmethod
    def collate(cls, pairs: Sequence[RewardPair], device: torch.device) -> "RewardBatch":
        inputs = RewardInputs([pair.chosen for pair in pairs] + [pair.rejected for pair in pairs])
        return cls(inputs, torch.tensor([pair.margin for pair in pairs], device=device))
