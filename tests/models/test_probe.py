"""Which way a model is run, and which models are refused."""

import json

import pytest
import torch
from torch.distributed._tools.mem_tracker import MemTracker
from transformers import AutoModelForCausalLM, BertConfig, T5Config
from transformers.models.olmo2 import modeling_olmo2

from tests.support.families import load_family, write_family
from tests.support.parity import assert_samples_as_transformers, assert_trains_as_transformers, load
from tests.support.samplers import COARSE, TracedSteps
from tests.tiny import CPU, VOCAB, write_model
from torchtune_judges.cli import main
from torchtune_judges.errors import InputError
from torchtune_judges.models import Architecture, open_pretrained
from torchtune_judges.models.hf.probe import DummyWeights
from torchtune_judges.records import Completion
from torchtune_judges.sampling.local.scheduler import Scheduler
from torchtune_judges.training import Pair, PairBatch
from torchtune_judges.training.costs import MemoryCosts

LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}


def assert_runs_as_transformers(folder):
    source, plain = open_pretrained(str(folder)), load_family(folder)
    assert_trains_as_transformers(load(source), plain)
    assert_samples_as_transformers(source, load(source), plain, COARSE)
    return source.arch


@pytest.mark.parametrize(
    ("family", "keys"),
    [("mistral", {}), ("qwen2", {"use_sliding_window": True, "max_window_layers": 1})],
)
def test_our_own_decoder_slides_beyond_one_window(new_run, tmp_path, family, keys):
    folder = write_model(tmp_path / "model", family, sliding_window=6, **keys)
    assert isinstance(assert_runs_as_transformers(folder), Architecture)
    assert new_run(model=folder, max_steps=1).train().metrics[0]["sampler_gap"] < 1e-5


@pytest.mark.parametrize(
    "keys",
    [{"hidden_act": "gelu"}, {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}],
)
def test_a_llama_that_our_decoder_cannot_compute_is_left_to_transformers(tmp_path, keys):
    assert assert_runs_as_transformers(write_model(tmp_path, **keys)).is_packed


def test_long_rope_ends_the_context_where_its_keys_would_change(tmp_path):
    folder = write_family(tmp_path, "phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=64)
    assert assert_runs_as_transformers(folder).max_length == 64


def test_a_model_that_reads_a_tensor_on_the_host_gets_no_graphs(model_of, monkeypatch):
    folder, forward = model_of("olmo2"), modeling_olmo2.Olmo2MLP.forward
    assert open_pretrained(str(folder)).arch.has_static_decode
    monkeypatch.setattr(
        modeling_olmo2.Olmo2MLP, "forward", lambda self, x: forward(self, x if x.any() else 0 * x)
    )
    assert not open_pretrained(str(folder)).arch.has_static_decode


def test_a_model_that_counts_its_own_positions_takes_the_slow_way(tmp_path, caplog):
    """Llama 4 scales its queries by their index, which in a short trial would never matter."""
    folder = write_family(tmp_path, "llama4_text", no_rope_layers=[1, 0], num_experts_per_tok=1)
    assert not assert_runs_as_transformers(folder).is_packed
    assert "llama4_text cannot share prompts or use our cache (its logits in sampling are off" in caplog.text


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (lambda x: x + 0.05 * x.flip(1), "in training are off"),  # it looks ahead
        (lambda x: x * (1 + 0.05 * (x.shape[1] == 1)), "in sampling are off"),
    ],
)
def test_a_model_that_no_way_computes_rightly_is_refused_by_name(model_of, monkeypatch, change, finding):
    folder, forward = model_of("olmo2"), modeling_olmo2.Olmo2MLP.forward
    monkeypatch.setattr(modeling_olmo2.Olmo2MLP, "forward", lambda self, x: forward(self, change(x)))
    with pytest.raises(InputError, match=f'"olmo2" is not supported: .*on padded rows, its logits {finding}'):
        open_pretrained(str(folder))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            BertConfig(architectures=["BertForMaskedLM"]).to_dict(),
            r'BertForMaskedLM.*"bert" is not supported',
        ),
        (T5Config(architectures=["T5ForConditionalGeneration"]).to_dict(), r'"t5" is not supported'),
        (
            {"model_type": "vit", "auto_map": {"AutoModelForCausalLM": "own.Own"}},
            "set trust_remote_code=true",
        ),
        ({"model_type": "gemma9"}, r'does not know the type "gemma9"\. Upgrade it'),
        ({"model_type": "llama", "quantization_config": {"quant_method": "awq"}}, "unquantized weights"),
    ],
)
def test_what_is_no_trainable_causal_model_is_refused_by_name(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        open_pretrained(str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
def test_a_decode_step_can_be_replayed_without_the_host(model_of, monkeypatch, plain_linear, family):
    source, traced = open_pretrained(str(model_of(family))), TracedSteps()
    monkeypatch.setattr(Scheduler, "_graphs", property(lambda _: traced, lambda *_: None), raising=False)
    assert_samples_as_transformers(source, load(source), load_family(source.folder), COARSE)
    assert source.arch.has_static_decode and traced.replays > 10


REMOTE_CODE = """
from pathlib import Path
from transformers import Olmo2Config, Olmo2ForCausalLM
from .shift import SHIFT

Path({marker!r}).touch()

class OwnConfig(Olmo2Config):
    model_type = "own"

class OwnForCausalLM(Olmo2ForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, inputs, output: output + SHIFT)
"""


@pytest.mark.slow
def test_a_models_own_code_runs_only_under_its_key(new_run, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, marker = write_family(tmp_path / "model", "olmo2"), tmp_path / "it_ran"
    (folder / "own.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    (folder / "shift.py").write_text("SHIFT = 0.5")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    run = new_run(model=folder, max_steps=1)
    with pytest.raises(InputError, match="set trust_remote_code=true"):
        run.recipe()
    assert not marker.exists()

    recipe = run.set("trust_remote_code=true").recipe()
    recipe.train()
    export = ["export", str(run.output / "checkpoints/step_000001"), str(tmp_path / "exported")]
    with pytest.raises(SystemExit, match="--trust-remote-code"):
        main(export)
    main([*export, "--trust-remote-code"])
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "exported", trust_remote_code=True)
    assert type(exported).__name__ == "OwnForCausalLM"
    assert_trains_as_transformers(recipe.run.policy, exported)


def test_dummy_weights_for_large_experts_overlap_and_stay_aligned(tmp_path):
    folder = write_family(
        tmp_path, "qwen3_moe", hidden_size=64, moe_intermediate_size=120, num_experts=7, num_local_experts=7
    )
    arch = open_pretrained(str(folder)).arch
    experts = (
        DummyWeights(arch, torch.device("cpu"), torch.bfloat16, 0)
        .decoder(arch)
        .layers[0]
        .mlp.experts.gate_up_proj
    )
    assert arch.is_packed and 0 < experts.stride(0) < experts[0].numel()
    assert all(expert.data_ptr() % 16 == 0 for expert in experts)


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["olmo2", "qwen3_moe", "gemma3_text", "lfm2", "bloom"])
def test_the_planned_activations_cover_a_measured_micro_batch(new_run, tmp_path, family, checkpointing):
    folder = write_family(tmp_path / "model", family, hidden_size=64)
    recipe = new_run(model=folder, enable_activation_checkpointing=checkpointing).recipe()
    ids = torch.randint(VOCAB, (8, 3, 64), generator=torch.Generator().manual_seed(0)).tolist()
    pairs = [Pair(p, *(Completion("", side[:32], "stop", [0.0] * 32) for side in sides)) for p, *sides in ids]
    batch, tracker = PairBatch.collate(pairs, CPU).scoring, MemTracker()
    with tracker:
        recipe.run.policy.packed_states(batch.packed, batch.sources).sum().backward()
    measured = tracker.get_tracker_snapshot("peak")[CPU]["Total"] - 8 * recipe.run.source.arch.num_parameters
    costs = MemoryCosts.estimate(
        recipe.run.source.arch, recipe.cfg, recipe.run.world, prompt_share=0.5, row_length=96
    )
    assert measured < costs.per_token * 8 * 128 < 1.8 * measured
