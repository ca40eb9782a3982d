"""`eval.patience`. Steps 1 to 6 score 5, 9, 1, 9, 7 and 3. The start scores 5."""

import pytest

from tests.fake_server import prefer_shorter
from tests.runs import assert_same_run
from tests.support.evaluations import best_of, best_run
from tests.support.judging import llm_judge
from tests.support.resuming import crashed_copy, saved_steps
from torchtune_judges import InputError


def patient(new_run, name, patience=2, **keys):
    return best_run(new_run, name, **keys).set(f"eval.patience={patience}")


@pytest.mark.parametrize(("patience", "last"), [(2, 4), (3, 5), (9, 6)])
def test_the_run_ends_so_many_evaluations_after_its_best(new_run, capsys, patience, last):
    run = patient(new_run, "run", patience, save_every_n_steps=None).train()
    assert (len(run.metrics), best_of(run)[0], saved_steps(run)) == (last, 2, [str(last)])
    assert (run.output / "final/config.json").exists()
    assert (f"ended at step {last}, as eval.patience" in capsys.readouterr().out) == (patience < 9)


def test_without_keep_best_the_win_rate_decides_and_the_start_may_stay_the_best(new_run):
    run = patient(new_run, "run").set("eval.keep_best=null").train()
    assert (len(run.metrics), best_of(run)[0]) == (2, 0)


@pytest.mark.parametrize("step", [1, 3, 4])
def test_a_resume_ends_where_the_run_did(new_run, step):
    whole = patient(new_run, "whole").train()
    resumed = crashed_copy(whole, patient(new_run, "resumed"), step).train()
    assert_same_run(resumed, whole)
    assert best_of(resumed)[0] == 2


def test_more_patience_goes_on_as_if_the_run_had_never_ended(new_run):
    run = patient(new_run, "run", 2).train().set("eval.patience=3").train()
    assert_same_run(run, patient(new_run, "whole", 3).train())


def test_a_run_that_has_ended_refuses_settings_that_would_change_nothing(new_run):
    run = patient(new_run, "run").train()
    with pytest.raises(InputError, match=r"finished at step 4.*optimizer.lr.*raise eval.patience"):
        run.set("optimizer.lr=0.5").train()


def test_a_new_evaluation_gets_the_whole_patience(new_run):
    run = patient(new_run, "run", 2, max_steps=3).train()
    run.set("max_steps=6", "eval.sampling.temperature=0.5").train()
    assert (len(run.metrics), best_of(run)[0]) == (5, 0)


def test_steps_that_were_judged_ahead_in_vain_are_counted_once(new_run, server):
    server.counts_tokens, server.answer = True, prefer_shorter
    run = patient(new_run, "run", judge=llm_judge(server)).set("sampling.steps_ahead=2")
    for patience, steps in [(2, 4), (2, 4), (3, 5)]:
        run.set(f"eval.patience={patience}").train()
        assert len(run.metrics) == steps
        assert sum(line["judge/requests"] for line in run.metrics) == len(server.usage)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_prompts": 2}, "set eval.every_n_steps"),
        ({"num_prompts": 0, "every_n_steps": 1}, "needs evaluations"),
    ],
)
def test_patience_without_evaluations_is_refused(new_run, keys, message):
    with pytest.raises(InputError, match=f"eval.patience: .*{message}"):
        new_run(eval={"patience": 2, **keys}).recipe()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["ours", "a copy"])
def test_two_processes_end_together_with_steps_in_flight(new_run, recipe):
    run = patient(new_run, "run", batch_size=2).set("sampling.steps_ahead=1", "lora.rank=2")
    run.warm(processes=2, **({} if recipe == "ours" else {"recipe": run.copy_recipe()}))
    assert len(run.metrics) == 4 and (run.output / "best/adapter").exists()


def test_an_evaluation_without_a_verdict_uses_no_patience(new_run):
    run = patient(new_run, "run").set("eval.judge.rewards.peak=tests.fakes.by_step_with_gaps").train()
    assert (len(run.metrics), best_of(run)[0]) == (6, 2)
