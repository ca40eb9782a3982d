"""Opening a checkpoint runs no code from it."""

import collections
import dataclasses
import datetime
import io
import json
import os
import pickle
import random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.support.blocks import COUNTING
from tests.support.evaluations import evaluated
from torchtune_judges.checkpoint.unpickling import ForbiddenType, SafePlanner, SafeReader, load_data
from torchtune_judges.cli import main
from torchtune_judges.errors import InputError
from torchtune_judges.judges.state import state_classes


@dataclasses.dataclass
class MakesFolder:
    path: str

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("name", "command"),
    [(".metadata", "export"), (".metadata", "evaluate"), (".metadata", "resume"), ("judge_0.pt", "resume")],
)
def test_a_pickle_that_calls_a_function_is_refused(new_run, tmp_path, name, command):
    run = new_run(judge=COUNTING, resume_from_checkpoint=True, max_steps=1, eval={"num_prompts": 1}).train()
    folder, payload = run.output / "checkpoints/step_000001", MakesFolder(str(tmp_path / "ran"))
    torch.save(payload, folder / name) if name.endswith(".pt") else (folder / name).write_bytes(
        pickle.dumps(payload)
    )
    record = json.loads((folder / "checkpoint.json").read_text())
    (folder / "checkpoint.json").write_text(json.dumps(record | {"checksums": {}}))
    commands = {
        "export": lambda: main(["export", str(folder), str(tmp_path / "model")]),
        "evaluate": lambda: evaluated(run, f"eval.model={folder}"),
        "resume": run.train,
    }
    with pytest.raises((InputError, SystemExit), match=r"it holds posix\.mkdir"):
        commands[command]()
    assert not (tmp_path / "ran").exists()


def test_so_is_one_among_the_optimizers_values(tmp_path):
    dcp.save({"plain": 3, "call": MakesFolder(str(tmp_path / "ran"))}, checkpoint_id=tmp_path, no_dist=True)
    dcp.load(
        state := {"plain": None}, storage_reader=SafeReader(tmp_path), planner=SafePlanner(), no_dist=True
    )
    with pytest.raises(dcp.CheckpointException, match="mkdir"):
        dcp.load({"call": None}, storage_reader=SafeReader(tmp_path), planner=SafePlanner(), no_dist=True)
    assert state == {"plain": 3} and not (tmp_path / "ran").exists()


@dataclasses.dataclass
class Tally:
    count: int


class Stateful:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer


def test_a_judges_usual_state_loads():
    state = [collections.Counter("aab"), collections.deque([1], 3), collections.defaultdict(list, a=[1]), {1}]
    state += [np.arange(3), np.float32(1), torch.ones(2, dtype=torch.bfloat16), b"\xff", datetime.date.min]
    state += [Tally(2), range(3), random.Random(0).getstate(), np.random.RandomState(0).get_state()]
    assert repr(load_data(saved(state), classes=state_classes(Stateful()))) == repr(state)
    for generator in (np.random.default_rng(0), np.random.RandomState(0), random.Random(0)):
        assert load_data(saved(generator)).random() == generator.random()


def test_another_class_loads_once_it_is_allowed_as_the_message_says():
    with pytest.raises(ForbiddenType, match=r"Tally.*add_safe_globals"):
        load_data(saved(Tally(2)))
    with torch.serialization.safe_globals([Tally]):
        assert load_data(saved(Tally(2))) == Tally(2)
