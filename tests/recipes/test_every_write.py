"""A kill or a full disk at any write leaves each model whole, and the resume ends with the same weights."""

import errno
import os
import shutil
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.runs import assert_same_run, assert_same_weights
from torchtune_judges.errors import RunError
from torchtune_judges.storage import atomic

pytestmark = pytest.mark.slow

MODELS = {"final": "model", "best": "model", "adapter": "adapter_model", "best/adapter": "adapter_model"}
CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate", "safetensors")
watchers = []


def audit(event, arguments):
    if watchers and (event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))):
        watcher = watchers.pop()  # its own writes are not watched
        try:
            watcher(event, str(arguments[0]))
        finally:
            watchers.append(watcher)


sys.addaudithook(audit)


@contextmanager
def watching(watcher):
    watchers.append(watcher)
    try:
        yield
    finally:
        watchers.clear()


@pytest.fixture
def lora_run(new_run, monkeypatch):
    """Its second step replaces every model, and deletes the first checkpoint."""

    def audited(tensors, path, *more):
        audit("safetensors", [path])
        save_file(tensors, path, *more)

    for module in ("weights", "peft"):
        monkeypatch.setattr(f"torchtune_judges.models.{module}.save_file", audited)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    judge = {"_component_": "torchtune_judges.RewardPairwiseJudge", "rewards": {"r": "tests.fakes.by_step"}}
    evaluation = {"num_prompts": 1, "every_n_steps": 1, "judge": judge, "keep_best": "eval/rewards/r"}
    keys = {"lora": {"rank": 2}, "batch_size": 2, "keep_last_n_checkpoints": 1, "save_every_n_steps": 1}
    keys |= {"judge": {"_component_": "tests.fakes.ByColumn"}, "resume_from_checkpoint": True}
    return lambda name, steps: new_run(name, eval=evaluation, max_steps=steps, **keys).set(
        "sampling.max_new_tokens=2"
    )


def weights_in(folder):
    paths = {name: folder / name / f"{file}.safetensors" for name, file in MODELS.items()}
    return {name: path.read_bytes() for name, path in paths.items() if path.parent.exists()}


def assert_whole(folder, versions, needs_all):
    found = weights_in(folder)
    assert not needs_all or found.keys() == MODELS.keys()
    for name, content in found.items():
        assert content in [version[name] for version in versions]
        assert atomic.files_in(folder / name) >= atomic.files_in(
            folder.parent.parent / "first/out" / name
        ) - {"notes.txt"}


def assert_resumes(run, whole):
    assert_same_run(run.train(), whole)
    assert weights_in(run.output) == weights_in(whole.output)
    assert not list(run.output.rglob("*.partial"))


@pytest.mark.parametrize("can_exchange", [True, False], ids=["local disk", "NFS"])
def test_a_kill_before_any_write(lora_run, tmp_path, monkeypatch, can_exchange):
    """What a kill leaves is the folder as it is at that moment, so each moment is copied."""
    if not can_exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda *paths: False)
    run, moments = lora_run("whole", 1), {}

    def copy_folder(event, path):
        entries = [
            (one.relative_to(run.output), one.is_file() and one.stat().st_size)
            for one in run.output.rglob("*")
        ]
        # Of a draft, all that counts is whether it is complete, and what a user has in it.
        marks = (atomic.MANIFEST, "notes.txt")
        state = frozenset(
            one for one in entries if ".partial" not in str(one[0].parent) or one[0].name in marks
        )
        if entries and state not in moments:
            moments[state] = shutil.copytree(run.output, tmp_path / f"kill{len(moments)}/out"), is_resumed

    is_resumed = False
    with watching(copy_folder if can_exchange else lambda *event: None):
        run.train()
    first = shutil.copytree(run.output, tmp_path / "first/out")
    (run.output / "best/notes.txt").write_text("mine")
    is_resumed = True
    with watching(copy_folder):
        run.set("max_steps=2").train()

    versions = [weights_in(first), weights_in(run.output)]
    assert len(moments) > 30 and all(versions[0][name] != versions[1][name] for name in MODELS)
    for folder, was_resumed in moments.values():
        killed = lora_run(folder.parent.name, 2)
        if not can_exchange:  # there, the next start makes the second of two renames
            killed.recipe().run.folder.unlock()
        assert_whole(folder, versions, needs_all=was_resumed)
        assert_resumes(killed, run)
        assert not was_resumed or (folder / "best/notes.txt").read_text() == "mine"


def test_a_disk_that_fills_at_any_write(lora_run):
    first, whole = lora_run("first", 1).train(), lora_run("whole", 2).train()
    versions = [weights_in(first.output), weights_in(whole.output)]
    for limit in count():
        run, writes = lora_run(f"full{limit}", 2), []
        shutil.copytree(first.output, run.output)

        def fill(event, path, run=run, writes=writes, limit=limit):
            is_new_folder = event == "os.mkdir" and not Path(path).exists()
            if path.startswith(str(run.output)) and (event in ("open", "safetensors") or is_new_folder):
                writes.append(path)
                if len(writes) > limit:
                    raise OSError(errno.ENOSPC, "No space left on device", path)

        try:
            with watching(fill):
                run.train()
        except (RunError, ValueError) as error:
            assert "No space left" in str(error)
        else:
            break
        assert_whole(run.output, versions, needs_all=True)
        assert_resumes(run, whole)
    assert limit > 40
    assert_same_weights(load_file(run.output / "final/model.safetensors"), whole.weights)
