import dataclasses
import re

import pytest
from omegaconf import OmegaConf

from tests.runs import ROOT
from torchtune_judges.config import Config, parse_config, public_config, setting
from torchtune_judges.config.reading import read_config
from torchtune_judges.errors import InputError


@pytest.fixture
def with_overrides(new_run, monkeypatch):
    """Sets the recipe up as the command line would. Reading any weights fails the test."""
    monkeypatch.setattr("torchtune_judges.models.source._open_weights", lambda _: pytest.fail("read weights"))

    def with_overrides(overrides):
        run = new_run()
        run.command()
        run.config = read_config(["--config", str(run.folder / "config.yaml"), *overrides.split()])
        return run

    return with_overrides


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("bach_size=2", 'bach_size: unknown key. Did you mean "batch_size"'),
        ("max_new_tokens=2", 'Did you mean "sampling.max_new_tokens"'),
        ("batch_size=0", "batch_size: must be at least 1, got 0"),
        ("batch_size=2.5", "batch_size: expected a whole number"),
        ("batch_size=true", "batch_size: expected a whole number"),
        ("sampling.top_p=1.5", "sampling.top_p: must be above 0 and at most 1"),
        ("sampling.temperature=0", "sampling.temperature: at 0 all samples are equal"),
        ("sampling.max_new_tokens=1020", "sampling.max_new_tokens: .* exceed the model's context"),
        ("sampling=null", "sampling: expected a block"),
        ("dtype=fp16", "dtype: expected fp32 or bf16"),
        ("seed=${nothing}", "seed: .*nothing"),
        ("~output_dir", "output_dir: this key is required"),
        ("seed", "key=value"),
        ("pretrained=./no/such/folder", "pretrained: .* is no folder"),
        ("judge=tests.fakes.ByColumn", r"judge.unit: .* add '~judge.unit'"),
        ("judge.objective=shortest", 'judge: objective must be "shorter"'),
        ("judge=no_such.Judge", 'judge._component_: cannot load "no_such.Judge"'),
        ("dataset.promt_column=x", 'dataset.promt_column: .*Did you mean "prompt_column"'),
        ("dataset.template={prompt}", "dataset: template must be text, in quotes"),
        ("optimizer.learning_rate=1", "optimizer.learning_rate: .* no such key"),
        ("optimizer.lr=fast", "optimizer.lr: must be a number"),
        ("optimizer.eps=-1", "optimizer: Invalid epsilon"),
        ("loss._component_=torchtune.rlhf.loss.DPOLoss loss.beta=-1", "loss.beta: must be a number above 0"),
        (
            "lr_scheduler._component_=torchtune.training.get_cosine_schedule_with_warmup",
            "lr_scheduler: .*num_warmup_steps",
        ),
        (
            "metric_logger._component_=torchtune.training.metric_logging.DiskLogger",
            "metric_logger: .*log_dir",
        ),
    ],
)
def test_a_mistake_is_named_before_any_weights_load(with_overrides, overrides, message):
    with pytest.raises(InputError, match=message):
        with_overrides(overrides).recipe()


def test_the_judge_is_swapped_as_documented(with_overrides):
    assert with_overrides("judge=tests.fakes.ByColumn ~judge.unit").config.judge == {
        "_component_": "tests.fakes.ByColumn"
    }


def test_a_fork_can_add_keys(new_run):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Mine(Config):
        clip: float = setting(0.2, above=0)

    assert parse_config(new_run(clip=1).config, Mine).clip == 1.0
    with pytest.raises(InputError, match="clip: must be above 0"):
        parse_config(new_run(clip=0).config, Mine)


def test_secrets_are_masked_and_other_keys_are_not():
    block = {
        "api_key": "s",
        "hf_token": "s",
        "eos_token": "e",
        "api_key_env": "K",
        "url": "http://me:s@host/v1",
    }
    masked = {"api_key": "<secret>", "hf_token": "<secret>", "url": "http://<secret>@host/v1"}
    assert public_config(block) == block | masked


def test_the_manual_lists_exactly_the_keys(new_run):
    table = (ROOT / "docs/configuration.md").read_text().split("## Keys")[1].split("\n## ")[0]
    documented = {
        key for cell in re.findall(r"^\| (`.*?) \|", table, re.M) for key in re.findall("`(.*?)`", cell)
    }
    cfg, keys = parse_config(OmegaConf.create(new_run().config), Config), set()
    for name, value in vars(cfg).items():
        keys |= {f"{name}.{key}" for key in vars(value)} if dataclasses.is_dataclass(value) else {name}
    assert documented == keys
