import json
import resource

import pytest
import torch
from torchtune_judges.recipes.online_dpo_distributed import Recipe

from tests.runs import ENV, assert_same_run, assert_same_weights, write_jsonl
from tests.support.resuming import KEYS, crashed_copy, saved_steps
from tests.tiers import slow_except
from tests.tiny import load_hf, write_model
from torchtune_judges.cli import main
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.processes import Stopped


@pytest.mark.parametrize(
    "step", slow_except([0, 2, 3, 6], 2), ids=["unsaved", "mid-epoch", "epoch's end", "run's end"]
)
def test_resumed_equals_never_stopped(new_run, step):
    whole = new_run("whole", **KEYS).train()
    resumed = crashed_copy(whole, new_run("resumed", **KEYS), step).train()
    assert_same_run(resumed, whole)
    assert saved_steps(resumed) == list("123456")


@pytest.mark.slow
def test_two_processes_resume_exactly_and_trade_checkpoints_with_one(new_run):
    keys = KEYS | {"judge": {"_component_": "tests.fakes.ByColumn"}}
    whole = new_run("whole", batch_size=2, **keys).warm(processes=2)
    for step in (2, 3):
        assert_same_run(
            crashed_copy(whole, new_run(f"at{step}", batch_size=2, **keys), step).warm(processes=2), whole
        )

    two_to_one = crashed_copy(whole, new_run("two_to_one", **keys), 1).train()
    one_to_two = crashed_copy(two_to_one, new_run("one_to_two", batch_size=2, **keys), 4).warm(processes=2)
    for run in (two_to_one, one_to_two):
        assert run.pairs == whole.pairs
        assert_same_weights(run.weights, whole.weights, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [None, 2])
def test_a_low_bit_optimizer_resumes_exactly(new_run, processes, monkeypatch):
    monkeypatch.setitem(ENV, "TORCHDYNAMO_DISABLE", "1")
    keys = KEYS | {"optimizer": {"_component_": "torchao.optim.AdamW8bit", "lr": 1e-3, "block_size": 16}}

    def train(run):
        with torch.compiler.set_stance("force_eager"):
            return run.warm(processes=processes) if processes else run.train()

    whole = train(new_run("whole", **keys))
    assert_same_run(train(crashed_copy(whole, new_run("resumed", **keys), 2)), whole)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["lora.rank=2"],
        ["sampling.steps_ahead=1"],
        ["optimizer._component_=torchao.optim.AdamW8bit", "optimizer.block_size=16"],
    ],
    ids=str,
)
def test_a_gpu_resumes_exactly_without_atomics(new_run, deterministic_gpu, overrides):
    whole, resumed = (
        new_run(name, **KEYS | deterministic_gpu).set(*overrides) for name in ("whole", "again")
    )
    assert_same_run(crashed_copy(whole.train(), resumed, 2).train(), whole)


@pytest.mark.slow
def test_a_checkpoint_from_before_the_first_pair_resumes_exactly(new_run):
    rows = [{"prompt": f"Q{i}", "verdict": "tie" if i < 4 else "pair"} for i in range(12)]
    keys = KEYS | {
        "rows": rows,
        "judge": {"_component_": "tests.fakes.ByColumn"},
        "shuffle": False,
        "eval": {"num_prompts": 0},
    }
    whole = new_run("whole", **keys).train()
    assert_same_run(crashed_copy(whole, new_run("resumed", **keys), 1).train(), whole)


@pytest.mark.slow
def test_max_steps_may_grow_and_old_checkpoints_go(new_run):
    whole = new_run("whole", max_steps=5).train()
    grown = (
        new_run("grown", max_steps=2)
        .train()
        .set("max_steps=5", "resume_from_checkpoint=true", "save_every_n_steps=1")
    )
    assert_same_run(grown.train(), whole)
    assert saved_steps(grown) == ["4", "5"]


@pytest.mark.parametrize(("call", "last_step"), [(2, 1), (3, 2)], ids=["in a step", "in an evaluation"])
def test_sigterm_saves_and_the_run_goes_on_as_if_undisturbed(new_run, monkeypatch, call, last_step):
    keys = KEYS | {"judge": {"_component_": "tests.fakes.ByColumn"}, "save_every_n_steps": None}
    run = new_run(
        **keys | {"judge": {"_component_": "tests.fakes.Scripted", "action": "terminate", "call": call}}
    )
    monkeypatch.chdir(run.folder)
    with pytest.raises(Stopped):
        run.train()
    assert saved_steps(run) == [str(last_step)]
    assert_same_run(new_run(**keys).train(), new_run("whole", **keys).train())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=1", r"seed \(was 0, is 1\)"),
        ("dataset.system_prompt=Hi", "dataset.system_prompt"),
        ("dataset.source={other_prompts}", "the dataset's prompts or columns"),
        ("pretrained={other_model}", "the pretrained model's weights"),
        ("optimizer._component_=torch.optim.SGD", r"optimizer \(was 'AdamW', is 'SGD'\)"),
        ("max_steps=1", "max_steps: is 1"),
    ],
)
def test_a_changed_run_is_refused_with_the_difference_and_nothing_is_lost(
    new_run, tmp_path, override, message
):
    run = new_run(**KEYS).train()
    other_prompts = write_jsonl(tmp_path / "other.jsonl", [*KEYS["rows"][:-1], {"prompt": "New"}])
    other_model = write_model(tmp_path / "other", initializer_range=0.5)
    files = {path: path.read_bytes() for path in run.output.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match=message):
        run.set(override.format(other_prompts=other_prompts, other_model=other_model)).train()
    assert files == {path: path.read_bytes() for path in run.output.rglob("*") if path.is_file()}


def test_resuming_does_not_clear_a_finished_run_without_checkpoints(new_run):
    run = new_run(save_at_end=False).train()
    with pytest.raises(InputError, match="holds another run"):
        run.set("resume_from_checkpoint=true").train()


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(new_run):
    keys = KEYS | {"keep_last_n_checkpoints": 1}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class FillsTheDisk(Recipe):
        def train_step(self, step, batches):
            if step == 3:
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
            super().train_step(step, batches)

    run = new_run(**keys)
    try:
        with pytest.raises(RunError, match=r"Step 3: .*step_000003 could not be saved, with .* GiB free"):
            run.train(FillsTheDisk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_steps(run) == ["2"]
    assert_same_run(run.train(), new_run("whole", **keys).train())


def test_a_damaged_or_newer_checkpoint_is_named(new_run):
    run = new_run(resume_from_checkpoint=True).train()
    folder = run.output / "checkpoints/step_000003"
    next(folder.glob("*.distcp")).write_bytes(b"")
    with pytest.raises(InputError, match="step_000003 is damaged"):
        run.train()
    (folder / "checkpoint.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="format 99"):
        run.train()


@pytest.mark.slow
def test_a_judge_that_fails_in_the_last_evaluation_costs_no_training(new_run, monkeypatch):
    broken = {"_component_": "tests.fakes.Scripted", "action": "fail", "call": 1}
    run = new_run(eval={"num_prompts": 2, "judge": broken})
    monkeypatch.chdir(run.folder)
    with pytest.raises(KeyError):
        run.train()
    assert saved_steps(run) == ["3"]
    mended = new_run(eval={"num_prompts": 2}, resume_from_checkpoint=True).train()
    assert_same_run(mended, new_run("whole", eval={"num_prompts": 2}).train())


@pytest.mark.slow
def test_a_folder_in_use_is_refused(new_run):
    run = new_run(resume_from_checkpoint=True)
    holder = run.recipe()
    assert "another run is writing" in run.tune(check=False).result.stderr and holder.run.folder.path.exists()


def test_a_non_finite_loss_names_its_step(new_run):
    class Diverges(Recipe):
        def loss_step(self, pairs):
            return {"loss": super().loss_step(pairs)["loss"] / (1 - self.run.learner.num_updates)}

    with pytest.raises(RunError, match=r"Step 2: The loss \(inf\)"):
        new_run(**KEYS).train(Diverges)


@pytest.mark.slow
def test_any_checkpoint_exports(new_run, tmp_path):
    long, short = (new_run(f"to{n}", max_steps=n, save_every_n_steps=1).train() for n in (3, 2))
    main(["export", str(long.output / "checkpoints/step_000002"), str(tmp_path / "best")])
    assert_same_weights(load_hf(tmp_path / "best").state_dict(), load_hf(short.output / "final").state_dict())
