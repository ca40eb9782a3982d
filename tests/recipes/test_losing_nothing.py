"""Errors, outages and damage cost no training."""

import hashlib
import json
import resource
import shutil
import time

import pytest
from safetensors.torch import save_file
from torchtune_judges.recipes import evaluate
from torchtune_judges.recipes.online_dpo_distributed import Recipe

from tests.fake_server import prefer_shorter
from tests.runs import ROOT, Run, assert_same_run, write_jsonl
from tests.support.blocks import COUNTING
from tests.support.resuming import KEYS, saved_steps
from torchtune_judges.cli import main
from torchtune_judges.config import parse_config
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.processes import World

pytestmark = pytest.mark.slow

FAILS = "judge.rewards.count.fn.fail_at_step"
RESUMES = {"resume_from_checkpoint": True, "max_steps": 4}


def test_a_reward_that_raises_costs_neither_training_nor_its_state(new_run):
    run = new_run(judge=COUNTING, **RESUMES)
    with pytest.raises(RunError, match=r"(?s)Step 3: .*prompts\.jsonl, row \d+.*saved as of step 2"):
        run.set(f"{FAILS}=3").train()
    assert saved_steps(run) == ["2"]
    assert_same_run(run.set(f"{FAILS}=null").train(), new_run("whole", judge=COUNTING, **RESUMES).train())


def test_likewise_when_it_raises_on_one_of_two_processes(new_run):
    run = new_run(judge=COUNTING, **RESUMES)
    run.tune(f"{FAILS}=3", "judge.rewards.count.fn.on_rank=1", processes=2, check=False)
    assert run.result.stderr.split("Root Cause")[0].count("Error: Step 3: Reward") == 1
    assert saved_steps(run) == ["2"]
    assert_same_run(run.warm(processes=2), new_run("whole", judge=COUNTING, **RESUMES).warm(processes=2))


def test_a_state_that_cannot_be_saved_costs_only_itself(new_run, monkeypatch, caplog):
    monkeypatch.setattr("tests.fakes.Counting.state_dict", lambda self: {"rule": lambda: 0})
    assert saved_steps(new_run(judge=COUNTING).train()) == ["3"] and "cannot be pickled" in caplog.text


def test_evaluation_leaves_a_rewards_state_alone(new_run):
    seldom = new_run("seldom", judge=COUNTING, eval={"num_prompts": 3}).train()
    often = new_run("often", judge=COUNTING, eval={"num_prompts": 3, "every_n_steps": 1}).train()
    assert often.pairs == seldom.pairs


def test_a_one_method_judges_error_names_its_step_and_row(new_run, monkeypatch):
    def judge(self, prompt, candidates):
        return {"Question 9????": None}.get(prompt, [0])[0]

    monkeypatch.setattr("tests.fakes.AlwaysFirst.judge", judge)
    run = new_run(judge={"_component_": "tests.fakes.AlwaysFirst"}, shuffle=False)
    with pytest.raises(TypeError, match=r"judging \S+, row 10\.\nStep 3: .* saved as of step 2"):
        run.train()


def test_a_logger_that_fails_on_the_main_process_alone_is_saved_from(new_run):
    run = new_run(metric_logger={"_component_": "tests.fakes.BrokenLogger"})
    assert "the logger broke" in run.tune(processes=2, check=False).result.stderr
    assert saved_steps(run) == ["2"] and len(run.metrics) == 2


@pytest.mark.parametrize("place", ["learner.optimizer.step", "weight_sync.after_step"])
def test_a_step_that_is_half_done_is_not_saved(new_run, place):
    class Breaks(Recipe):
        def train_step(self, step, batches):
            if step == 2:
                owner = self.run.weight_sync if "weight_sync" in place else self.run.learner.optimizer
                setattr(owner, place.rpartition(".")[2], lambda *args: 1 / 0)
            super().train_step(step, batches)

    run = new_run(judge={"_component_": "tests.fakes.ByColumn"})
    with pytest.raises(ZeroDivisionError):
        run.train(Breaks)
    assert not (run.output / "checkpoints").exists()


def test_a_failed_write_of_final_is_a_message_and_leaves_a_checkpoint(new_run, monkeypatch):
    def full_disk(*args, **keywords):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            save_file(*args, **keywords)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr("torchtune_judges.models.weights.save_file", full_disk)
    run = new_run(save_at_end=False)
    with pytest.raises(RunError, match=r"(?s)final could not be written.*saved as of step 3"):
        run.train()
    assert not list(run.output.glob("*final*"))


class Down:
    """From its 20th request on, the server gives `answer` for so many seconds."""

    def __init__(self, server, seconds, answer=(503, "{}")):
        self.server, self.seconds, self.answer, self.start = server, seconds, answer, None
        server.requests.clear()

    def __call__(self, question):
        if len(self.server.requests) >= 20:
            self.start = self.start or time.monotonic()
        is_down = self.start and time.monotonic() < self.start + self.seconds
        return self.answer if is_down else prefer_shorter(question)


def test_two_processes_ride_out_an_outage_and_save_from_one_that_lasts(new_run, server):
    judge = {"_component_": "torchtune_judges.LLMPairwiseJudge", "model": "m", "base_url": server.url}
    server.retry_after = ("retry-after", "1")
    whole = new_run("whole", judge=judge, **RESUMES).warm(processes=2)

    server.answer = Down(server, 6)
    brief = new_run("brief", judge=judge, **RESUMES).warm(processes=2)
    assert "Waiting for the LLM judge's server" in brief.result.stderr
    assert_same_run(brief, whole)

    server.answer = Down(server, 999, (None, ""))
    lasting = new_run("lasting", judge=judge, **RESUMES)
    lasting.tune("judge.max_outage_seconds=3", processes=2, check=False)
    assert "saved as of step 1" in lasting.result.stderr
    server.answer = prefer_shorter
    assert_same_run(lasting.warm(processes=2), whole)


def zero_some(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(64))


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "checkpoint.json", "model/tokenizer.json"])
@pytest.mark.parametrize("damage", [zero_some, lambda path: path.write_bytes(path.read_bytes()[:99])])
def test_damage_is_found_and_the_older_checkpoint_named(new_run, tmp_path, name, damage):
    run = new_run(save_every_n_steps=1, resume_from_checkpoint=True).train()
    damage(run.output / "checkpoints/step_000003" / name)
    message = rf"step_000003 is damaged \({name}.*to use \S+step_000002"
    with pytest.raises(InputError, match=message):
        run.train()
    with pytest.raises(SystemExit, match=message):
        main(["export", str(run.output / "checkpoints/step_000003"), str(tmp_path / "model")])


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata"])
def test_damage_in_format_1_has_a_cause(tmp_path, name):
    folder = shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path / "run")
    path = folder / "out/checkpoints/step_000002" / name
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(InputError, match=r"is damaged \(.+\)\. There is no older"):
        Run(folder, folder / "model", **KEYS).train()


@pytest.mark.parametrize("line", ["{oops", "[]", '{"loss": 1}'])
def test_a_damaged_metrics_line_is_named(new_run, line):
    run = new_run(resume_from_checkpoint=True).train()
    (run.output / "metrics.jsonl").write_text(f"{line}\n{(run.output / 'metrics.jsonl').read_text()}")
    with pytest.raises(InputError, match=r"metrics\.jsonl is damaged: line 1 "):
        run.train()
    with pytest.raises(SystemExit, match="line 1 "):
        main(["report", str(run.output)])


def test_a_resume_may_take_a_judge_that_needs_other_columns(new_run):
    rows = [{"Solution": i, "prompt": f"Q{i}", "answer": i} for i in range(20)]
    run = new_run(rows=rows, resume_from_checkpoint=True, max_steps=1).train()
    run.config.judge = COUNTING | {"rewards": {"right": "torchtune_judges.rewards.accuracy_reward"}}
    run.set("max_steps=2").train()
    write_jsonl(run.folder / "prompts.jsonl", [row | {"added": 1} for row in rows])
    assert len(run.set("max_steps=3", "dataset.column_map.solution=answer").train().metrics) == 3
    write_jsonl(run.folder / "prompts.jsonl", [row | {"answer": 0} for row in rows])
    with pytest.raises(InputError, match="the dataset's column 'answer'"):
        run.train()


def test_a_finished_run_without_a_checkpoint_gets_advice_that_works(new_run):
    run = new_run(save_at_end=False, resume_from_checkpoint=True).train()
    with pytest.raises(InputError, match="set pretrained=") as refusal:
        run.train()
    assert "resume_from_checkpoint" not in str(refusal.value)


def test_an_extended_run_is_unfinished_until_it_ends(new_run):
    run = new_run(resume_from_checkpoint=True, max_steps=1).train(report=True)
    assert "not finished" not in (run.output / "report.html").read_text()
    run.set("max_steps=2").recipe().train()
    main(["report", str(run.output)])
    assert "not finished" in (run.output / "report.html").read_text()


def test_a_run_that_trained_nothing_says_so(new_run, capsys):
    def train(verdict):
        rows = [{"prompt": f"Q{i}", "verdict": verdict} for i in range(12)]
        new_run(verdict, rows=rows, judge={"_component_": "tests.fakes.ByColumn"}).train()

    train("tie")
    printed = capsys.readouterr().out
    assert "Nothing was trained" in printed and "100% tied" in printed and "The trained model" not in printed
    with pytest.raises(RunError, match="the judge never answered"):
        train("abstain")


def test_a_run_of_format_1_keeps_the_rows_that_it_began_with(tmp_path):
    """Its folder has a file that it never read, and its prompts are chats that it took for text."""
    folder = shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path / "run")
    texts = [str([{"role": "user", "content": f"Q{i}"}]) for i in range(12)]
    (folder / "data").mkdir()
    write_jsonl(folder / "data/train_extra.jsonl", [{"prompt": text} for text in texts])
    write_jsonl(folder / "data/part1.jsonl", [{"prompt": "Never read"}])
    record = json.loads((path := folder / "out/checkpoints/step_000002/checkpoint.json").read_text())
    digest = hashlib.sha256("".join(text + "{}" for text in texts).encode()).hexdigest()[:16]
    record["identity"]["the dataset's prompts or columns"] = digest
    path.write_text(json.dumps(record))

    run = Run(folder, folder / "model", **KEYS).set(f"dataset.source={folder / 'data'}")
    run.set("dataset._component_=tests.fakes.own_dataset")
    for steps in (3, 4):
        assert run.set(f"max_steps={steps}").train().pairs[-1]["prompt"] in texts
    with pytest.raises(InputError, match="held only 2"):
        run.set("eval.num_prompts=3", "resume_from_checkpoint=false")
        evaluate.main(parse_config(run.config, evaluate.EvaluateConfig), World.join("cpu"))
    with pytest.raises(InputError, match=r"is part1\.jsonl of the split"):
        run.set("resume_from_checkpoint=false", "overwrite=true").train()
