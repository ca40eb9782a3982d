"""Whole runs on transformers' other families."""

import json
import shutil
import weakref

import peft
import pytest
import torch
from safetensors.torch import load_file
from torchtune_judges.recipes import evaluate
from transformers import AutoModelForImageTextToText

from tests.runs import assert_same_run, assert_same_weights
from tests.support.blocks import BY_COLUMN, SMALL
from tests.support.families import load_family, write_family
from tests.support.learning import assert_learns_to_be_brief, learning_run
from tests.support.resuming import KEYS, crashed_copy
from tests.support.updates import as_ids, random_pairs
from tests.tiny import load_hf, plain_dpo_loss, write_tokenizer
from torchtune_judges.cli import main
from torchtune_judges.config import parse_config
from torchtune_judges.data import Position
from torchtune_judges.errors import InputError
from torchtune_judges.models import weights as shards
from torchtune_judges.processes import World

pytestmark = pytest.mark.slow

SGD = {"_component_": "torch.optim.SGD", "lr": 0.1}
KINDS = {
    "dense": ("gpt_neox", {}),
    "sliding": ("gemma4_text", {"enable_activation_checkpointing": True}),
    "capped": ("gemma2", {"reference": {"sync_every_n_steps": 2, "mix": 0.5}}),
    "experts": ("deepseek_v3", {}),
    "recurrent": ("qwen3_next", {"enable_activation_checkpointing": True}),
    "multimodal": ("gemma3", {}),
    "padded": ("bloom", {}),
    "lora": ("granitemoehybrid", {"lora": {"rank": 2, "quantize_base": True}}),
}


@pytest.mark.parametrize(("family", "own"), KINDS.values(), ids=KINDS)
def test_each_kind_trains_on_two_processes_as_on_one_and_resumes_exactly(new_run, model_of, family, own):
    keys = KEYS | {"model": model_of(family), "judge": BY_COLUMN, "optimizer": SGD, "epochs": 1} | own
    keys |= {"max_steps": 2}
    two = new_run("two", batch_size=2, **keys).warm(processes=2)
    assert_same_weights(two.weights, new_run("one", **keys).train().weights, atol=1e-5)
    assert max(line["sampler_gap"] for line in two.metrics) < 1e-5

    whole, resumed = (new_run(name, batch_size=2, dtype="bf16", **keys) for name in ("whole", "resumed"))
    assert_same_run(crashed_copy(whole.warm(processes=2), resumed, 1).warm(processes=2), whole)
    assert max(line["sampler_gap"] for line in whole.metrics) < 0.05


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen2_moe", "lfm2", "qwen3_5", "mistral3", "bloom"])
def test_final_is_what_a_plain_loop_trains_and_a_checkpoint_exports(new_run, model_of, tmp_path, family):
    folder = shutil.copytree(model_of(family), tmp_path / "model")
    run = new_run(model=folder, optimizer=SGD, judge=BY_COLUMN, max_steps=1)
    recipe, policy, reference = run.recipe(), load_family(folder), load_family(folder)
    for step in range(2):
        pairs = random_pairs(step, 3)
        recipe.run.learner.update(pairs, recipe.loss_step)
        plain_dpo_loss(policy, reference, as_ids(pairs)).backward()
        torch.optim.SGD(policy.parameters(), lr=0.1).step()
        policy.zero_grad()
    recipe.run.checkpoints.commit_step(Position(step=1))
    recipe.run.checkpoints.save()
    recipe.run.reporter.summarize = lambda: None
    recipe.run.finish()
    assert_same_weights(load_family(run.output / "final").state_dict(), policy.state_dict(), atol=1e-5)
    assert run.weights.keys() == load_file(folder / "model.safetensors").keys()

    shutil.rmtree(folder)
    main(["export", str(run.output / "checkpoints/step_000001"), str(tmp_path / "exported")])
    assert_same_weights(load_file(tmp_path / "exported/model.safetensors"), run.weights)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_multimodal_models_other_weights_and_files_reach_final_untouched(
    new_run, model_of, tmp_path, family
):
    folder = shutil.copytree(model_of(family), tmp_path / "model")
    (folder / "preprocessor_config.json").write_text("{}")
    run = new_run(model=folder, judge=BY_COLUMN, dtype="bf16").set("optimizer.weight_decay=0.1").train()
    for name, start in load_file(folder / "model.safetensors").items():
        is_text = "language_model" in name or "lm_head" in name
        assert run.weights[name].dtype == (torch.bfloat16 if is_text else torch.float32)
        assert torch.equal(run.weights[name], start) != is_text
    assert (run.output / "final/preprocessor_config.json").exists()


@pytest.mark.parametrize(
    ("family", "keys"), [("gpt2", {}), ("qwen2_moe", {}), ("gemma3", {}), ("lfm2", {"lora": {"rank": 2}})]
)
def test_best_can_be_the_starting_model(new_run, model_of, family, keys):
    ties = {"_component_": "torchtune_judges.RewardPairwiseJudge", "rewards": {"r": "tests.fakes.by_step"}}
    evaluation = {"num_prompts": 2, "judge": ties, "keep_best": "eval/win_rate"}
    run = new_run(model=model_of(family), judge=BY_COLUMN, eval=evaluation, max_steps=1, **keys).train()
    assert json.loads((run.output / "best/best.json").read_text())["step"] == 0
    start, best = (load_file(path / "model.safetensors") for path in (model_of(family), run.output / "best"))
    assert_same_weights(best, start)
    assert not all(torch.equal(run.weights[name], start[name]) for name in start)


@pytest.mark.parametrize(("family", "keys"), [("qwen3_moe", {}), ("qwen3_5_text", {"lora": {"rank": 4}})])
def test_it_learns_and_is_evaluated(new_run, model_of, family, keys):
    run = learning_run(new_run, model=model_of(family), eval={"num_prompts": 2}, **keys)
    assert_learns_to_be_brief(run.set("max_steps=45", "epochs=45").train())
    evaluate.main(parse_config(run.config, evaluate.EvaluateConfig), World.join("cpu"))
    assert list(run.output.glob("evaluations/*/metrics.jsonl"))


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.cuda)],
)
@pytest.mark.parametrize("family", ["gemma2", "deepseek_v3"])
def test_it_is_the_same_with_triton(new_run, model_of, device, family):
    keys = SMALL | {"model": model_of(family), "device": device}
    fast, plain = (new_run(kernels, kernels=kernels, **keys) for kernels in ("triton", "torch"))
    recipe = fast.recipe()
    recipe.train()
    assert not recipe.run.sampler.engine.model.kernels.is_reference("decode_attention")
    plain.train()
    for key in ("loss", "grad_norm", "sampler_gap"):
        assert [m[key] for m in fast.metrics] == pytest.approx([m[key] for m in plain.metrics], abs=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss", "qwen3_5_text", "bloom"])
def test_a_gpu_learns_in_bf16(new_run, model_of, family):
    assert_learns_to_be_brief(
        learning_run(new_run, model=model_of(family), device="cuda", dtype="bf16").train()
    )


@pytest.mark.parametrize(("family", "keys"), [("llama", {}), ("mixtral", {}), ("gemma3", {"lora": {}})])
def test_an_export_holds_one_file_at_a_time(new_run, model_of, monkeypatch, family, keys):
    whole, written, save_file = new_run("whole", model_of(family), **keys).train(), [], shards.save_file

    def save_and_check(tensors, *args):
        assert sum(tensor() is not None for tensor in written) <= 3  # the parts of a parameter go together
        written.extend(map(weakref.ref, tensors.values()))
        save_file(tensors, *args)

    monkeypatch.setattr(shards, "SHARD_BYTES", 40_000)
    monkeypatch.setattr(shards, "save_file", save_and_check)
    run = new_run("parts", model_of(family), **keys).train()
    assert len(list(run.output.glob("final/model-*.safetensors"))) > 2
    assert_same_weights(*(load_hf(one.output / "final").state_dict() for one in (run, whole)))


def test_a_copy_of_the_recipe_trains_another_family(new_run, model_of):
    run = new_run(model=model_of("olmo2"))
    assert "model.layers.0.self_attn.q_norm.weight" in run.warm(recipe=run.copy_recipe()).weights


def test_a_resume_with_another_config_is_refused(new_run, tmp_path):
    path = write_family(tmp_path / "model", "granite") / "config.json"
    run = new_run(model=path.parent, resume_from_checkpoint=True).train()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"logits_scaling": 2.0}))
    with pytest.raises(InputError, match=r"the model's logits_scaling \(was 4\.0, is 2\.0\)"):
        run.recipe()


def test_a_text_half_loads_in_the_type_of_final_and_takes_an_adapter_of_the_whole_model(new_run, tmp_path):
    path = write_family(tmp_path / "model", "qwen3_5", torch.bfloat16) / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"text_config": config["text_config"] | {"dtype": "bfloat16"}}))
    whole = AutoModelForImageTextToText.from_pretrained(path.parent, dtype=torch.float32)
    lora = peft.LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(whole, lora)).save_pretrained(tmp_path / "adapter")
    run = new_run(model=tmp_path / "adapter", lora={"rank": 2, "alpha": 4}).set("optimizer.lr=0").train()
    ids, final = torch.arange(3, 30)[None], load_hf(run.output / "final", "auto")
    torch.testing.assert_close(final(ids).logits, adapted(input_ids=ids).logits, atol=1e-4, rtol=0)

    write_tokenizer(tmp_path / "adapter", "{{ messages[0].content }}")
    with pytest.raises(InputError, match="another chat template"):
        run.recipe()
