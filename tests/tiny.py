"""Tiny random models, and plain implementations on top of transformers to compare with."""

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

from torchtune_judges.data import PromptBatch
from torchtune_judges.models import Decoder
from torchtune_judges.models.weights import load_weights
from torchtune_judges.records import Prompt

CPU = torch.device("cpu")
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = 2
VOCAB = 259
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if think %}<think>{% endif %}{% endif %}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
FAMILIES = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True},
    "llama3": {"model_type": "llama", "rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": False},
    "llama-biased": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "mistral": {"model_type": "mistral", "head_dim": 16, "sliding_window": 512},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen2-yarn": {"model_type": "qwen2", "rope_parameters": YARN},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
}


def write_tokenizer(folder, chat_template=CHATML):
    """One token per byte. As in many chat models, it pads with its end-of-turn token."""
    vocabulary = {token: i for i, token in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    bpe = Tokenizer(models.BPE(vocabulary, []))
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    bpe.add_special_tokens(SPECIAL)
    tokens = {"eos_token": SPECIAL[EOS], "pad_token": SPECIAL[EOS], "chat_template": chat_template}
    PreTrainedTokenizerFast(tokenizer_object=bpe, **tokens).save_pretrained(folder)
    bpe.model.save(str(folder))


def write_model(folder, family="llama", chat_template=CHATML, **overrides):
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "bos_token_id": None,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes | FAMILIES[family] | overrides))
    # Norms start at 1 and biases at 0, which would hide a mix-up among them.
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    write_tokenizer(folder, chat_template)
    return folder


def write_classifier(folder, family="bert", **overrides):
    """An encoder with two labels and no chat template, or a decoder with one output and no pad id."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    keys = (
        {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
        if family == "bert"
        else {"num_labels": 1, "pad_token_id": None}
    )
    config = AutoConfig.for_model(
        family,
        vocab_size=VOCAB,
        initializer_range=0.5,
        **sizes,
        **{"max_position_embeddings": 128} | keys | overrides,
    )
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    write_tokenizer(folder, None if "bert" in family else CHATML)
    return folder


def load_hf(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()


def load_decoder(source, device=CPU):
    model = Decoder(source.arch, device).to_empty(device=device)
    load_weights(model, source.weights())
    return model


def prompt_batch(token_lists, rows=None):
    rows = rows or range(len(token_lists))
    messages = [{"role": "user", "content": ""}]
    prompts = [
        Prompt("", messages, token_ids=ids, row=row) for row, ids in zip(rows, token_lists, strict=True)
    ]
    return PromptBatch.collate(prompts, pad_id=EOS)


def random_ids(rng, shortest, longest):
    return [rng.randrange(VOCAB) for _ in range(rng.randint(shortest, longest))]


def plain_logprobs(model, prompt_ids, completion_ids, temperature=1.0):
    """Each completion token's log-prob, from one unpadded pass through a transformers model."""
    ids = torch.tensor([[*prompt_ids, *completion_ids]], device=model.device)
    logits = model(ids).logits[0, len(prompt_ids) - 1 : -1].float()
    return (logits / temperature).log_softmax(-1).gather(1, ids[0, len(prompt_ids) :, None])[:, 0]


def plain_dpo_loss(policy, reference, pairs, beta=0.1, temperature=1.0):
    """The mean DPO loss over (prompt ids, chosen ids, rejected ids), one sequence at a time."""

    def log_ratio(prompt, completion):
        frozen = plain_logprobs(reference, prompt, completion, temperature).sum().detach()
        return plain_logprobs(policy, prompt, completion, temperature).sum() - frozen

    return sum(-F.logsigmoid(beta * (log_ratio(p, c) - log_ratio(p, r))) for p, c, r in pairs) / len(pairs)
