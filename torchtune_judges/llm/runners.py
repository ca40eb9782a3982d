"""Runs a judge's language model: with our packed pass and sampler if they can, and else with transformers."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torchtune.data import left_pad_sequence
from transformers import GenerationConfig

from torchtune_judges.config import SamplingConfig
from torchtune_judges.data import PromptBatch
from torchtune_judges.errors import InputError
from torchtune_judges.kernels import Kernels
from torchtune_judges.kernels.reference import attention_by_run
from torchtune_judges.models.judge_models import LOADING, JudgeModel
from torchtune_judges.models.packing import pad
from torchtune_judges.models.source import ModelSource, open_model_files
from torchtune_judges.records import Prompt
from torchtune_judges.sampling.local.sampler import LocalSampler

log = logging.getLogger(__name__)

Row = list[int]
DECODING_ROWS = 32


class Written(NamedTuple):
    ids: Row  # without the stop token
    is_truncated: bool


class PackedRunner:
    """Computes each shared prefix once. The weights load at first use, after a run's checks."""

    shares_prefixes = True

    def __init__(self, model: JudgeModel, source: ModelSource, new_tokens: int) -> None:
        self.model = model
        self.source = source
        self.new_tokens = new_tokens
        self.context = source.arch.max_length

    def cache_bytes(self, length: int) -> int:
        entry = self.source.arch.cache_entry_bytes(self.model.place[1].itemsize)
        return int(DECODING_ROWS * length * entry) if self.new_tokens else 0

    @cached_property
    def sampler(self) -> LocalSampler:
        # A judge may run beside training, in a thread, where no CUDA graph can be captured.
        cfg = SamplingConfig(max_new_tokens=max(1, self.new_tokens), temperature=0, cuda_graphs=False)
        with LOADING, self.model.naming_the_model():
            arch, tokenizer, place = self.source.arch, self.model.tokenizer, self.model.place
            sampler = LocalSampler(arch, tokenizer, cfg, *place, max_rows=DECODING_ROWS, keep_cache=False)
            sampler.engine.load_files(self.source.weights())
        sampler.engine.model.kernels = Kernels(packed_attention=attention_by_run)
        return sampler

    def next_token_logits(self, rows: Sequence[Row]) -> Tensor:
        return self.sampler.engine.next_token_logits(pad(rows), torch.tensor([len(row) for row in rows]))

    def generate(self, rows: Sequence[Row], batch_size: int) -> list[Written]:
        prompts = [Prompt("", [], token_ids=row) for row in rows]
        batch = PromptBatch.collate(prompts, self.model.tokenizer.pad_id)
        completions = (rollout.completions[0] for rollout in self.sampler.sample(batch, (0,), num_samples=1))
        return [_written(one.token_ids, self.model) for one in completions]


class TransformersRunner:
    """Computes each question by itself. It serves adapters, quantized weights and unusual architectures."""

    shares_prefixes = False

    def __init__(self, model: JudgeModel, new_tokens: int) -> None:
        self.model = model
        self.new_tokens = new_tokens
        self.context = model.context

    def cache_bytes(self, length: int) -> int:
        return 0

    def _padded(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        ids = left_pad_sequence([torch.tensor(row) for row in rows], True, -1).to(self.model.module.device)
        return {"input_ids": ids.clamp(min=0), "attention_mask": ids >= 0}

    @torch.no_grad()
    def next_token_logits(self, rows: Sequence[Row]) -> Tensor:
        inputs = self._padded(rows)
        positions = (inputs["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
        options = self.model.accepted(position_ids=positions, logits_to_keep=1)
        return self.model.module(**inputs, use_cache=False, **options).logits[:, -1]

    def generate(self, rows: Sequence[Row], batch_size: int) -> list[Written]:
        tokenizer, written = self.model.tokenizer, []
        greedy = GenerationConfig(
            max_new_tokens=self.new_tokens,
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=sorted(tokenizer.stop_ids),
            pad_token_id=tokenizer.pad_id,
        )
        for start in range(0, len(rows), batch_size):
            inputs = self._padded(rows[start : start + batch_size])
            outputs = self.model.module.generate(**inputs, generation_config=greedy)
            written += [
                _written(ids, self.model) for ids in outputs[:, inputs["input_ids"].shape[1] :].tolist()
            ]
        return written


def _written(ids: Sequence[int], model: JudgeModel) -> Written:
    end = next((index for index, token in enumerate(ids) if token in model.tokenizer.stop_ids), None)
    return Written(list(ids[:end]), end is None)


def choose_runner(model: JudgeModel, new_tokens: int) -> PackedRunner | TransformersRunner:
    try:
        if model.adapter is not None:
            raise InputError("It is an adapter, which you could merge.")
        if getattr(model.config, "quantization_config", None) or not model.files.tensor_names():
            raise InputError("Its weights are quantized, or not in safetensors files.")
        with LOADING:
            return PackedRunner(
                model, open_model_files(model.files, may_untie=True, will_run=True), new_tokens
            )
    except InputError as reason:
        log.info(f'The judge "{model.name}" runs in transformers, which is slower. {reason}')
        return TransformersRunner(model, new_tokens)
