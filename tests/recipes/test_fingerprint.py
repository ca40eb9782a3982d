"""A resume checks every key that a run has stored."""

import json
import shutil

import pytest

from tests.runs import ROOT
from torchtune_judges.errors import InputError


def edit_fingerprint(run, change):
    [path] = run.output.glob("checkpoints/*/checkpoint.json")
    record = json.loads(path.read_text())
    change(record["identity"])
    path.write_text(json.dumps(record))


@pytest.fixture
def stopped(new_run):
    return new_run(max_steps=1).train().set("max_steps=2", "resume_from_checkpoint=true")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seed", "the seed", 'holds the key "the seed", which this version does not know'),
        ("the tokenizer", "tokenizer", 'holds the key "tokenizer"'),
        ("the model's dim", "the model's width", r"the model's width \(was 32, is absent\)"),
    ],
)
def test_a_stored_key_that_this_version_lacks_is_refused(stopped, old, new, message):
    edit_fingerprint(stopped, lambda stored: stored.update({new: stored.pop(old)}))
    with pytest.raises(InputError, match=message):
        stopped.recipe()
    assert len(stopped.metrics) == 1


def test_a_column_may_have_gone(stopped):
    edit_fingerprint(stopped, lambda stored: stored.update({"the dataset's column 'answer'": "0123"}))
    assert len(stopped.train().metrics) == 2


def test_a_key_that_a_hugging_face_models_config_has_lost_is_refused(new_run, model_of, tmp_path):
    model = shutil.copytree(model_of("gpt2"), tmp_path / "model")
    run = new_run(model=model, max_steps=1).train().set("max_steps=2", "resume_from_checkpoint=true")
    config = json.loads((model / "config.json").read_text())
    del config["layer_norm_epsilon"]
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"the model's layer_norm_epsilon .*is absent"):
        run.recipe()


def test_a_new_run_writes_the_keys_that_format_4_stored(stopped):
    def keys(path):
        return {key for key in json.loads(path.read_text()) if not key.startswith("the dataset's column ")}

    [stored] = (ROOT / "tests/fixtures/format_4_length_control").rglob("identity.json")
    assert keys(stopped.output / "identity.json") == keys(stored)
