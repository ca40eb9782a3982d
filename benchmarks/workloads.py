"""The work that every trainer is timed on: random weights of real shapes, and prompts of exact lengths."""

import json
import random
from dataclasses import dataclass
from itertools import chain, islice, product
from pathlib import Path
from string import ascii_lowercase as LETTERS

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast


@dataclass(frozen=True)
class Shape:
    model_type: str
    vocab_size: int
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int


SHAPES = {
    "tiny": Shape("llama", 512, 2, 64, 128, 4, 2),
    "smollm2-135m": Shape("llama", 49152, 30, 576, 1536, 9, 3),
    "qwen2.5-0.5b": Shape("qwen2", 151936, 24, 896, 4864, 14, 2),
    "qwen2.5-1.5b": Shape("qwen2", 151936, 28, 1536, 8960, 12, 2),
    "llama3.2-3b": Shape("llama", 128256, 28, 3072, 8192, 24, 8),
}


@dataclass(frozen=True)
class Workload:
    shape: str
    prompts: int
    prompt_tokens: int
    new_tokens: int


WORKLOADS = {
    "tiny": Workload("tiny", 2, 16, 8),
    "cpu": Workload("smollm2-135m", 8, 128, 48),
    "0.5b": Workload("qwen2.5-0.5b", 16, 256, 256),
    "1.5b": Workload("qwen2.5-1.5b", 16, 256, 256),
    "1.5b-long": Workload("qwen2.5-1.5b", 64, 512, 1024),
    "3b": Workload("llama3.2-3b", 8, 256, 256),
}
LEARNING_RATE, BETA = 1e-6, 0.1


def write_model(shape: Shape, folder: Path) -> None:
    """A random model draws its one stop token about once in a vocabulary, so completions run to the cap."""
    torch.manual_seed(0)
    ids = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": 0}
    config = AutoConfig.for_model(
        **vars(shape), **ids, tie_word_embeddings=True, max_position_embeddings=8192
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    # Each token is a space and a word. A byte-level BPE is the one kind that every family loads as is.
    vocabulary, merges = {"<eos>": 0}, []
    for token in ["Ġ", *LETTERS, *(f"Ġ{word}" for word in _words(shape.vocab_size - len(LETTERS) - 2))]:
        vocabulary[token] = len(vocabulary)
        merges += [(token[:-1], token[-1])] if len(token) > 1 else []
    bpe = Tokenizer(models.BPE(vocabulary, merges))
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokens = dict.fromkeys(["eos_token", "pad_token", "unk_token"], "<eos>")
    PreTrainedTokenizerFast(tokenizer_object=bpe, **tokens).save_pretrained(folder)


def _words(count: int) -> list[str]:
    """a, b, ..., z, aa, ab, ...: each word's prefixes come before it."""
    spellings = (product(LETTERS, repeat=length) for length in range(1, 6))
    return ["".join(letters) for letters in islice(chain.from_iterable(spellings), count)]


def write_prompts(work: Workload, rows: int, path: Path) -> None:
    """Random words, so that prompts share no prefix, which only our trainer would profit from."""
    rng, words = random.Random(0), _words(SHAPES[work.shape].vocab_size - len(LETTERS) - 2)
    with path.open("w") as file:
        for _ in range(rows):
            prompt = "".join(f" {word}" for word in rng.choices(words, k=work.prompt_tokens))
            print(json.dumps({"prompt": prompt}), file=file)
