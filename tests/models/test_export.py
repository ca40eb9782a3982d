"""`final/` is the source's folder with new weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken
from transformers import AutoTokenizer, GenerationConfig

from tests.support.parity import assert_same_logits
from tests.tiny import EOS, load_decoder, load_hf, write_model
from torchtune_judges.cli import main
from torchtune_judges.models import open_pretrained


def edit(path, *dropped, **keys):
    record = {key: value for key, value in json.loads(path.read_text()).items() if key not in dropped}
    path.write_text(json.dumps(record | keys))
    return record | keys


def test_the_sources_own_keys_and_files_are_kept(new_run, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    config = edit(folder / "config.json", "rope_parameters", "dtype", rope_theta=1e6, torch_dtype="bfloat16")
    edit(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    (folder / "trainer_state.json").write_text("{}")
    run = new_run(model=folder).train()
    main(["export", str(run.output / "checkpoints/step_000003"), str(tmp_path / "exported")])
    for final in (run.output / "final", tmp_path / "exported"):
        assert json.loads((final / "config.json").read_text()) == config | dict.fromkeys(
            ["dtype", "torch_dtype"], "float32"
        )
        for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "vocab.json"):
            assert (final / name).read_bytes() == (folder / name).read_bytes()
        assert GenerationConfig.from_pretrained(final).eos_token_id == [EOS, *range(3, 33)]
        assert not (final / "trainer_state.json").exists()


@pytest.mark.parametrize("differs", [False, True])
def test_a_stored_output_layer_is_read_as_transformers_reads_it(new_run, model, tmp_path, differs):
    path = shutil.copytree(model, tmp_path / "model") / "model.safetensors"
    weights = load_file(path)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].roll(int(differs), 0)
    save_file(weights, path, {"format": "pt"})
    source = open_pretrained(str(path.parent))
    assert source.arch.tied_embeddings != differs
    assert_same_logits(load_decoder(source), load_hf(path.parent))
    run = new_run(model=path.parent).set("optimizer.lr=0").train()
    assert torch.equal(load_hf(run.output / "final").lm_head.weight, weights["lm_head.weight"])


def test_a_base_model_and_its_export_stop_at_the_templates_end_of_turn(new_run, tmp_path):
    folder = write_model(tmp_path / "model", eos_token_id=0)
    edit(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    (folder / "generation_config.json").unlink()
    run = new_run(model=folder, sampling={"max_new_tokens": 4})
    assert run.recipe().run.sampler.stops.ids == {0, EOS}
    assert GenerationConfig.from_pretrained(run.train().output / "final").eos_token_id == [0, EOS]


def test_an_answers_tags_stay_in_its_text_and_turn_markers_do_not(tmp_path):
    template = "{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"
    template += "{{ '<think>' if add_generation_prompt }}"
    tokenizer = AutoTokenizer.from_pretrained(write_model(tmp_path, chat_template=template))
    kept, hidden = (
        ["<think>", "</think>", "[PLAN]", "[/PLAN]", "<|begin_of_thought|>"],
        ["[INST]", "[/INST]", "<|x|>"],
    )
    tokenizer.add_tokens([AddedToken(text, special=True) for text in kept + hidden])
    tokenizer.save_pretrained(tmp_path)
    ids = tokenizer.convert_tokens_to_ids([*hidden, *kept, "<|im_end|>", "<|endoftext|>"])
    ours = open_pretrained(str(tmp_path)).tokenizer
    assert ours.decode(ids) == "".join(kept)
    for role, count in [("assistant", 2), ("user", 1)]:  # the template writes one itself
        encoded, _ = ours.encode_chat([{"role": role, "content": "<think>"}], {})
        assert encoded.count(tokenizer.convert_tokens_to_ids("<think>")) == count
