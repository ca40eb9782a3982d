"""`eval.suites`, and held-out prompts that do not depend on the seed."""

import shutil
from unittest.mock import patch

import pytest
from torchtune_judges.recipes import evaluate

from tests.fakes import IS_SHORT
from tests.runs import ROOT, Run, assert_same_run, read_jsonl, write_jsonl
from tests.support.blocks import BY_COLUMN, LENGTH, mixed, rewarded
from tests.support.evaluations import best_of, eval_metrics, evaluated
from tests.support.judging import llm_judge
from tests.support.preview import preview
from tests.support.resuming import KEYS, crashed_copy
from torchtune_judges import InputError
from torchtune_judges.alarms import Watch
from torchtune_judges.config import parse_config
from torchtune_judges.processes import World
from torchtune_judges.storage.run_folder import RunFolder

LONGER = LENGTH | {"objective": "longer"}


@pytest.fixture
def suite(tmp_path):
    def block(prompts=tuple(f"Other {n}" for n in range(6)), judge=IS_SHORT, **keys):
        source = write_jsonl(tmp_path / f"suite{len(prompts)}.jsonl", [{"prompt": one} for one in prompts])
        return {"dataset": {"source": source}, "judge": judge, **keys}

    return block


def samples(run, step, name=""):
    return read_jsonl(RunFolder(run.output).samples(step, name))


def test_a_suite_scores_what_the_same_prompts_would_as_validation_data(new_run, suite):
    own = suite(sampling={"num_samples": 2, "max_new_tokens": 14})
    with_suite = (
        new_run("a", eval={"num_prompts": 0, "suites": {"other": own}}).set("optimizer.lr=0.02").train()
    )
    validated = new_run("b", eval=own).set("optimizer.lr=0.02").train()
    expected = {k: v for k, v in eval_metrics(validated.metrics[-1]).items() if "training_judge" not in k}
    assert {k.replace("other/", ""): v for k, v in eval_metrics(with_suite.metrics[-1]).items()} == expected
    assert "eval/other/length_controlled_win_rate" in with_suite.metrics[-1]
    assert with_suite.pairs == validated.pairs


def test_a_suite_takes_no_template_from_training_and_is_never_trained_on(new_run, suite):
    shared = ["Question 0", "Question  1?"]
    run = new_run(max_steps=None, eval={"num_prompts": 0, "suites": {"old": suite([*shared, "New"])}})
    run.set("dataset.template='Say: {prompt}'").train()
    assert {line["row"] for line in run.pairs} == set(range(2, 40))
    assert [line["prompt"] for line in samples(run, 0, "old")] == [*shared, "New"]


def test_a_suite_that_joins_on_a_resume_loses_the_rows_of_training(new_run, suite):
    run = new_run(resume_from_checkpoint=True, max_steps=1).train().set("max_steps=2")
    run.config.eval.suites = {"late": suite(["Question 0", "New"]), "all_seen": suite(["Question 0"])}
    assert [line["prompt"] for line in samples(run.train(), 2, "late")] == ["New"]
    assert not any("all_seen" in key for key in run.metrics[-1])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("math", {"judge": None}, r"eval\.suites\.math\.judge"),
        ("math", {"dataset": None}, r"eval\.suites\.math\.dataset"),
        ("math", {"jugde": {}}, r'eval\.suites\.math\.jugde.*Did you mean "judge"'),
        ("math", {"judge": {"_component_": "no.Judge"}}, r"eval\.suites\.math\.judge"),
        (
            "math",
            {"judge": rewarded(ok="torchtune_judges.rewards.accuracy_reward")},
            r"Set eval\.suites\.math\.dataset\.column_map\.solution",
        ),
        ("math", {"sampling": {"temperatur": 1}}, r"eval\.suites\.math\.sampling\.temperatur"),
        ("math", {"sampling": {"max_new_tokens": 5000}}, r"eval\.suites\.math.*context"),
        ("math", {"sampling": {"stop_tokens": [99999]}}, r"eval\.suites\.math\.sampling\.stop_tokens"),
        ("../up", {}, "a name is"),
        ("start", {}, "a name is"),
    ],
)
def test_a_faulty_suite_is_refused_before_weights_load(new_run, suite, name, change, message):
    block = {key: value for key, value in (suite() | change).items() if value is not None}
    with patch("torchtune_judges.run.base.load_policy", None), pytest.raises(InputError, match=message):
        new_run(eval={"suites": {name: block}}).recipe()


def test_a_suite_cannot_share_its_name_with_a_part(new_run, suite):
    dataset = mixed(chat={"source": "bundled:questions"})
    with pytest.raises(InputError, match=r"eval\.suites\.chat: a part"):
        new_run(dataset=dataset, eval={"suites": {"chat": suite()}}).recipe()


def test_a_suite_that_gets_worse_is_announced_and_can_choose_the_best_model(new_run, suite, capsys):
    longer = suite([f"Other {n}" for n in range(48)], LONGER)
    keys = {
        "num_prompts": 2,
        "every_n_steps": 4,
        "keep_best": "eval/long/win_rate",
        "suites": {"long": longer},
    }
    run = (
        new_run(eval=keys, batch_size=16, max_steps=12, epochs=9).set("optimizer.lr=0.01").train(report=True)
    )
    assert any("suite_worse" in line["alarms"] for line in run.metrics) and best_of(run)[0] == 0
    assert 'On the suite "long": it wins' in capsys.readouterr().out
    assert "Before and after, on the suite long" in (run.output / "report.html").read_text()
    line = RunFolder(evaluated(run)[1]).last_metrics()
    assert eval_metrics(line) == eval_metrics(run.metrics[-1]) and line["alarms"] == ["suite_worse"]


def test_a_suites_hosted_judge_is_paid_for_and_projected(new_run, suite, server, capsys):
    server.counts_tokens = True
    run = new_run(eval={"num_prompts": 0, "suites": {"other": suite(judge=llm_judge(server))}})
    assert preview(run, capsys, "--json")["estimated_requests"] >= 6
    before = len(server.usage)
    run.set("optimizer.lr=0.1").train()
    assert sum(line["judge/requests"] for line in run.metrics) == len(server.usage) - before > 0


@pytest.mark.slow
def test_suites_are_the_same_on_two_processes_and_a_resume_sets_later_samples_aside(new_run, suite):
    keys = KEYS | {"judge": BY_COLUMN, "eval": KEYS["eval"] | {"suites": {"a": suite(), "b": suite(["One"])}}}
    whole, two = new_run("whole", **keys).train(), new_run("two", batch_size=2, **keys).warm(processes=2)
    assert all(samples(two, 6, name) == samples(whole, 6, name) for name in "ab")
    resumed = crashed_copy(whole, new_run("resumed", **keys), 3).train()
    assert_same_run(resumed, whole)
    assert (resumed.output / "set_aside/1/eval_suites_a_step_000004.jsonl").exists()


def test_an_alarm_stands_when_its_suite_is_replaced_and_a_finished_run_takes_no_new_one(new_run, suite):
    keys = {"num_prompts": 0, "suites": {"long": suite([f"Other {n}" for n in range(48)], LONGER)}}
    run = new_run(eval=keys, batch_size=16, max_steps=8, epochs=9, resume_from_checkpoint=True)
    run.set("optimizer.lr=0.02").train()
    [alarm] = Watch.replay(RunFolder(run.output), run.metrics).alarms
    assert evaluated_suites(run) == {"eval/long/win_rate": run.metrics[-1]["eval/long/win_rate"]}
    run.config.eval.suites.new = suite()
    with pytest.raises(InputError, match=r"would change nothing: eval\.suites\.new"):
        run.recipe()
    run.config.eval.suites = {"long": suite(["Else"])}
    run.set("max_steps=9").train()
    assert Watch.replay(RunFolder(run.output), run.metrics).alarms == [alarm]


def evaluated_suites(run):
    config = parse_config(run.config, evaluate.EvaluateConfig)
    evaluate.main(config, World.join("cpu"))
    [folder] = run.output.glob("evaluations/*")
    return {
        key: value for key, value in RunFolder(folder).last_metrics().items() if key.endswith("/win_rate")
    }


def test_a_preview_names_a_suite_whose_judge_abstains(new_run, suite, capsys):
    mute = suite(judge=rewarded(none="tests.fakes.no_reward"))
    text = preview(new_run(eval={"num_prompts": 0, "suites": {"mute": mute}}), capsys)
    assert "the suite mute: 6 rows" in text and "eval.suites.mute.judge: gave no verdict" in text


def held_out(run):
    return {line["prompt"] for line in samples(run, 0)}


@pytest.mark.parametrize("source", ["dataset", "eval.dataset", "mixture"])
def test_the_seed_does_not_choose_the_prompts_to_evaluate_on(new_run, source):
    parts = mixed(chat={"source": "bundled:questions"}, math={"source": "bundled:sums"})
    own = {"num_prompts": 4} | (
        {"dataset": {"source": "bundled:questions"}} if source == "eval.dataset" else {}
    )
    keys = {"eval": own, "max_steps": 1} | ({"dataset": parts} if source == "mixture" else {})
    first, second = (new_run(str(seed), seed=seed, **keys).train() for seed in (1, 2))
    assert held_out(first) == held_out(second) == evaluated(second)[0] and first.pairs != second.pairs
    if source == "dataset":
        with pytest.raises(InputError, match="held prompts out by 0"):
            evaluated(second, "eval.split_seed=1")
    assert held_out(new_run("other", **keys).set("eval.split_seed=1").train()) != held_out(first)


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_stored_run_keeps_the_prompts_that_its_seed_held_out(tmp_path, has_checkpoint):
    """The fixture has seed 5, and no split seed."""
    folder = shutil.copytree(ROOT / "tests/fixtures/format_4_seeded", tmp_path / "run")
    run = Run(folder, ROOT / "tests/fixtures/format_1/model", **KEYS | {"judge": BY_COLUMN, "seed": 5})
    before = held_out(run.set("lora.rank=2"))
    if not has_checkpoint:
        shutil.rmtree(run.output / "checkpoints")
    with pytest.raises(InputError, match=r"eval.split_seed \(was 5, is 0\)"):
        run.set("eval.split_seed=0").recipe()
    run.set("eval.split_seed=null").train().set("epochs=3").train()
    assert held_out(run) == before == evaluated(run)[0]
    assert not before & {line["prompt"] for line in run.pairs}
    assert before != held_out(Run(tmp_path / "new", run.config.pretrained, **KEYS | {"seed": 5}).train())
