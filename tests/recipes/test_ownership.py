"""A run deletes or replaces only what a run wrote."""

import shutil

import pytest
from omegaconf import OmegaConf

from tests.runs import ROOT, Run
from tests.tiny import load_hf
from torchtune_judges.cli import main
from torchtune_judges.errors import InputError

USERS_FILES = [
    "checkpoints/my_model/config.json",
    "checkpoints/step_000002.bak/checkpoint.json",
    "checkpoints/step_000001/notes.txt",
    "checkpoints/step_000002/notes.txt",
    "checkpoints/step_000009/model.safetensors",
    "final/README.md",
    "eval/step_notes.jsonl",
    "pairs/mine.jsonl",
    ".download.partial/part",
    "metrics.new",
    ".lock",
]


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_users_files_outlast_pruning_resuming_and_overwriting(new_run, model):
    run = new_run(save_every_n_steps=1, keep_last_n_checkpoints=1, eval={"num_prompts": 2}, overwrite=True)
    plant(run.output, USERS_FILES)
    start = shutil.copytree(model, run.output / "checkpoints/start")
    run.set(f"pretrained={start}").train()
    run.set("resume_from_checkpoint=true", "max_steps=4").train()
    run.set("resume_from_checkpoint=false", "max_steps=2").train()
    assert [(run.output / name).read_text() for name in USERS_FILES] == ["mine"] * len(USERS_FILES)
    assert [path.parent.name for path in run.output.glob("checkpoints/*/.metadata")] == ["step_000002"]
    assert len(run.set("resume_from_checkpoint=true", "max_steps=3").train().metrics) == 3
    assert load_hf(start) and load_hf(run.output / "final")


@pytest.mark.parametrize("key", ["overwrite", "resume_from_checkpoint", "shuffle"])
@pytest.mark.parametrize(
    "name",
    [
        *["config.yaml", "metrics.jsonl", "identity.json", "report.html", "pairs/pairs.jsonl", "checkpoints"],
        *["final/model.safetensors", "eval/step_000000.jsonl", "checkpoints/step_000003/.metadata"],
    ],
)
def test_a_users_file_under_a_runs_name_is_refused(new_run, name, key):
    run = new_run(**{key: True})
    plant(run.output, [name])
    with pytest.raises(InputError, match=f"would replace .*{name}, which no run"):
        run.train()
    assert snapshot(run.output) == {run.output / name: b"mine"}


def test_in_a_runs_folder_the_users_config_and_model_are_still_theirs(new_run, model):
    run = new_run(overwrite=True).train()
    stored = OmegaConf.load(run.output / "config.yaml")
    OmegaConf.save(run.config, run.output / "config.yaml")
    with pytest.raises(InputError, match=r"would replace .*config\.yaml"):
        run.train()
    OmegaConf.save(stored, run.output / "config.yaml")
    shutil.rmtree(run.output / "final")
    main(["export", str(run.output / "checkpoints/step_000003"), str(run.output / "final")])
    with pytest.raises(InputError, match=r"would replace .*final"):
        run.train()


def test_a_renamed_checkpoint_is_pointed_out_and_nothing_is_deleted(new_run):
    run = new_run(resume_from_checkpoint=True, max_steps=2)
    run.recipe().train()
    (path := run.output / "checkpoints/step_000002").rename(path.with_suffix(".bak"))
    before = snapshot(run.output)
    with pytest.raises(InputError, match=r"step_000002\.bak is a checkpoint"):
        run.train()
    assert snapshot(run.output) == before


def test_a_finished_run_of_format_1_can_be_overwritten(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path / "run")
    shutil.copytree(folder / "model", folder / "out/final")
    plant(folder / "out", ["final/README.md"])
    run = Run(folder, folder / "model", overwrite=True, max_steps=1).train()
    assert [path.name for path in (run.output / "checkpoints").iterdir()] == ["step_000001"]
    assert (run.output / "final/README.md").exists() and len(run.metrics) == 1


def test_a_value_from_the_environment_is_stored_as_its_reference(new_run, monkeypatch, tmp_path):
    monkeypatch.setenv("MY_KEY", "hunter2")
    monkeypatch.setenv("MY_HOST", "example")
    beside = {"url": "http://me:hunter2@${oc.env:MY_HOST}/v1", "api_key": "hunter2-${oc.env:MY_HOST}"}
    options = {"openai_key": "${oc.env:MY_KEY}", "headers": ["Bearer ${mine}"], "text": r"\${kept}"}
    logger = {
        "_component_": "torchtune.training.metric_logging.DiskLogger",
        "log_dir": str(tmp_path / "logs"),
    }
    judge = {"_component_": "tests.fakes.TakesAnything", **options, **beside}
    run = new_run(judge=judge, mine="${oc.env:MY_KEY}", metric_logger=logger).train(report=True)
    assert not any(b"hunter2" in content for content in snapshot(tmp_path).values())
    stored = OmegaConf.load(run.output / "config.yaml").judge
    assert (stored.openai_key, stored.headers, stored.text) == ("hunter2", ["Bearer hunter2"], "${kept}")


def test_nothing_is_deleted_through_a_link(new_run):
    other, run = new_run("other", max_steps=2).train(), new_run(max_steps=5, save_every_n_steps=1)
    (run.output / "checkpoints").mkdir(parents=True)
    for name in ("checkpoints/step_000002", "final"):
        (run.output / name).symlink_to(other.output / name)
    before = snapshot(other.output)
    assert len(run.set("resume_from_checkpoint=true").train().metrics) == 3
    assert snapshot(other.output) == before


def test_checkpoints_that_were_moved_away_are_missed(new_run, tmp_path):
    run = new_run(resume_from_checkpoint=True)
    run.recipe().train()
    (run.output / "checkpoints").rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="the run saved step 3"):
        run.train()
    assert len(run.metrics) == 3
