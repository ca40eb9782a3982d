"""Tokenizers for the chat templates that TRL's package collects."""

import re
from pathlib import Path

import torch
import trl
from transformers import AutoTokenizer, GenerationConfig, LlamaConfig, LlamaForCausalLM

from tests.tiny import write_tokenizer
from torchtune_judges.config.blocks import EnvironmentConfig
from torchtune_judges.environments import EnvironmentSpec
from torchtune_judges.models.tokenizer import HuggingFaceTokenizer

FOLDER = Path(trl.__file__).parent / "chat_templates"
NAMES = [path.stem for path in sorted(FOLDER.glob("*.jinja")) if "tool" in path.read_text()]
CONTROL = re.compile(r"<\|\w+\|?>|<\w+\|>|<\uff5c[\w\u2581 ]+\uff5c>|\[/?[A-Z_]{4,}\]|</s>|</assistant>")
# Those at which the real models stop
STOPS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|call|>", "<|return|>", "<turn|>", "<|tool_response>"}
STOPS |= {
    "</s>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "</assistant>",
    "<|eot|>",
    "<|content_model_end_sampling|>",
    "<|endoftext|>",
    "<|end_of_text|>",
}
GLM_STOPS = {"<|user|>", "<|observation|>"}
SPEC = EnvironmentSpec(EnvironmentConfig(tools=["tests.agents.double"]))


def tokenizer_for(template, folder, stops=STOPS):
    """One token per byte, and the template's own markers."""
    write_tokenizer(folder, template)
    inner = AutoTokenizer.from_pretrained(folder)
    end = "<\uff5cend\u2581of\u2581sentence\uff5c>" if "\uff5c" in template else "</s>"
    inner.add_special_tokens({"eos_token": end, "bos_token": "<s>"})
    inner.add_tokens(sorted({*CONTROL.findall(template), *stops}), special_tokens=True)
    inner.save_pretrained(folder)
    GenerationConfig(eos_token_id=inner.convert_tokens_to_ids(sorted(stops))).save_pretrained(folder)
    return HuggingFaceTokenizer(folder)


def trl_tokenizer(name, folder):
    stops = STOPS | (GLM_STOPS if name.startswith("glm") else set())
    return tokenizer_for((FOLDER / f"{name}.jinja").read_text(), folder, stops)


def write_parrot(folder, name, pieces):
    """A model with one of those templates, which writes these pieces in every turn and stops at the last."""
    stops = STOPS | {pieces[-1]}
    tokenizer = tokenizer_for((FOLDER / f"{name}.jinja").read_text(), folder, stops).inner
    tokenizer.add_tokens([piece for piece in pieces if piece not in tokenizer.get_vocab()])
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, **sizes))
    for key, weight in model.named_parameters():
        weight.data.fill_(float("norm" in key))
    # Each piece's embedding points to the next piece, and any other token's to the first.
    embedding, head = model.model.embed_tokens.weight.data, model.lm_head.weight.data
    embedding[:, 0] = 1
    for number, token in enumerate(tokenizer.convert_tokens_to_ids(pieces)):
        head[token, number] = 10
        if number + 1 < len(pieces):
            embedding[token] = torch.eye(32)[number + 1]
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(sorted(stops))
    model.save_pretrained(folder)
    return folder
