"""Alarms in real runs: where they go, and that neither ranks nor a kill change them."""

import html
import random
import re
import shutil

import pytest

from tests.runs import assert_same_run, write_jsonl
from tests.soak import kill_once
from tests.support.blocks import rewarded
from tests.support.evaluations import evaluated
from tests.support.resuming import crashed_copy
from torchtune_judges.alarms import Watch
from torchtune_judges.cli import main
from torchtune_judges.storage.run_folder import RunFolder

WORDY = rewarded(wordy="tests.fakes.wordy")
FOOLED = {
    "rows": [{"prompt": f"<b>Question\x1b {n}"} for n in range(100)],
    "judge": WORDY,
    "sampling": {"max_new_tokens": 16, "stop_tokens": list(range(3, 53)), "num_samples": 4},
    "optimizer": {"_component_": "torch.optim.AdamW", "lr": 0.03},
    "batch_size": 16,
    "epochs": 10,
    "max_steps": 10,
    "save_every_n_steps": 4,
    "keep_last_n_checkpoints": None,
    "resume_from_checkpoint": True,
    "eval": {"num_prompts": 32, "every_n_steps": 4, "judge": rewarded(brevity="tests.fakes.brevity")},
}


def raised(run):
    return [(line["step"], name) for line in run.metrics for name in line["alarms"]]


def closing_alarms(text):
    return text[text.index("Check this result") : text.index("The trained model")]


def test_an_alarm_reaches_the_terminal_twice_the_metrics_the_logger_and_the_report(new_run, capsys):
    run = new_run(metric_logger={"_component_": "tests.fakes.NotingLogger"}, log_every_n_steps=100, **FOOLED)
    recipe = run.recipe()
    recipe.train()
    during = capsys.readouterr().err
    recipe.run.finish()
    after, page = capsys.readouterr().out, (run.output / "report.html").read_text()
    assert {"length", "judges_disagree"} <= {name for step, name in raised(run) if step < 10}
    for step, name in raised(run):
        assert during.count(f"Alarm {name} at") == after.count(f"Alarm {name} at step {step}:") == 1
        assert any(at == step and f"alarms/{name}" in own for at, own in recipe.run.reporter.logger.calls)
        assert page.index(f"<b>{name}</b>, at step {step}") < page.index('id="summary"')
    assert not any("alarms" in values for _, values in recipe.run.reporter.logger.calls)
    assert "\x1b " not in during + after and "<b>Question" not in page

    # A run from before alarms has neither their key nor a length-controlled win rate.
    old = [{k: v for k, v in line.items() if not re.search("alarms|controlled", k)} for line in run.metrics]
    expected = Watch.replay(RunFolder(run.output), run.metrics).alarms
    write_jsonl(run.output / "metrics.jsonl", old)
    assert Watch.replay(RunFolder(run.output), old).alarms == expected


@pytest.mark.slow
def test_a_muted_alarm_is_not_raised_and_a_report_needs_no_samples(new_run):
    run = new_run(alarms={"mute": ["length"]}, **FOOLED).train(report=True)
    assert "length" not in dict(raised(run)).values()
    assert "These alarms are muted: length." in (run.output / "report.html").read_text()
    shutil.rmtree(run.output / "eval")
    main(["report", str(run.output)])
    assert "collapse_cut_off" in html.unescape((run.output / "report.html").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[], ["sampling.steps_ahead=1", "sampling.pairs_per_prompt=2"]])
def test_alarms_are_the_same_on_two_processes_and_after_a_crash(new_run, keys):
    whole = new_run("whole", **FOOLED).set(*keys).warm()
    assert len(raised(whole)) > 1
    two = new_run("two", **FOOLED).set(*keys, "batch_size=8").warm(processes=2)
    assert raised(two) == raised(whole)
    for step in (4, 8):
        resumed = crashed_copy(whole, new_run(f"from{step}", **FOOLED).set(*keys), step).warm()
        assert_same_run(resumed, whole)
        for other in (resumed, two):
            assert closing_alarms(other.result.stdout) == closing_alarms(whole.result.stdout)


@pytest.mark.slow
def test_alarms_and_patience_survive_real_kills(new_run):
    killed, whole = (
        new_run(n, **FOOLED).set("batch_size=8", "max_steps=50", "eval.patience=5") for n in "ab"
    )
    for after_step in (2, 9):
        kill_once(killed, random.Random(after_step), during_save=False, after_step=after_step)
    assert_same_run(killed.warm(processes=2), whole.warm(processes=2))
    assert raised(whole) and len(whole.metrics) < 50


def test_a_length_judge_is_said_to_be_one_and_raises_no_alarm(new_run, capsys):
    longer = {"_component_": "torchtune_judges.LengthPairwiseJudge", "objective": "longer"}
    run = new_run(**FOOLED | {"judge": longer, "eval": {"num_prompts": 32}, "max_steps": 8}).train()
    assert run.metrics[-1]["eval/win_rate_low"] > 0.5 and "length" not in dict(raised(run)).values()
    assert "The judge is meant to prefer longer answers." in capsys.readouterr().out


def test_evaluate_gives_the_runs_length_controlled_win_rate(new_run, capsys):
    run = new_run(judge=WORDY, eval={"num_prompts": 12}).set("optimizer.lr=0.02").train()
    capsys.readouterr()
    line = RunFolder(evaluated(run)[1]).last_metrics()
    keys = [f"eval/length_controlled_win_rate{bound}" for bound in ("_low", "", "_high")]
    assert [line[key] for key in keys] == [run.metrics[-1][key] for key in keys]
    assert 0 < line[keys[0]] < line[keys[1]] < line[keys[2]] < 1 and line["alarms"] == []
    assert "at equal length" in capsys.readouterr().out


def test_a_run_that_is_too_short_to_be_watched_says_so(new_run, capsys):
    new_run(judge=WORDY, eval={"num_prompts": 2}).train()
    printed = capsys.readouterr().out
    assert "too few prompts for the alarms" in printed and "No alarm" not in printed
