"""Tiny random models of transformers' other families."""

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.models.gptj import modeling_gptj

from tests.tiny import EOS, VOCAB, write_tokenizer

# A config takes those of these that it has.
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "pad_token_id": 0,
    **dict.fromkeys(
        ["intermediate_size", "shared_intermediate_size", "ffn_dim", "intermediate_size_mlp"], 48
    ),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "mamba_n_groups", "n_groups"], 1),
    **dict.fromkeys(["num_experts_per_tok", "linear_num_key_heads"], 2),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "mamba_d_state", "state_size"], 8),
    **dict.fromkeys(["linear_num_value_heads", "mamba_n_heads"], 4),
    **dict.fromkeys(["mamba_d_head", "mamba_chunk_size", "chunk_size"], 16),
}
WINDOW = {"sliding_window": 6}
SLIDING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
LATENT = {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 8,
}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
FAMILIES = {
    # Dense
    "gpt2": {},
    "gpt_neox": {},
    "gptj": {"rotary_dim": 4},
    "opt": {"word_embed_proj_dim": 32},
    "phi": {},
    "phi3": {},
    "olmo2": {},
    "gemma": {},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.2, "embedding_multiplier": 3.0},
    "cohere": {"logit_scale": 0.5},
    "smollm3": {"no_rope_layers": [1, 0]},
    "stablelm": {},
    "glm4": {},
    # With windows and caps
    "starcoder2": WINDOW,
    "olmo3": SLIDING,
    "cohere2": SLIDING,
    "gemma2": SLIDING
    | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 4},
    "gemma3_text": SLIDING,
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": 2 * SLIDING["layer_types"],
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": VOCAB,
        "final_logit_softcapping": 3.0,
        **WINDOW,
    },
    # Mixtures of experts
    "mixtral": WINDOW,
    "qwen2_moe": {},
    "qwen3_moe": {},
    "olmoe": {},
    "granitemoe": {},
    "gpt_oss": SLIDING,
    "deepseek_v3": LATENT | {"num_key_value_heads": 4},
    # With recurrent layers
    "qwen3_5_text": LINEAR | {"rope_parameters": MROPE},
    "qwen3_next": LINEAR,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "position_embedding_type": "rope"},
    "falcon_h1": {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "mamba2": {"num_heads": 8},
    # Multimodal
    "gemma3": {"text_config": "gemma3_text", "vision_config": VISION | {"image_size": 32, "patch_size": 2}},
    "gemma4": {
        "text_config": "gemma4_text",
        "vision_config": VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
    },
    "qwen3_5": {
        "text_config": "qwen3_5_text",
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
            "num_position_embeddings": 4,
            "patch_size": 2,
        },
    },
    "mistral3": {
        "text_config": "mistral",
        "vision_config": VISION | {"model_type": "pixtral", "head_dim": 8},
    },
    # With an attention of their own
    "bloom": {},
    "mpt": {},
}
# In older versions of transformers, GPT-J too takes no attention function.
PADDED = ["bloom", "mpt", *([] if hasattr(modeling_gptj, "ALL_ATTENTION_FUNCTIONS") else ["gptj"])]


def tiny_keys(family):
    known = CONFIG_MAPPING[family]()
    names = {known.attribute_map.get(key, key): value for key, value in SIZES.items()}
    keys = {key: value for key, value in names.items() if key in known.to_dict()} | FAMILIES.get(family, {})
    if text := keys.get("text_config"):
        keys["text_config"] = tiny_keys(text) | {"model_type": text}
    return keys


def auto_class(config):
    return (
        AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText
    )


def write_family(folder, family, dtype=torch.float32, **overrides):
    config = CONFIG_MAPPING[family](**tiny_keys(family) | overrides)
    torch.manual_seed(0)
    is_multimodal = hasattr(config, "vision_config")
    model = (AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM).from_config(config)
    # Norms start at 1 and biases at 0, which would hide a mix-up among them. Stored buffers count too.
    for tensor in model.state_dict().values():
        tensor += 0.15 * torch.randn_like(tensor) if tensor.is_floating_point() else 0
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def load_family(folder, **keys):
    """With eager attention, since transformers' default one leaves out a cap on the scores."""
    keys = {"dtype": torch.float32, "attn_implementation": "eager"} | keys
    return auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, **keys).eval()
