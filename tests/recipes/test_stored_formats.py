"""Runs that earlier versions stored go on as they would have."""

import shutil

import pytest
from safetensors.torch import load_file

from tests.runs import ROOT, Run, assert_same_weights, read_jsonl
from tests.support.blocks import BY_COLUMN, COUNTING, rewarded
from tests.support.resuming import KEYS
from tests.support.stored import StoredRun, pair_rows
from torchtune_judges.cli import main

AHEAD_AND_TIES = {
    "rows": [{"prompt": f"Q{i}", "verdict": "pair" if i % 3 else "tie"} for i in range(12)],
    "sampling": {"max_new_tokens": 4, "steps_ahead": 1, "skip_tied": True},
}
WITH_BEST = {
    "lora": {"rank": 2, "merge": False},
    "eval": {"num_prompts": 2, "every_n_steps": 2, "keep_best": "eval/win_rate"},
}
LENGTH_CONTROL = {
    "lora": {"rank": 2},
    "seed": 5,
    "judge": rewarded(wordy="tests.fakes.sound_and_wordy"),
    "length_control": True,
    "sampling": {"max_new_tokens": 10, "stop_tokens": list(range(3, 33)), "num_samples": 4},
}


def test_a_run_in_format_1_resumes(tmp_path):
    """The fixture's checkpoint is of step 2. `expected` is what the release that wrote it went on to do."""
    folder = shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path / "run")
    keys = KEYS | {"judge": {"_component_": "tests.fakes.ByColumn"}}
    run = Run(folder, folder / "model", **keys).train()
    assert [line["step"] for line in run.metrics] == [1, 2, 3, 4, 5, 6]
    expected = read_jsonl(folder / "expected/metrics.jsonl")
    assert [line["loss"] for line in run.metrics] == pytest.approx(
        [line["loss"] for line in expected], abs=1e-4
    )
    assert_same_weights(run.weights, load_file(folder / "expected/model.safetensors"), atol=1e-4)


def test_a_run_in_format_2_resumes(tmp_path):
    """The fixture's checkpoint is of step 2. `expected` is what the version that wrote it went on to do."""
    folder = shutil.copytree(ROOT / "tests/fixtures/format_2", tmp_path / "run")
    run = Run(folder, ROOT / "tests/fixtures/format_1/model", **KEYS | {"judge": COUNTING}).train()
    expected = read_jsonl(folder / "expected/metrics.jsonl")
    for key in ("loss", "rewards/count"):
        assert [m[key] for m in run.metrics] == pytest.approx([m[key] for m in expected], abs=1e-4)
    assert_same_weights(run.weights, load_file(folder / "expected/model.safetensors"), atol=1e-4)


@pytest.mark.parametrize(
    ("fixture", "model", "result", "keys"),
    [
        ("format_2_lora", "format_1", "adapter/adapter_model.safetensors", {"lora": {"rank": 2}}),
        ("format_3", "format_3", "final/model.safetensors", {}),
        ("format_3_ahead", "format_1", "final/model.safetensors", AHEAD_AND_TIES),
        ("format_4", "format_1", "adapter/adapter_model.safetensors", WITH_BEST),
        ("format_4_length_control", "format_1", "adapter/adapter_model.safetensors", LENGTH_CONTROL),
    ],
)
def test_a_stored_run_resumes_and_exports(tmp_path, fixture, model, result, keys):
    """The fixture's checkpoint is of step 2. `expected` is what the version that wrote it went on to do."""
    folder, name = shutil.copytree(ROOT / "tests/fixtures" / fixture, tmp_path / "run"), result.split("/")[1]
    expected = load_file(folder / "expected" / name)
    main(["export", str(folder / "out/checkpoints/step_000002"), str(tmp_path / "exported")])
    assert load_file(tmp_path / "exported" / name).keys() == expected.keys()
    run = Run(folder, ROOT / "tests/fixtures" / model / "model", **KEYS | {"judge": BY_COLUMN} | keys).train()
    losses = [line["loss"] for line in read_jsonl(folder / "expected/metrics.jsonl")]
    assert [line["loss"] for line in run.metrics] == pytest.approx(losses, abs=1e-4)
    assert_same_weights(load_file(run.output / result), expected, atol=1e-4)
    assert not list(run.output.glob("set_aside/*/best"))


def run_of_fixture(name, folder):
    """The paths are relative to `folder`, which must be the working folder."""
    keys = KEYS | {"output_dir": "out", "optimizer": {"_component_": "torch.optim.SGD", "lr": 0.01}}
    shutil.copytree(ROOT / "tests/fixtures/format_1/model", folder / "model")
    if name == "learned":
        teacher = {"_component_": "torchtune_judges.judges.LengthPairwiseJudge"}
        judge = {"_component_": "torchtune_judges.judges.LearnedPairwiseJudge", "encoder": "encoder"}
        run = Run(folder, "model", **keys | {"judge": judge | {"teacher": teacher, "max_comparisons": 10}})
        return run.set("dataset.source=prompts.jsonl")
    del keys["judge"], keys["rows"]
    return StoredRun(folder, "model", name, rows=pair_rows(12), **keys).set("dataset.source=rows.jsonl")


@pytest.mark.parametrize("name", ["dpo", "reward_model", "learned"])
def test_a_run_on_stored_rows_or_with_a_learned_judge_resumes(tmp_path, monkeypatch, name):
    """The fixture's checkpoint is of step 2. `expected` is what the version that wrote it went on to do."""
    monkeypatch.chdir(folder := shutil.copytree(ROOT / f"tests/fixtures/format_4_{name}", tmp_path / "run"))
    run = run_of_fixture(name, folder).train()
    losses = [line["loss"] for line in read_jsonl(folder / "expected/metrics.jsonl")]
    assert [line["loss"] for line in run.metrics] == pytest.approx(losses, abs=1e-4)
    assert_same_weights(run.weights, load_file(folder / "expected/model.safetensors"), atol=1e-4)
