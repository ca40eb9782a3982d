import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.support.parity import assert_same_logits, pack
from tests.tiny import CHATML, FAMILIES, load_decoder, load_hf
from torchtune_judges.errors import InputError
from torchtune_judges.kernels import REFERENCE_KERNELS
from torchtune_judges.models import logprobs, open_pretrained
from torchtune_judges.training.export import export_model


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers_before_training_and_after_export(model_of, new_run, family):
    folder = model_of(family)
    assert_same_logits(load_decoder(open_pretrained(str(folder))), load_hf(folder))

    run = new_run(model=folder, max_steps=2)
    recipe = run.recipe()
    recipe.train()
    export_model(recipe.run.policy, recipe.run.source, run.output / "final", recipe.run.world)
    exported = load_hf(run.output / "final", dtype="auto")
    assert_same_logits(recipe.run.policy, exported)
    assert not torch.equal(exported.lm_head.weight, load_hf(folder).lm_head.weight)
    assert AutoTokenizer.from_pretrained(run.output / "final").chat_template == CHATML


def test_an_older_folder_in_bf16_shards_loads_and_exports_as_fp32(model_of, new_run, tmp_path):
    folder = shutil.copytree(
        model_of("llama3"), tmp_path / "old", ignore=shutil.ignore_patterns("*.safetensors")
    )
    load_hf(model_of("llama3"), torch.bfloat16).save_pretrained(folder, max_shard_size="20KB")
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "torch_dtype": config.pop("dtype")}
    (folder / "config.json").write_text(json.dumps(config))
    assert_same_logits(load_decoder(open_pretrained(str(folder))), load_hf(folder))
    assert load_hf(new_run(model=folder).train().output / "final", dtype="auto").dtype == torch.float32


@pytest.mark.parametrize("seed", range(30))
def test_packing_holds_each_distinct_prefix_once(seed):
    rng = random.Random(seed)
    rows = [[rng.choice([0, 2]) for _ in range(rng.randint(1, 6))] for _ in range(rng.randint(1, 8))]
    packed = pack(rows)
    numbers = {}
    for row, cells in zip(rows, packed.cell_to_token.tolist(), strict=True):
        for position, token in enumerate(row):
            assert numbers.setdefault(tuple(row[: position + 1]), cells[position]) == cells[position]
            assert (packed.tokens[cells[position]], packed.positions[cells[position]]) == (token, position)
    assert sorted(numbers.values()) == list(range(len(packed.tokens)))
    assert packed.cell_to_token.flatten()[packed.token_to_cell].tolist() == list(range(len(packed.tokens)))


@pytest.mark.parametrize("elements", [1, 2**22])
def test_chunked_logprobs_and_their_gradients_match_log_softmax(monkeypatch, elements):
    monkeypatch.setitem(logprobs.CHUNK_ELEMENTS, "cpu", elements)
    torch.manual_seed(0)
    inputs = (torch.randn(9, 16, requires_grad=True), torch.randn(200, 16, requires_grad=True))
    targets, upstream = torch.tensor([0, 63, 64, 65, 127, 128, 191, 192, 199]), torch.randn(9)
    ours = logprobs.Head(inputs[1]).logprobs(inputs[0], targets, 0.7, REFERENCE_KERNELS)
    plain = (inputs[0] @ inputs[1].T / 0.7).log_softmax(1)[range(9), targets]
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(value, inputs, upstream) for value in (ours, plain)))


def test_the_stored_context_is_one_window_though_a_run_may_go_beyond(model_of):
    arch = open_pretrained(str(model_of("mistral"))).arch
    assert (arch.fingerprint["context"], arch.max_length) == (512, 1024)


def test_a_missing_tensor_is_named(model, tmp_path):
    path = shutil.copytree(model, tmp_path / "model") / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(path).items() if "1.mlp.up" not in k}, path)
    with pytest.raises(InputError, match=r"model\.layers\.1\.mlp\.up_proj\.weight"):
        load_decoder(open_pretrained(str(path.parent)))
