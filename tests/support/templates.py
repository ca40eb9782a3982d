"""Tokenizers for the chat templates that TRL's package collects."""

import re
from pathlib import Path

import trl
from transformers import AutoTokenizer, GenerationConfig

from tests.tiny import write_tokenizer
from torchtune_judges.config.schema import EnvironmentConfig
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
