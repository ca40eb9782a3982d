import dataclasses
import enum
import math
import re
from pathlib import Path
from typing import Any

import numpy
import pytest
import torchtune
from omegaconf import OmegaConf
from pydantic import BaseModel, Field, model_validator
from torchtune.config._parse import TuneRecipeArgumentParser
from torchtune.config._utils import _merge_yaml_and_cli_args
from torchtune_judges.recipes.evaluate import EvaluateConfig

from tests.runs import ROOT, write_jsonl
from torchtune_judges import train
from torchtune_judges.config import (
    Config,
    OnlineConfig,
    RewardModelConfig,
    loading,
    parse_config,
    public_config,
    setting,
)
from torchtune_judges.config.loading import load_config, read_config
from torchtune_judges.config.secrets import public_omegaconf
from torchtune_judges.errors import ConfigErrors, InputError


@pytest.fixture
def with_overrides(new_run, monkeypatch):
    """Sets the recipe up as the command line would. Reading any weights fails the test."""
    monkeypatch.setattr(
        "torchtune_judges.models.files.ModelFiles.weights", lambda _: pytest.fail("read weights")
    )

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
        ("batch_size='2'", "batch_size: expected a whole number"),
        ("shuffle=1", "shuffle: expected true or false"),
        ("sampling.top_p=true", "sampling.top_p: expected a number"),
        ("sampling.stop_tokens=[true]", "sampling.stop_tokens: expected a list"),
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
    assert public_config(parse_config(new_run().config, Mine)).keys() > {"clip", "loss", "seed"}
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
    cfg = parse_config(new_run(replay={"dataset": {}}).config, Config)
    keys = RewardModelConfig.model_fields.keys() - Config.model_fields.keys()
    for name, value in vars(cfg).items():
        keys |= {f"{name}.{key}" for key in vars(value)} if isinstance(value, BaseModel) else {name}
    assert documented == keys


def refusal(config, schema=Config):
    with pytest.raises(ConfigErrors) as found:
        load_config(OmegaConf.create(config), schema)
    return {message.partition(":")[0]: message for message in found.value.messages}


def test_all_mistakes_are_reported_at_once(new_run):
    overrides = ["epochs=x", "sampling.temperature=0", "sampling.top_k=1", "eval.every=2", "seed=${none}"]
    overrides += [
        "judge.unt=tokens",
        "judge.goal=1",
        "optimizer.lr=-1",
        "optimizer.rate=1",
        "dataset.sauce=1",
    ]
    assert refusal(new_run().set(*overrides).config).keys() == {one.partition("=")[0] for one in overrides}


def test_torchtunes_own_dpo_config_gets_one_message_and_then_trains_its_prompts(new_run, tmp_path):
    config = OmegaConf.load(
        Path(torchtune.__file__).parent.parent / "recipes/configs/llama3_1/8B_full_dpo.yaml"
    )
    messages = refusal(config)
    meaningless = {"ref_checkpointer", "log_peak_memory_stats", "enable_activation_offloading"}
    assert messages.keys() == {*meaningless, "seed", "judge"}
    assert all("means nothing here, so remove it" in messages[key] for key in meaningless)
    assert "such as 0" in messages["seed"] and "For example" in messages["judge"]
    assert "Did you mean" not in str(messages)

    chats = [[{"role": "user", "content": f"Q{i}"}, {"role": "assistant", "content": "A"}] for i in range(12)]
    path = write_jsonl(tmp_path / "pairs.jsonl", [{"chosen": chat, "rejected": chat} for chat in chats])
    dataset = {"_component_": "torchtune.datasets.preference_dataset", "source": "json", "data_files": path}
    dataset |= {"new_system_prompt": "S", "cache_dir": str(tmp_path / "cache")}
    run = new_run(dataset=dataset, shuffle=False).train()
    expected = [[{"role": "system", "content": "S"}, chat[0]] for chat in chats]
    assert [pair["conversation"] for pair in run.pairs] == expected


class Buffer:
    """No dataclass."""


@dataclasses.dataclass(frozen=True)
class Stage:
    steps: int = setting(1, at_least=1)


@dataclasses.dataclass(frozen=True)
class LongerStage(Stage):
    warm_up: bool = False


class Undecorated(OnlineConfig):
    first: LongerStage | None = None
    stages: list[Stage] = dataclasses.field(default_factory=list)
    clip: tuple[float, float] = (0.2, 0.2)
    notes: Path | None = None


def test_a_forks_keys_may_be_blocks_lists_tuples_and_paths_without_a_decorator(new_run):
    keys = {"first": {"warm_up": True}, "stages": [{"steps": 2}], "clip": [1, 0.5], "notes": "a/b"}
    cfg = parse_config(new_run(**keys).config, Undecorated)
    assert (cfg.first, cfg.stages, cfg.clip, cfg.notes) == (
        LongerStage(warm_up=True),
        [Stage(2)],
        (1.0, 0.5),
        Path("a/b"),
    )
    assert parse_config(public_omegaconf(cfg, resolvable=True), Undecorated) == cfg

    wrong = {"first": {"warmup": True}, "stages": [{}, {"steps": 0}], "clip": [1], "notes": 3, "loss": {}}
    assert list(refusal(new_run(**wrong).config, Undecorated).values()) == [
        'first.warmup: unknown key. Did you mean "warm_up"?',
        "stages.1.steps: must be at least 1, got 0.",
        "clip: expected a list of 2: a number, a number, got [1].",
        "notes: expected a path or null, got 3.",
        "loss: it means nothing here, so remove it. "
        "It is for preference training, and this recipe computes a loss of its own.",
    ]


class Mode(enum.Enum):
    FAST = "fast"
    SLOW = "slow"


class Middle(Config):
    a: int = setting(1, at_least=0.5, at_most=math.inf)


class Unusual(Middle):
    buffer: Buffer | None = Buffer()
    mode: Mode = Mode.FAST
    tags: list[str] = []  # noqa: RUF012
    widths: tuple[float, float] = setting((1.0, 2.0), above=0)
    count: int = Field(1, ge=1, description="pydantic's own fields work too.")
    biases: dict[int, Any] = {}  # noqa: RUF012
    stages: dict[str, Stage] = {}  # noqa: RUF012


def test_a_forks_class_may_have_any_fields_and_each_mistake_names_its_key(new_run):
    cfg = parse_config(new_run(a=3, tags=["x"], biases={1: 2}, widths=[3, 4]).config, Unusual)
    assert (cfg.a, cfg.tags, cfg.biases, cfg.widths) == (3, ["x"], {1: 2}, (3, 4))
    assert parse_config(public_omegaconf(cfg, resolvable=True), Unusual) == cfg

    wrong = {"a": 0, "buffer": {}, "mode": "c", "widths": [1, 0], "count": 0, "lr": 1}
    wrong |= {"stages": {"one": {"step": 2}, "steps": {"steps": 0}, "two": 3}}
    assert list(refusal(new_run(**wrong).config, Unusual).values()) == [
        "a: must be at least 0.5 and at most inf, got 0.",
        "buffer: no YAML can fill a Buffer. If it describes a block, make it a dataclass.",
        "mode: expected fast or slow, got 'c'.",
        "widths: must be above 0, got (1.0, 0.0).",
        "count: must be at least 1, got 0.",
        'stages.one.step: unknown key. Did you mean "steps"?',
        "stages.steps.steps: must be at least 1, got 0.",
        "stages.two: expected a block of keys, got 3.",
        "lr: rename it to optimizer.lr.",
    ]


@dataclasses.dataclass(frozen=True)
class Ranged:
    widths: tuple[float, ...] = setting((1.0,), above=0)
    count: int = setting(1, at_least=0.5)
    later: "list[int] | None" = setting(None, at_most=3)  # noqa: RUF009


class WithRanges(Config):
    block: Ranged = Ranged()
    sizes: list[int] | None = setting(None, at_least=1)
    rate: "float | None" = setting(None, above=0.5)


def test_a_range_applies_to_optional_lists_and_within_a_dataclass(new_run):
    assert dataclasses.astuple(Ranged()) == ((1.0,), 1, None)
    cfg = parse_config(new_run(sizes=[1, 2], rate=1, block={"later": [3]}).config, WithRanges)
    assert (cfg.sizes, cfg.rate, cfg.block) == ([1, 2], 1.0, Ranged(later=[3]))
    wrong = {"sizes": [1, 0], "rate": 0.5, "block": {"widths": [0], "count": 0, "later": [4]}}
    assert list(refusal(new_run(**wrong).config, WithRanges).values()) == [
        "block.widths: must be above 0, got (0.0,).",
        "block.count: must be at least 0.5, got 0.",
        "block.later: must be at most 3, got [4].",
        "sizes: must be at least 1, got [1, 0].",
        "rate: must be above 0.5, got 0.5.",
    ]


class ScheduledLoss:
    def __init__(self, beta): ...


def test_the_ranges_of_our_losses_do_not_bind_a_users_own(new_run):
    loss = {"_component_": f"{__name__}.ScheduledLoss", "beta": [0.0, 0.1]}
    assert load_config(new_run(loss=loss).config, Config).loss == loss


def test_a_forks_validator_adds_to_the_usual_checks(new_run):
    class Mine(Config):
        @model_validator(mode="after")
        def _check(self):
            return self

    with pytest.raises(InputError, match="a judge needs at least 2"):
        parse_config(new_run().set("sampling.num_samples=1").config, Mine)


def test_evaluate_takes_any_forks_keys_but_none_of_its_own_misspelt(new_run, caplog):
    config = new_run(mode="a", seeds=[1], loss="grpo").set("sampling.boost=2", "eval.num_prompts=2").config
    assert load_config(config, EvaluateConfig).eval.num_prompts == 2
    assert "mode, sampling.boost, seeds" in caplog.text
    config.eval.num_promts = 3
    assert refusal(config, EvaluateConfig).keys() == {"eval.num_promts"}


def test_a_dict_may_hold_paths_and_numpys_numbers():
    given = {"output_dir": Path("a"), "optimizer": {"lr": numpy.float64(0.5), "betas": numpy.array([0.5, 1])}}
    assert loading.with_overrides(given, []) == {
        "output_dir": "a",
        "optimizer": {"lr": 0.5, "betas": [0.5, 1]},
    }


@pytest.mark.parametrize(
    "overrides",
    [
        "seed=3 sampling.top_k=None shuffle=False optimizer.betas=[0.9,0.8] dataset.template='{prompt}!'",
        "judge=my.Judge ~judge.unit ~eval.num_prompts checkpointer.max_filename=00004 base=${seed}",
    ],
)
def test_overrides_mean_what_they_mean_to_torchtune(new_run, overrides):
    run = new_run()
    run.command()
    argv = ["--config", str(run.folder / "config.yaml"), *overrides.split()]
    assert read_config(argv) == _merge_yaml_and_cli_args(*TuneRecipeArgumentParser().parse_known_args(argv))


@pytest.mark.parametrize(
    ("overrides", "loss"),
    [
        (["loss.beta=0.3"], {"_component_": "torchtune.rlhf.loss.DPOLoss", "beta": 0.3}),
        (["loss=a.B", "loss.beta=0.3"], {"_component_": "a.B", "beta": 0.3}),
        (["loss.beta=0.3", "loss={_component_: a.B}"], {"_component_": "a.B"}),
        (["loss=a.B", "loss={beta: 0.3}"], {"_component_": "a.B", "beta": 0.3}),
    ],
)
def test_an_override_applies_to_a_default_block_and_a_new_component_replaces_it(new_run, overrides, loss):
    assert parse_config(loading.with_overrides(new_run().config, overrides), Config).loss == loss


@pytest.mark.slow
def test_a_block_given_to_train_replaces_the_configs(new_run):
    run = new_run(max_steps=1)
    train(run.config, "loss.beta=0.3", judge={"_component_": "tests.fakes.ByColumn"})
    assert OmegaConf.load(run.output / "config.yaml").judge == {"_component_": "tests.fakes.ByColumn"}


@pytest.mark.parametrize("key", ["output_dir", "judge", "optimizer", "dataset"])
def test_a_missing_key_hides_no_other_mistake(new_run, key):
    with pytest.raises(
        InputError, match=rf"(?s)2 mistakes.*{key}: this key is required.*sampling\.temperature"
    ):
        train(new_run().config, f"~{key}", "sampling.temperature=0")


MIXTURE = "dataset={_component_: torchtune_judges.data.mixture, parts: {code: {source: 'bundled:questions'}}}"
REWARD = "{_component_: torchtune_judges.RewardPairwiseJudge, rewards: {r: {fn: FN}}}"
REWARD = REWARD.replace("FN", "{_component_: tests.fakes.Counting}")


@pytest.mark.parametrize(
    ("block", "key"),
    [
        (MIXTURE, "dataset.parts.code.x"),
        (MIXTURE, "dataset.x"),
        (f"judge={REWARD}", "judge.rewards.r.fn.x"),
        (f"eval.judge={REWARD}", "eval.judge.rewards.r.fn.x"),
        (
            "eval.judge={_component_: torchtune_judges.LLMPairwiseJudge, model: m, base_url: 'http://127.0.0.1:9'}",
            "eval.judge.x",
        ),
    ],
)
def test_the_advice_to_remove_a_key_works(new_run, block, key):
    run = new_run()
    run.config = loading.with_overrides(run.config, [block, f"{key}=1"])
    with pytest.raises(InputError) as refusal:
        run.recipe()
    run.config = loading.with_overrides(run.config, re.findall(r"add '(~\S+)'", str(refusal.value)))
    assert run.recipe().run.loader.last_step
