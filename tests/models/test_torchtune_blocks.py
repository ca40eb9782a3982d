import base64
import json

import pytest
import sentencepiece
import torch
from torchtune import config
from torchtune.data import Message

from tests.tiny import SPECIAL, VOCAB, load_hf, write_model
from torchtune_judges.config.components import locate
from torchtune_judges.errors import InputError
from torchtune_judges.models.torchtune_blocks import TorchtuneTokenizer

SIZES = {"num_layers": 2, "num_heads": 4, "num_kv_heads": 2, "embed_dim": 32, "intermediate_dim": 48}


def blocks(folder, builder, model_type, tmp_path, **model_keys):
    return {
        "pretrained": None,
        "model": {"_component_": f"torchtune.models.{builder}", "vocab_size": VOCAB, "max_seq_len": 256}
        | SIZES
        | model_keys,
        "checkpointer": {
            "_component_": "torchtune.training.FullModelHFCheckpointer",
            "checkpoint_dir": str(folder),
            "checkpoint_files": ["model.safetensors"],
            "output_dir": str(tmp_path / "run/out"),
            "model_type": model_type,
        },
    }


def with_blocks(new_run, keys):
    run = new_run(**{key: value for key, value in keys.items() if key != "model"})
    run.config.model = keys["model"]
    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "builder", "model_type", "keys"),
    [
        ("llama", "llama3_2.llama3_2", "LLAMA3_2", {"rope_base": 500}),
        ("llama3", "llama3.llama3", "LLAMA3", {}),
        ("qwen2", "qwen2.qwen2", "QWEN2", {"tie_word_embeddings": True}),
        ("qwen2-yarn", "qwen2.qwen2", "QWEN2", {}),
    ],
)
def test_the_export_computes_what_torchtunes_model_does(
    model_of, new_run, tmp_path, family, builder, model_type, keys
):
    run = with_blocks(new_run, blocks(model_of(family), builder, model_type, tmp_path, **keys))
    run.set("optimizer.lr=0").train()
    theirs = config.instantiate(run.config.model)
    theirs.load_state_dict(config.instantiate(run.config.checkpointer).load_checkpoint()["model"])
    ids = torch.arange(100)[None]
    torch.testing.assert_close(load_hf(run.output / "final")(ids).logits, theirs(ids), atol=1e-4, rtol=0)
    assert run.metrics[0]["num_pairs"] > 0


def test_a_qwen_tokenizer_block_gives_the_chat_templates_ids(model_of, new_run, tmp_path):
    folder = model_of("qwen2")
    special = tmp_path / "special.json"
    special.write_text(json.dumps({"added_tokens": [{"id": i, "content": t} for i, t in enumerate(SPECIAL)]}))
    keys = blocks(folder, "qwen2.qwen2", "QWEN2", tmp_path, tie_word_embeddings=True)
    keys["tokenizer"] = {
        "_component_": "torchtune.models.qwen2.qwen2_tokenizer",
        "path": str(folder / "vocab.json"),
        "merges_file": str(folder / "merges.txt"),
        "special_tokens_path": str(special),
        "max_seq_len": 5,
    }
    run = with_blocks(new_run, keys)
    messages = [{"role": "user", "content": "Hi there"}]
    expected = new_run("hf", model=folder).recipe().run.source.tokenizer.encode_chat(messages, {})
    assert run.recipe().run.source.tokenizer.encode_chat(messages, {}) == expected
    assert len(run.train().metrics) == 3


def test_a_llama_tokenizer_block_opens_the_assistants_turn(new_run, tmp_path):
    folder = write_model(tmp_path / "model", vocab_size=512)
    vocabulary = tmp_path / "tokenizer.model"
    vocabulary.write_text("".join(f"{base64.b64encode(bytes([i])).decode()} {i}\n" for i in range(256)))
    names = ["begin_of_text", "end_of_text", "start_header_id", "end_header_id", "eom_id", "eot_id"]
    names += ["python_tag", "finetune_right_pad_id", "step_id", "image"]
    special = tmp_path / "special.json"
    special.write_text(
        json.dumps({"added_tokens": [{"id": 256 + i, "content": f"<|{n}|>"} for i, n in enumerate(names)]})
    )
    keys = blocks(folder, "llama3_2.llama3_2", "LLAMA3_2", tmp_path, vocab_size=512)
    keys["tokenizer"] = {
        "_component_": "torchtune.models.llama3.llama3_tokenizer",
        "path": str(vocabulary),
        "special_tokens_path": str(special),
    }
    run = with_blocks(new_run, keys)
    ids, _ = run.recipe().run.source.tokenizer.encode_chat([{"role": "user", "content": "Hi"}], {})
    assert ids == [256, 258, *b"user", 259, *b"\n\nHi", 261, 258, *b"assistant", 259, *b"\n\n"]
    assert len(run.train().metrics) == 3


def test_an_unsupported_model_block_is_refused_by_name(model, new_run, tmp_path):
    keys = blocks(model, "gemma.gemma", "GEMMA", tmp_path, head_dim=8)
    with pytest.raises(InputError, match=r"torchtune\.models\.gemma\.gemma is not supported"):
        with_blocks(new_run, keys).recipe()


@pytest.mark.parametrize("family", ["mistral", "llama2"])
def test_a_sentencepiece_tokenizer_encodes_a_chat_as_torchtune_does(model, tmp_path, family):
    texts = iter(["[INST] one two three [/INST]"] * 9)
    options = {"model_prefix": str(tmp_path / "pieces"), "vocab_size": 30, "hard_vocab_limit": False}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=texts, minloglevel=2, **options)
    inner = locate(f"torchtune.models.{family}.{family}_tokenizer", "")(str(tmp_path / "pieces.model"))
    turns = [("user", "one"), ("assistant", "two"), ("user", "three")]
    ids, _ = TorchtuneTokenizer(inner, model, inner.vocab_size).encode_chat(
        [{"role": r, "content": c} for r, c in turns], {}
    )
    answered, _ = inner.tokenize_messages([Message(*turn) for turn in [*turns, ("assistant", "one")]])
    assert ids == answered[: len(ids)] and ids.count(inner.eos_id) == 1
