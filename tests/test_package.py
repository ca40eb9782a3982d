import importlib
import os
import subprocess
import sys
import zipfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from benchmarks.shipped_memory import Job
from tests.fake_server import chat, prefer_shorter
from tests.runs import CLI, ENV, QUICK_START, RECIPE, ROOT, SMOLLM2, TUNE, Run
from tests.support.sandbox import needs_sandbox
from tests.support.servers import Served
from tests.support.stored import chat_rows, pair_rows
from tests.tiny import write_classifier
from torchtune_judges.cli import main

CONFIGS = sorted(path.stem for path in (ROOT / "configs").glob("*.yaml"))
FOR_A_CPU = [name for name in CONFIGS if name.startswith(("smollm2", "granite"))]
TRAIN_EACH = "import sys, torchtune_judges as t; print(t.__path__[-1]); list(map(t.train, sys.argv[1:]))"


def test_ls_lists_and_cp_copies_without_overwriting(tmp_path, capsys):
    main(["ls"])
    assert {"online_dpo_distributed", *CONFIGS} <= set(capsys.readouterr().out.split())
    main(["cp", "smollm2_135m_length", str(tmp_path / "new/my")])
    assert (tmp_path / "new/my.yaml").read_text() == (ROOT / "configs/smollm2_135m_length.yaml").read_text()
    with pytest.raises(SystemExit, match="--force"):
        main(["cp", "smollm2_135m_length", str(tmp_path / "new/my.yaml")])
    with pytest.raises(SystemExit, match='Did you mean "smollm2_135m_length"'):
        main(["cp", "smollm2_length", str(tmp_path)])


@pytest.fixture
def made_tiny(model_of, agent, classifier, server, tmp_path):
    """Shrinks a shipped config to one step of a tiny model of its family."""
    tests = {"test_list": ["assert f()"]}
    server.counts_tokens = True
    server.answer = lambda question: chat("Yes") if "Criterion: " in question else prefer_shorter(question)
    rows = [
        {**dict.fromkeys(["prompt", "question", "text"], f"Q{i}"), "answer": i, **tests} for i in range(9)
    ]
    stored = {"demonstration_dataset": chat_rows(9), "pair_dataset": pair_rows(9)}
    reward_model = write_classifier(tmp_path / "reward_model", "llama")
    stand_ins = {
        SMOLLM2: str(model_of("llama")),
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": str(classifier),
        "intfloat/e5-small-v2": str(classifier),
        "Skywork/Skywork-Reward-V2-Qwen3-1.7B": str(reward_model),
        "Skywork/Skywork-Reward-V2-Llama-3.2-3B": str(reward_model),
        "http://127.0.0.1:8080/v1": server.url,
        "https://api.openai.com/v1": server.url,
    }

    def shrink(path):
        text = path.read_text()
        for real, stand_in in stand_ins.items():
            text = text.replace(real, stand_in)
        shipped = OmegaConf.create(text)
        known = ("qwen2", "qwen3_5", "qwen3", "llama3", "gemma3", "granite")
        family = next((family for family in known if path.name.startswith(family)), "llama")
        own_rows = stored.get(shipped.dataset._component_.rpartition(".")[2], rows)
        run = Run(tmp_path / path.stem, agent if "environment:" in text else model_of(family), own_rows)
        for block in [shipped.dataset, *shipped.dataset.get("parts", {}).values()]:
            if not block.get("source", "bundled:").startswith("bundled:"):
                block.source = run.config.dataset.source
            block.pop("sampling", None)
        if "split" in shipped.eval.get("dataset", {}):
            del shipped.eval.dataset
        shipped.update({key: run.config[key] for key in ("output_dir", "pretrained", "device")})
        run.config = shipped
        run.set("max_steps=1", "batch_size=2", "gradient_accumulation_steps=1", "eval.num_prompts=2")
        return run.set("sampling.max_new_tokens=8")

    return shrink


@needs_sandbox
@pytest.mark.parametrize("name", [name for name in CONFIGS if name not in FOR_A_CPU])
def test_each_gpu_config_takes_a_step_with_a_tiny_model(name, made_tiny):
    run = made_tiny(ROOT / "configs" / f"{name}.yaml")
    recipe = importlib.import_module(f"torchtune_judges.recipes.{Job.of(name).recipe or Path(RECIPE).name}")
    with ExitStack() as stack:
        if "server" in run.config.sampling:
            run.set(f"sampling.server.urls=[{stack.enter_context(Served(run.config.pretrained)).url}]")
        [line] = run.train(recipe.Recipe).metrics
    assert line.get("num_prompts", line.get("num_examples")) == 2


@needs_sandbox
def test_from_the_wheel_in_an_empty_folder_each_cpu_config_takes_a_step(model, made_tiny, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    site, folder = tmp_path / "site", tmp_path / "empty"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {
            "torchtune_judges"
        }
        wheel.extractall(site)
    folder.mkdir()

    def call(*command):
        env = ENV | {"PYTHONPATH": os.pathsep.join([str(site), QUICK_START])}
        return subprocess.check_output(command, cwd=folder, env=env, text=True)

    runs = [made_tiny(site / f"torchtune_judges/configs/{name}.yaml") for name in FOR_A_CPU]
    for run in runs:
        OmegaConf.save(run.config, run.folder / "own.yaml")
    assert str(site) in call(sys.executable, "-c", TRAIN_EACH, *(run.folder / "own.yaml" for run in runs))
    assert [run.metrics[0]["num_prompts"] for run in runs] == [2] * len(FOR_A_CPU)

    for name, copy in [("smollm2_135m_length", "my.yaml"), ("online_dpo_distributed", "my_recipe.py")]:
        call(*CLI, "cp", name, copy)
    for recipe in (RECIPE, "my_recipe.py"):
        keys = [f"pretrained={model}", "max_steps=1", "eval.num_prompts=2", "overwrite=true", "device=cpu"]
        assert "The trained model is in" in call(*TUNE, recipe, "--config", "my.yaml", *keys)
