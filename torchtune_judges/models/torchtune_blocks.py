"""Opens a config's model, from `pretrained` or torchtune's `model:`, `tokenizer:` and `checkpointer:` blocks.

The model block decides the architecture and the checkpointer supplies the weights. The config that is
exported is derived from the block, so `final/` computes what was trained.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torchtune import modules
from torchtune.data import Message as TuneMessage
from torchtune.models.convert_weights import tune_to_hf
from torchtune.models.llama3_1 import Llama3ScaledRoPE
from torchtune.models.qwen2 import Qwen2RotaryPositionalEmbeddings, qwen2_tune_to_hf
from transformers import AutoConfig

from torchtune_judges.config.components import bind, build
from torchtune_judges.config.schema import ModelKeys, RunConfig
from torchtune_judges.errors import InputError
from torchtune_judges.models.base import LazyWeights
from torchtune_judges.models.files import ModelFiles
from torchtune_judges.models.native import FAMILIES, Architecture
from torchtune_judges.models.reward_models import open_reward_model
from torchtune_judges.models.source import DTYPES, ModelSource, open_pretrained, read_generator_config
from torchtune_judges.models.tokenizer import (
    ChatTokenizer,
    HuggingFaceTokenizer,
    answer_tags,
    configured_stop_ids,
    has_tokenizer,
    stop_token_id,
)
from torchtune_judges.processes import World
from torchtune_judges.records import Message
from torchtune_judges.storage.run_folder import RunFolder

SUPPORTED_MODULES = {
    modules.TransformerDecoder,
    modules.TransformerSelfAttentionLayer,
    modules.MultiHeadAttention,
    modules.FeedForward,
    modules.RMSNorm,
    modules.RotaryPositionalEmbeddings,
    Llama3ScaledRoPE,
    Qwen2RotaryPositionalEmbeddings,
    *(getattr(torch.nn, name) for name in ("Embedding", "Identity", "Linear", "ModuleList", "SiLU")),
}


def open_model(cfg: RunConfig, world: World | None = None, may_untie: bool = True) -> ModelSource:
    """Opens the model that a config names, by `pretrained` or by torchtune's blocks."""
    return _for_run(_open(cfg, world, may_untie), cfg)


def open_model_to_score(cfg: RunConfig, world: World) -> ModelSource:
    """Opens the model that a config names as a reward model."""
    if cfg.pretrained is None or cfg.model or cfg.tokenizer or cfg.checkpointer:
        raise InputError("pretrained: a reward model starts from a hub id or a folder, without other blocks.")
    source = open_reward_model(
        cfg.pretrained, cfg.pretrained_revision, cfg.trust_remote_code, cfg.seed, world
    )
    return _for_run(source, cfg)


def _for_run(source: ModelSource, cfg: RunConfig) -> ModelSource:
    rows, is_qlora = source.arch.vocab_size, cfg.lora is not None and cfg.lora.quantize_base
    # The exported model stops at these, so they must end the completions of every part of a mixture.
    stop_ids = cfg.sampling.by_part.map(
        lambda own: frozenset(stop_token_id(token, source.tokenizer, rows) for token in own.stop_tokens)
    )
    return replace(
        source,
        stop_ids=frozenset.intersection(*stop_ids),
        export_dtype=DTYPES.get(cfg.export_dtype or ""),
        quantized_base=RunFolder(cfg.output_dir).base.absolute() if is_qlora else None,
    )


def _open(cfg: ModelKeys, world: World | None, may_untie: bool) -> ModelSource:
    blocks = [key for key in ("model", "tokenizer", "checkpointer") if getattr(cfg, key)]
    if cfg.pretrained is not None:
        if blocks:
            raise InputError(f"pretrained: set either this or the {blocks[0]} block. Try pretrained=null.")
        revision = cfg.pretrained_revision
        return open_pretrained(
            cfg.pretrained, "pretrained", revision, world, may_untie, cfg.trust_remote_code
        )
    model_block, checkpointer = cfg.model, cfg.checkpointer
    if not (model_block and checkpointer):
        raise InputError("pretrained: set a hub id or a folder, or else give model and checkpointer blocks.")

    bind(checkpointer, "checkpointer")
    folder = Path(checkpointer["checkpoint_dir"])
    with torch.device("meta"):
        model = build(model_block, "model")
    config, changes = _describe(model, model_block["_component_"], folder)
    arch = Architecture.from_config(config)

    @cache
    def weights() -> LazyWeights:
        state = build(checkpointer, "checkpointer").load_checkpoint()["model"]
        if unused := state.keys() - model.state_dict().keys() - {"output.weight"}:
            raise InputError(f"checkpointer: the model block has no place for the tensor {min(unused)}.")
        convert = qwen2_tune_to_hf if config.model_type == "qwen2" else tune_to_hf
        state = convert(state, arch.num_heads, arch.num_kv_heads, arch.dim, head_dim=arch.head_dim)
        return {name: tensor.detach for name, tensor in state.items()}

    tokenizer: ChatTokenizer
    if cfg.tokenizer is None:
        tokenizer = HuggingFaceTokenizer(folder, embedding_rows=arch.vocab_size)
    else:
        tokenizer = TorchtuneTokenizer(build(cfg.tokenizer, "tokenizer"), folder, arch.vocab_size)
    return ModelSource(folder, config, arch, tokenizer, weights, changes=changes)


def _describe(model: Any, name: str, folder: Path) -> tuple[Any, dict[str, Any]]:
    """Returns the folder's transformers config with the model block's values applied, and those values."""
    if foreign := {type(module) for module in model.modules()} - SUPPORTED_MODULES:
        raise InputError(
            f"model: {name} is not supported, as it holds a {min(kind.__name__ for kind in foreign)}. "
            "Supported: torchtune's Llama, Mistral and Qwen2 models, with a `lora` block for LoRA. "
            "For any other model, use `pretrained`."
        )
    try:
        stored = read_generator_config(ModelFiles(folder)).to_dict()
    except InputError as error:
        raise InputError(f"checkpointer.checkpoint_dir: {folder}: {error}") from None
    attention = model.layers[0].attn
    rope = attention.pos_embeddings
    is_qwen2 = isinstance(rope, Qwen2RotaryPositionalEmbeddings)
    if stored["model_type"] not in FAMILIES or is_qwen2 != (stored["model_type"] == "qwen2"):
        raise InputError(f'model: {name} does not fit {folder}, whose type is "{stored["model_type"]}".')
    rope_parameters = {"rope_type": "default", "rope_theta": float(rope.base)}
    if isinstance(rope, Llama3ScaledRoPE) and rope.scale_factor != 1:
        rope_parameters |= {
            "rope_type": "llama3",
            "factor": float(rope.scale_factor),
            "low_freq_factor": float(rope.low_freq_factor),
            "high_freq_factor": float(rope.high_freq_factor),
            "original_max_position_embeddings": rope.old_context_len,
        }
    had_layer_types = stored.pop("layer_types", None) is not None
    changes = {
        "vocab_size": model.tok_embeddings.num_embeddings,
        "num_hidden_layers": len(model.layers),
        "hidden_size": attention.embed_dim,
        "intermediate_size": model.layers[0].mlp.w1.out_features,
        "num_attention_heads": attention.num_heads,
        "num_key_value_heads": attention.num_kv_heads,
        "head_dim": attention.head_dim,
        "rms_norm_eps": model.norm.eps,
        "tie_word_embeddings": isinstance(model.output, modules.TiedLinear),
        "max_position_embeddings": model.max_seq_len,
        "rope_parameters": rope_parameters,
    }
    config = AutoConfig.for_model(**stored | changes)
    return config, changes | ({"layer_types": config.layer_types} if had_layer_types else {})


class TorchtuneTokenizer:
    """A torchtune tokenizer as a `ChatTokenizer`. Exports use the Hugging Face tokenizer in `folder`."""

    def __init__(self, inner: Any, folder: Path, embedding_rows: int) -> None:
        if not has_tokenizer(folder):
            raise InputError(
                f"checkpointer.checkpoint_dir: {folder} has no tokenizer.json, which final/ needs. "
                "Download the model's whole Hugging Face folder."
            )
        self.inner = inner
        self.embedding_rows = embedding_rows
        # It would silently truncate a long prompt. dataset.max_prompt_tokens drops and counts those instead.
        inner.max_seq_len = None
        self._special: dict[str, int] = getattr(inner, "special_tokens", {})
        self.pad_id = inner.pad_id or 0
        self.stop_ids = frozenset([*inner.stop_tokens, *configured_stop_ids(folder)])
        structural = {*self.stop_ids, inner.bos_id, inner.eos_id}
        self.answer_tags = answer_tags({token: text for text, token in self._special.items()}, structural)
        self._hidden_ids = {*self._special.values(), inner.bos_id, inner.eos_id} - self.answer_tags
        parameters = inspect.signature(inner.tokenize_messages).parameters
        self._open_ended = {"add_end_tokens" if "add_end_tokens" in parameters else "add_eos": False}
        # Qwen's tokenizers turn special-token text into special tokens, and cannot be told not to.
        self._reserved = [text for text, i in self._special.items() if self._encode(text) == [i]]

    def _encode(self, text: str) -> list[int]:
        return self.inner.encode(text, add_bos=False, add_eos=False)

    def encode_chat(self, messages: list[Message], options: Mapping[str, Any]) -> tuple[list[int], str]:
        if options:
            raise InputError(
                f"a torchtune tokenizer takes no {min(options)} for its template. Use `pretrained`."
            )
        for text in self._reserved:
            if any(text in message["content"] for message in messages):
                raise InputError(f"this torchtune tokenizer cannot keep {text} as text. Use `pretrained`.")
        turns = [TuneMessage(m["role"].replace("tool", "ipython"), m["content"]) for m in messages]
        turns.append(TuneMessage("assistant", ""))
        if self._special:
            ids, _ = self.inner.tokenize_messages(turns, **self._open_ended)
        else:  # Mistral's and Llama 2's would leave the EOS off every answer, and not only off the last
            ids = self.inner.tokenize_messages(turns)[0][:-1]
        return ids, self._text(ids)

    def _text(self, ids: list[int]) -> str:
        return self.inner.decode(ids, **({"skip_special_tokens": False} if self._special else {}))

    def token_id(self, token: str) -> int | None:
        ids = [self._special[token]] if token in self._special else self._encode(token)
        return ids[0] if len(ids) == 1 else None

    def decode(self, token_ids: Sequence[int]) -> str:
        # A model's output layer can be wider than its tokenizer's vocabulary.
        size = getattr(self.inner, "vocab_size", None) or len(self.inner.encoder)
        return self._text([i for i in token_ids if i < size and i not in self._hidden_ids])
