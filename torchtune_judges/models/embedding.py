"""Describes completions by a frozen text encoder's embeddings, for a judge that learns from few labels."""

import math
import threading
from collections.abc import Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from torchtune_judges.models.judge_models import JudgeModel
from torchtune_judges.records import Rollout

WINDOW_TOKENS = 256  # sentence encoders are seldom trained on more
WINDOWS_A_PASS = 32
LENGTH_SCALE = 0.25  # twice the length counts about as much as a reworded sentence
# Encoders spread their embeddings very differently. Each is scaled so that these texts lie about 1 apart.
YARDSTICK = [
    "The bus was late again, so we walked home in the rain.",
    "Sure! Preheat the oven, then mix the flour with two eggs.",
    "I am sorry, but I cannot tell what caused this error.",
    "Prices rose by 3% in March, which was less than expected.",
]


class Embedder:
    def __init__(self, name: Any, revision: str | None, trust_remote_code: bool, device: Any) -> None:
        self.model = JudgeModel(name, revision, trust_remote_code, device, "embed", torch.float32)
        self.num_features = self.model.config.get_text_config().hidden_size + 2
        self.window = min(WINDOW_TOKENS, self.model.positions, self.model.tokenizer.inner.model_max_length)
        self._lock = threading.Lock()  # a fast tokenizer must not be used by two threads at once

    def memory_bytes(self, device: torch.device, row_tokens: int) -> int:
        return self.model.memory_bytes(device, WINDOWS_A_PASS * self.window)

    def features(self, rollout: Rollout) -> np.ndarray:
        """Returns [completions, features]: an answer's embedding, its likeness to the prompt, and its length.

        A rollout is embedded alone, so that the rounding does not depend on what else a rank holds.
        """
        answers = [completion.answer for completion in rollout.completions]
        distinct = list(dict.fromkeys([rollout.prompt.text, *answers]))
        with self._lock:
            embeddings, scale = self._embed(distinct), self._scale
        own = embeddings[[distinct.index(answer) for answer in answers]]
        lengths = [LENGTH_SCALE * math.log(len(answer) + 10) for answer in answers]
        return np.column_stack([scale * own, scale * own @ embeddings[0], lengths])

    @cached_property
    def _scale(self) -> float:
        distances = [np.linalg.norm(a - b) for a, b in combinations(self._embed(YARDSTICK), 2)]
        return 1 / float(np.mean(distances))

    @torch.no_grad()
    def _embed(self, texts: Sequence[str]) -> np.ndarray:
        """Averages each text's hidden states. A long text is read in several windows, so none is cut.

        All layers count, since a sentence encoder's last one keeps the topic and drops the style.
        """
        model, tokenizer = self.model.module, self.model.tokenizer
        windows = tokenizer.inner(
            [text.encode(errors="replace").decode() or " " for text in texts],
            truncation=True,
            max_length=self.window,
            return_overflowing_tokens=True,
            split_special_tokens=True,
        )
        owners = torch.tensor(windows["overflow_to_sample_mapping"])
        sums = torch.zeros(
            len(texts), self.model.config.get_text_config().num_hidden_layers, self.num_features - 2
        )
        for start in range(0, len(owners), WINDOWS_A_PASS):
            rows = [torch.tensor(ids) for ids in windows["input_ids"][start : start + WINDOWS_A_PASS]]
            ids, mask = (
                torch.nn.utils.rnn.pad_sequence(own, True, padding).to(model.device)
                for own, padding in [(rows, tokenizer.pad_id), (list(map(torch.ones_like, rows)), 0)]
            )
            _, *layers = model(input_ids=ids, attention_mask=mask, output_hidden_states=True).hidden_states
            by_layer = torch.stack([(hidden * mask[..., None]).sum(dim=1) for hidden in layers], dim=1)
            sums.index_add_(0, owners[start : start + len(rows)], by_layer.cpu())
        return F.normalize(sums, dim=2).mean(dim=1).double().numpy()
