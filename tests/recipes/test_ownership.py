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
    run.set("resume_from_checkpoint=true", "overwrite=false", "max_steps=4").train()
    run.set("resume_from_checkpoint=false", "overwrite=true", "max_steps=2").train()
    assert [(run.output / name).read_text() for name in USERS_FILES] == ["mine"] * len(USERS_FILES)
    assert [path.parent.name for path in run.output.glob("checkpoints/*/.metadata")] == ["step_000002"]
    assert len(run.set("resume_from_checkpoint=true", "overwrite=false", "max_steps=3").train().metrics) == 3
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_nothing_is_deleted_through_a_link(new_run):
    other, run = new_run("other", max_steps=2).train(), new_run(max_steps=5, save_every_n_steps=1)
    (run.output / "checkpoints").mkdir(parents=True)
    for name in ("checkpoints/step_000002", "final"):
        (run.output / name).symlink_to(other.output / name)
    before = snapshot(other.output)
    with pytest.raises(InputError, match=r"would replace .*final"):
        run.set("resume_from_checkpoint=true").train()
    (run.output / "final").unlink()
    assert len(run.train().metrics) == 3
    assert snapshot(other.output) == before


def test_checkpoints_that_were_moved_away_are_missed(new_run, tmp_path):
    run = new_run(resume_from_checkpoint=True)
    run.recipe().train()
    (run.output / "checkpoints").rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="the run saved step 3"):
        run.train()
    assert len(run.metrics) == 3


KEEPS_BEST = {"lora": {}, "max_steps": 1, "eval": {"num_prompts": 1, "keep_best": "eval/win_rate"}}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["best", "adapter", "final"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_model_that_another_run_wrote_is_refused(new_run, name, overwrite):
    run = new_run(overwrite=overwrite)
    shutil.copytree(new_run("other", **KEEPS_BEST).train().output / name, run.output / name)
    before = snapshot(run.output)
    with pytest.raises(InputError, match=f"would replace .*{name}/"):
        run.train()
    assert snapshot(run.output) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["final/generation_config.json", "adapter/adapter_config.json", "best/config.json", "report.html"]
)
@pytest.mark.parametrize("key", ["overwrite", "resume_from_checkpoint"])
def test_a_file_that_the_user_has_edited_is_theirs(new_run, monkeypatch, name, key):
    monkeypatch.setattr("torchtune_judges.reporting.report.page.draw_charts", lambda runs: [])
    run = new_run(**KEEPS_BEST).train(report=True)
    (run.output / name).write_text((run.output / name).read_text().replace(" ", "\t", 1))
    before = snapshot(run.output)
    with pytest.raises(InputError, match=f"would replace .*{name}"):
        run.set(f"{key}=true").train()
    assert snapshot(run.output) == before


def test_a_copy_of_a_run_with_new_times_is_still_a_runs(new_run):
    run = new_run(resume_from_checkpoint=True, **KEEPS_BEST)
    shutil.copytree(new_run("other", **KEEPS_BEST).train().output, run.output, copy_function=shutil.copyfile)
    assert len(run.set("max_steps=2").train().metrics) == 2


@pytest.mark.slow
def test_a_checkpoint_that_the_user_has_edited_is_not_pruned(new_run):
    run = new_run(save_every_n_steps=1, max_steps=2, resume_from_checkpoint=True).train()
    (run.output / "checkpoints/step_000001/model/generation_config.json").write_text("{}")
    run.set("max_steps=4").train()
    assert sorted(path.parent.name[-1] for path in run.output.glob("checkpoints/*/.metadata")) == [
        "1",
        "3",
        "4",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["final", "best", "adapter", "checkpoints", "metrics.jsonl", "report.html"])
def test_a_link_to_another_disk_stays_and_is_written_through(new_run, tmp_path, monkeypatch, name):
    monkeypatch.setattr("torchtune_judges.reporting.report.page.draw_charts", lambda runs: [])
    run, target = new_run(**KEEPS_BEST), tmp_path / "big" / name
    (target.parent if "." in name else target).mkdir(parents=True)
    run.output.mkdir()
    (run.output / name).symlink_to(target)
    for keys in (
        [],
        ["resume_from_checkpoint=true", "max_steps=2"],
        ["resume_from_checkpoint=false", "overwrite=true"],
    ):
        run.set(*keys).train(report=True)
        assert (run.output / name).is_symlink() and any(snapshot(target.parent).values())
    assert list(target.parent.iterdir()) == [target]


def test_export_fills_the_working_folder(new_run, tmp_path, monkeypatch):
    checkpoint = new_run(max_steps=1).train().output / "checkpoints/step_000001"
    (tmp_path / "mine").mkdir(mode=0o700)
    monkeypatch.chdir(tmp_path / "mine")
    main(["export", str(checkpoint), "."])
    assert load_hf(".") and (tmp_path / "mine").stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
@pytest.mark.parametrize("name", ["report.html", "comparison.html", "notes.txt"])
def test_report_replaces_no_file_of_the_users(new_run, name):
    run = new_run(max_steps=1).train()
    plant(run.output, [name])
    more = {"comparison.html": [str(run.output)], "notes.txt": ["--output", str(run.output / name)]}
    with pytest.raises(SystemExit, match="is not replaced"):
        main(["report", str(run.output), *more.get(name, [])])
    assert (run.output / name).read_text() == "mine"


def test_a_config_alone_is_no_run_to_report_on(tmp_path):
    plant(tmp_path, ["config.yaml"])
    with pytest.raises(SystemExit, match="is not a run's folder"):
        main(["report", str(tmp_path)])


@pytest.mark.parametrize("name", ["ties.json", "adapter/adapter_config.json"])
def test_every_file_of_a_checkpoint_is_known(new_run, name):
    run = new_run()
    plant(run.output, [f"checkpoints/step_000003/{name}"])
    with pytest.raises(InputError, match=f"would replace .*{name}"):
        run.train()


def test_a_renamed_run_still_owns_what_its_link_leads_to_and_a_copy_does_not(new_run, tmp_path):
    run, copy, moved = (new_run(name, resume_from_checkpoint=True) for name in ("run", "copy", "moved"))
    run.output.mkdir()
    (run.output / "final").symlink_to(tmp_path / "big")
    shutil.copytree(run.set("max_steps=1").train().output, copy.output, symlinks=True)
    with pytest.raises(InputError, match="final is a link to files that this run did not write"):
        copy.train()
    run.output.rename(moved.output)
    assert len(moved.train().metrics) == 3
