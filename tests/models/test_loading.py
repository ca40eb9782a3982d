"""What transformers and PEFT load is the same model here, as the policy, a judge or a reward model."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Mxfp4Config,
)

from tests.support.families import write_family
from tests.support.judging import PAIR
from tests.support.parity import assert_same_logits, assert_trains_as_transformers, load
from tests.tiers import slow_except
from tests.tiny import CHATML, load_hf, write_classifier, write_model, write_tokenizer
from torchtune_judges import LLMPairwiseJudge
from torchtune_judges.errors import InputError
from torchtune_judges.judges.llm import write_question
from torchtune_judges.models import open_pretrained
from torchtune_judges.models.files import ModelFiles
from torchtune_judges.rewards import get_model_reward

TEXTS = ["Noon.", "It is at about noon."]


def edit_json(path, without=(), **changes):
    stored = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in stored.items() if key not in without}))


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@torch.no_grad()
def assert_rewards_as(folder, plain, tokenizer=None, **keys):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer or folder, trust_remote_code=False)
    chats = [[{"role": "user", "content": "Tide?"}, {"role": "assistant", "content": text}] for text in TEXTS]
    ids = [tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"] for chat in chats]
    reward = get_model_reward(str(folder), device="cpu", **keys)
    expected = [plain.eval()(input_ids=row).logits.item() for row in ids]
    assert reward(["Tide?"] * 2, TEXTS) == pytest.approx(expected, abs=1e-4)
    assert reward.memory_bytes(torch.device("cpu"), 10) > 0


@torch.no_grad()
def assert_judges_as(folder, plain, tokenizer=None, **keys):
    tokenizer, expected = AutoTokenizer.from_pretrained(tokenizer or folder, trust_remote_code=False), []
    for texts in (PAIR.texts, PAIR.texts[::-1]):
        question = write_question("R", PAIR.prompt.text, *texts).messages
        ids = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
        logits = plain.eval()(input_ids=ids["input_ids"]).logits[0, -1]
        expected.append(logits[tokenizer.convert_tokens_to_ids(["A", "B"])].softmax(0)[0].item())
    judge = LLMPairwiseJudge(str(folder), "R", device="cpu", **keys)
    assert judge.compare([PAIR])[0].extra["wins_as_first"] == pytest.approx(expected, abs=1e-4)
    assert judge.backend.memory_bytes(torch.device("cpu"), 10) > 0


def saved_adapter(base, folder, changes=None, **keys):
    """Saves an adapter whose weights have moved since their initialisation."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "down_proj"], **keys)
    adapted = peft.get_peft_model(base, config)
    for name, parameter in adapted.named_parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * ("lora_" in name)
    adapted.save_pretrained(folder)
    edit_json(folder / "adapter_config.json", **changes or {})
    return adapted


KEEP_THE_BASE = [True, False, "gaussian", "eva", "orthogonal", "mica", "nora"]


@pytest.mark.parametrize("init", slow_except(KEEP_THE_BASE, "mica"))
def test_an_adapter_whose_initialisation_keeps_the_base_gives_pefts_logits(new_run, model, tmp_path, init):
    saved_adapter(load_hf(model), tmp_path / "adapter", init_lora_weights=init)
    policy = new_run(model=tmp_path / "adapter", lora={"rank": 4, "alpha": 8}).recipe().run.policy
    assert_same_logits(policy, peft.PeftModel.from_pretrained(load_hf(model), tmp_path / "adapter"))


def test_each_other_initialisation_that_peft_offers_is_refused(model, tmp_path):
    offered = str(peft.LoraConfig.__dataclass_fields__["init_lora_weights"].type).split("'")[1::2]
    others = {*offered, "pissa_niter_4", "lora_ga"} - {*KEEP_THE_BASE}
    assert {"pissa", "olora", "corda", "loftq"} <= others
    saved_adapter(load_hf(model), tmp_path)
    for init in others:
        edit_json(tmp_path / "adapter_config.json", init_lora_weights=init)
        with pytest.raises(InputError, match=r"init_lora_weights=.* changed copy of its base"):
            open_pretrained(str(tmp_path))


@pytest.mark.parametrize(
    "key", ["use_qalora", "lora_bias", "target_parameters", "kasa_config", "a_future_key"]
)
def test_an_adapters_key_that_is_not_known_to_be_harmless_is_refused(model, tmp_path, key):
    saved_adapter(load_hf(model), tmp_path, {key: True})
    with pytest.raises(InputError, match=f"An adapter with {key}"):
        open_pretrained(str(tmp_path))


@pytest.mark.parametrize(
    "keys", [{}, {"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}, {"use_dora": True}]
)
def test_an_adapter_judges_as_it_was_trained(model, tmp_path, keys):
    assert_judges_as(tmp_path, saved_adapter(load_hf(model), tmp_path, task_type="CAUSAL_LM", **keys), model)


def test_an_adapter_that_needs_pefts_own_forward_pass_gets_it(model, tmp_path):
    adapted = saved_adapter(load_hf(model), tmp_path, task_type="CAUSAL_LM", alora_invocation_tokens=[1])
    assert_judges_as(tmp_path, adapted, model)


@pytest.mark.slow
def test_an_adapter_of_a_whole_multimodal_model_judges(model_of, tmp_path):
    folder = model_of("qwen3_5")
    assert_judges_as(
        tmp_path, saved_adapter(AutoModelForImageTextToText.from_pretrained(folder), tmp_path), folder
    )


def test_an_adapter_beside_whole_weights_is_never_dropped(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "both")
    assert_judges_as(folder, saved_adapter(load_hf(model), folder))
    with pytest.raises(InputError, match="both a whole model and an adapter"):
        open_pretrained(str(folder))


def test_a_tied_model_that_was_saved_without_its_head_is_whole(model, tmp_path):
    load_hf(model).model.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    assert_judges_as(tmp_path, load_hf(model))
    edit_json(tmp_path / "config.json", architectures=["LlamaForCausalLM"])
    assert_trains_as_transformers(load(open_pretrained(str(tmp_path))), load_hf(model))


def test_a_reward_model_whose_config_gives_no_length_scores(tmp_path):
    config = AutoConfig.for_model(
        "xlnet", vocab_size=259, d_model=16, n_layer=1, n_head=2, d_inner=16, num_labels=1
    )
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    assert_rewards_as(tmp_path, AutoModelForSequenceClassification.from_pretrained(tmp_path))


def test_an_adapter_with_a_head_is_a_reward_model_and_one_without_is_refused(model, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
    assert_rewards_as(tmp_path, saved_adapter(base, tmp_path, task_type="SEQ_CLS"), model)
    saved_adapter(load_hf(model), tmp_path / "headless")
    with pytest.raises(InputError, match=r"lacks score\.weight"):
        get_model_reward(str(tmp_path / "headless"), 0, device="cpu")(["p"], ["c"])


def test_a_judges_adapter_whose_tensors_peft_would_skip_is_refused(model, tmp_path):
    saved_adapter(load_hf(model), tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    save_file({name.replace("layers", "blocks"): value for name, value in load_file(path).items()}, path)
    with pytest.raises(InputError, match=r"lacks .*lora_A"):
        LLMPairwiseJudge(str(tmp_path), device="cpu").compare([PAIR])


@pytest.mark.parametrize("family", slow_except(["gemma3", "gemma4", "qwen3_5", "mistral3"], "gemma3"))
def test_a_multimodal_model_judges(model_of, family):
    assert_judges_as(model_of(family), AutoModelForImageTextToText.from_pretrained(model_of(family)))


@pytest.mark.parametrize("family", slow_except(["gemma3", "qwen3_5"], "gemma3"))
@pytest.mark.parametrize("pad", [0, None])
def test_a_multimodal_model_rewards(model_of, tmp_path, family, pad):
    config = AutoConfig.from_pretrained(model_of(family), num_labels=1)
    config.text_config.pad_token_id = pad
    torch.manual_seed(0)
    (plain := AutoModelForSequenceClassification.from_config(config)).save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    assert_rewards_as(tmp_path, plain)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
def test_a_reward_model_that_does_not_state_its_labels_has_those_of_its_head(tmp_path, family):
    plain = AutoModelForSequenceClassification.from_pretrained(
        write_classifier(tmp_path, family, num_key_value_heads=2)
    )
    edit_json(tmp_path / "config.json", without=["id2label", "label2id", "num_labels"])
    assert_rewards_as(tmp_path, plain)
    edit_json(tmp_path / "config.json", num_labels=3)
    with pytest.raises(InputError, match=r"score\.weight does not fit .* num_labels"):
        get_model_reward(str(tmp_path), 0, device="cpu")(["p"], ["c"])


OWN_CODE = """
from transformers import LlamaConfig, LlamaFor{kind}

class OwnConfig(LlamaConfig):
    model_type = "own"

class Own(LlamaFor{kind}):
    config_class = {config}

    def __init__(self, config):
        super().__init__(LlamaConfig(**config.to_dict() | {{"model_type": "llama"}}))
        self.model.norm.register_forward_hook(lambda module, inputs, output: output + 0.5)
"""


@pytest.mark.parametrize(
    ("kind", "family"),
    [("SequenceClassification", "llama"), ("SequenceClassification", "own"), ("CausalLM", "own")],
)
def test_a_judges_own_code_runs_under_its_key_and_is_never_skipped(tmp_path, monkeypatch, kind, family):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda _: pytest.fail("asked on stdin"))
    write, check = (
        (write_model, assert_judges_as) if kind == "CausalLM" else (write_classifier, assert_rewards_as)
    )
    folder = write(tmp_path / f"{kind}_{family}", "llama")
    stock = shutil.copytree(folder, tmp_path / "stock")
    plain = (
        AutoModelForCausalLM if kind == "CausalLM" else AutoModelForSequenceClassification
    ).from_pretrained(stock)
    plain.model.norm.register_forward_hook(lambda module, inputs, output: output + 0.5)

    (folder / "own.py").write_text(OWN_CODE.format(kind=kind, config=f"{family.title()}Config"))
    classes = {f"AutoModelFor{kind}": "own.Own"} | (
        {"AutoConfig": "own.OwnConfig"} if family == "own" else {}
    )
    edit_json(folder / "config.json", model_type=family, auto_map=classes)
    with pytest.raises(InputError, match="set trust_remote_code=true"):
        check(folder, plain, stock)
    check(folder, plain, stock, trust_remote_code=True)


def test_a_template_that_only_the_processor_would_find_is_used_and_exported(new_run, tmp_path):
    folder = write_model(tmp_path / "model", chat_template=None)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    final = new_run(model=folder, max_steps=1).train().output / "final"
    for tokenizer in (open_pretrained(str(final)).tokenizer, LLMPairwiseJudge(str(folder)).backend.tokenizer):
        assert tokenizer.encode_chat(PAIR.prompt.messages, {})[1].startswith("<|im_start|>user\nWhy?")
    write_tokenizer(folder, "Own")
    assert open_pretrained(str(folder)).chat_template == "Own"


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma"])
def test_a_tied_model_may_store_only_its_output_layer(model_of, tmp_path, family):
    folder = shutil.copytree(model_of(family), tmp_path / "model")
    edit_weights(
        folder, lambda stored: stored.update({"lm_head.weight": stored.pop("model.embed_tokens.weight")})
    )
    assert_trains_as_transformers(load(open_pretrained(str(folder))), load_hf(model_of(family)))


@pytest.mark.slow
def test_a_mistral_folder_keeps_its_template_beside_mistral_common(model_of, tmp_path):
    import mistral_common

    folder = shutil.copytree(model_of("mistral"), tmp_path / "model")
    shutil.copy(next(Path(mistral_common.__file__).parent.glob("data/tekken*.json")), folder / "tekken.json")
    assert "Mistral" in type(AutoTokenizer.from_pretrained(folder)).__name__
    assert open_pretrained(str(folder)).chat_template == CHATML


@pytest.mark.parametrize("method", ["fp8", "compressed-tensors", "mxfp4"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_quantization_is_refused_by_name_wherever_it_is_declared(model_of, tmp_path, method, is_nested):
    config = json.loads((model_of("gemma3") / "config.json").read_text())
    (config["text_config"] if is_nested else config)["quantization_config"] = {"quant_method": method}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=f"quantized with {method}"):
        open_pretrained(str(tmp_path))


def test_scales_that_no_config_declares_are_not_dropped(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    edit_weights(
        folder, lambda stored: stored.update({"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)})
    )
    with pytest.raises(InputError, match=r"quantized, as .*weight_scale shows"):
        open_pretrained(str(folder)).weights()


@pytest.mark.slow
def test_gpt_oss_in_mxfp4_is_the_model_that_transformers_dequantizes(new_run, tmp_path):
    def pack(stored):
        for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = stored.pop(name).shape
            size = (experts, outputs, inputs // 32)
            stored[f"{name}_blocks"] = torch.randint(256, (*size, 16), dtype=torch.uint8)
            stored[f"{name}_scales"] = torch.randint(121, 124, size, dtype=torch.uint8)

    folder = write_family(tmp_path / "model", "gpt_oss", intermediate_size=64)
    edit_weights(folder, pack)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    plain = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=Mxfp4Config(dequantize=True)
    ).float()
    assert_trains_as_transformers(load(open_pretrained(str(folder))), plain)

    run = new_run(model=folder, batch_size=2, max_steps=1).set("optimizer.lr=0").warm(processes=2)
    torch.testing.assert_close(load_hf(run.output / "final").state_dict(), plain.state_dict(), atol=0, rtol=0)
    with pytest.raises(InputError, match=r"sampling\.server: .*MXFP4"):
        new_run("served", folder).set("sampling.server.urls=[http://127.0.0.1:1]").recipe()


@pytest.mark.parametrize("has_safetensors", [True, False])
def test_tensors_are_listed_from_a_download_if_the_hub_serves_no_header(
    model, tmp_path, monkeypatch, has_safetensors
):
    def fetch(*args, **keys):
        if has_safetensors:
            shutil.copy(model / "model.safetensors", tmp_path)

    monkeypatch.setattr(
        "torchtune_judges.models.files.parse_safetensors_file_metadata", Mock(side_effect=OSError)
    )
    monkeypatch.setattr("torchtune_judges.models.files.fetch", fetch)
    expected = set(load_file(model / "model.safetensors")) if has_safetensors else set()
    assert set(ModelFiles(tmp_path, hub_id="org/model").tensor_names()) == expected
