import subprocess
import sys
import zipfile

import pytest
from omegaconf import OmegaConf

from tests.runs import ENV, RECIPE, ROOT, TUNE, Run
from torchtune_judges.cli import main

CONFIGS = sorted(path.stem for path in (ROOT / "configs").glob("*.yaml"))


def test_ls_lists_and_cp_copies_without_overwriting(tmp_path, capsys):
    main(["ls"])
    assert {"online_dpo_distributed", *CONFIGS} <= set(capsys.readouterr().out.split())
    main(["cp", "smollm2_135m_length", str(tmp_path / "new/my")])
    assert (tmp_path / "new/my.yaml").read_text() == (ROOT / "configs/smollm2_135m_length.yaml").read_text()
    with pytest.raises(SystemExit, match="--force"):
        main(["cp", "smollm2_135m_length", str(tmp_path / "new/my.yaml")])
    with pytest.raises(SystemExit, match='Did you mean "smollm2_135m_length"'):
        main(["cp", "smollm2_length", str(tmp_path)])


def with_tiny_judges(block, model, classifier, url):
    text = OmegaConf.to_yaml(block).replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model))
    text = text.replace("distilbert/distilbert-base-uncased-finetuned-sst-2-english", str(classifier))
    return OmegaConf.create(text.replace("http://127.0.0.1:8080/v1", url))


@pytest.mark.parametrize("name", CONFIGS)
def test_each_shipped_config_takes_a_step_with_a_tiny_model(name, model_of, classifier, server, tmp_path):
    shipped = OmegaConf.load(ROOT / "configs" / f"{name}.yaml")
    family = next((f for f in ("qwen2", "qwen3", "llama3") if name.startswith(f)), "llama")
    run = Run(
        tmp_path, model_of(family), [{"prompt": f"Q{i}", "question": f"Q{i}", "answer": i} for i in range(9)]
    )
    if not shipped.dataset.source.startswith("bundled:"):
        shipped.dataset.source = run.config.dataset.source
    shipped.judge = with_tiny_judges(shipped.judge, model_of("llama"), classifier, server.url)
    shipped.update({key: run.config[key] for key in ("output_dir", "pretrained", "device")})
    run.config = shipped
    run.set("max_steps=1", "batch_size=2", "gradient_accumulation_steps=1", "eval.num_prompts=2")
    assert run.set("sampling.max_new_tokens=8").train().metrics[0]["num_prompts"] == 2


def test_the_wheel_trains_from_an_empty_folder(model, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {
            "torchtune_judges"
        }
        wheel.extractall(tmp_path / "site")
    folder = tmp_path / "empty"
    folder.mkdir()
    env = ENV | {"PYTHONPATH": f"{tmp_path / 'site'}:{ENV['PYTHONPATH']}"}

    def call(*command):
        return subprocess.check_output(command, cwd=folder, env=env, text=True)

    assert str(tmp_path) in call(sys.executable, "-c", "import torchtune_judges as t; print(t.__path__[-1])")
    for name, copy in [("smollm2_135m_length", "my.yaml"), ("online_dpo_distributed", "my_recipe.py")]:
        call(sys.executable, "-c", "from torchtune_judges.cli import main; main()", "cp", name, copy)
    for recipe in (RECIPE, "my_recipe.py"):
        keys = [f"pretrained={model}", "max_steps=1", "eval.num_prompts=2", "overwrite=true", "device=cpu"]
        assert "The trained model is in" in call(*TUNE, recipe, "--config", "my.yaml", *keys)
