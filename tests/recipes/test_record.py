"""The config, the report and `best/` describe the steps that were taken, and no verdict is deleted."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file
from torchtune_judges.recipes.online_dpo_distributed import Recipe

from tests.fakes import IS_SHORT
from tests.runs import assert_same_run, assert_same_weights, read_jsonl, write_jsonl
from tests.support.evaluations import best_of, best_run, eval_metrics, evaluated
from tests.support.resuming import crashed_copy, saved_steps
from tests.tiny import load_hf
from torchtune_judges.cli import main
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.models import open_pretrained
from torchtune_judges.storage import run_folder

pytestmark = pytest.mark.slow

RESUMES = {"resume_from_checkpoint": True}
IDS = torch.tensor([[1, 40, 50, 60, 70]])


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    monkeypatch.setattr("torchtune_judges.reporting.report.page.draw_charts", lambda runs: [])


def stored(run):
    return OmegaConf.load(run.output / "config.yaml")


@pytest.mark.parametrize(
    ("keys", "steps"),
    [({}, "3 6"), ({"save_every_n_minutes": 45}, "5"), ({"save_every_n_minutes": None}, "")],
)
def test_a_run_saves_every_half_hour_by_default(new_run, monkeypatch, keys, steps):
    class TenMinuteSteps(Recipe):
        def train_step(self, step, batches):
            super().train_step(step, batches)
            monkeypatch.setattr(clock, "monotonic", lambda: 600 * step)

    clock = type("Clock", (), {"monotonic": lambda: 0})
    monkeypatch.setattr("torchtune_judges.checkpoint.manager.time", clock)
    run = new_run(max_steps=7, save_at_end=False, **keys).train(TenMinuteSteps)
    assert sorted(path.name[-1] for path in run.output.glob("checkpoints/*")) == steps.split()


def test_two_processes_agree_on_when_it_is_time(new_run):
    run = new_run(save_every_n_minutes=1e-9, keep_last_n_checkpoints=None, save_at_end=False)
    assert saved_steps(run.warm(processes=2)) == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("step", "key"), [(0, "resume_from_checkpoint"), (2, "resume_from_checkpoint"), (0, "overwrite")]
)
def test_verdicts_past_the_checkpoint_are_set_aside(new_run, step, key):
    keys = {
        "max_steps": 4,
        "save_every_n_steps": 1,
        "keep_last_n_checkpoints": None,
        "eval": {"num_prompts": 2},
    }
    whole = new_run("whole", **keys).train()
    run = crashed_copy(whole, new_run(**keys, **{key: True}), step)
    run.recipe()
    assert run.pairs + read_jsonl(run.output / "set_aside/1/pairs.jsonl") == whole.pairs
    assert len(run.pairs) == 4 * step and (run.output / "set_aside/1/eval_step_000004.jsonl").exists()


@pytest.mark.parametrize(
    "change", ["judge.objective=longer", "optimizer.lr=0.5", "sampling.temperature=0.5", "loss.beta=0.3"]
)
def test_a_finished_run_is_not_relabelled(new_run, change):
    run = new_run(**RESUMES).train()
    before = (run.output / "config.yaml").read_text()
    with pytest.raises(
        InputError, match=f"finished at step 3, so this would change nothing: {change.split('=')[0]}"
    ):
        run.set(change).train()
    assert (run.output / "config.yaml").read_text() == before


def test_a_finished_run_may_go_back_to_an_older_checkpoint_with_other_settings(new_run):
    run = new_run(save_every_n_steps=1, keep_last_n_checkpoints=3, resume_from_checkpoint=True).train()
    before = run.metrics
    shutil.rmtree(run.output / "checkpoints/step_000003")
    assert [line["lr"] for line in run.set("optimizer.lr=0.25").train().metrics] == [1e-3, 1e-3, 0.25]
    assert stored(run).optimizer.lr == 0.25
    assert json.loads((run.output / "set_aside/1/metrics.jsonl").read_text()) == before[-1]


def test_a_finished_run_may_be_started_again_as_a_scheduler_would(new_run):
    run = new_run(**RESUMES).train()
    assert_same_run(
        run.set("stop_timeout_seconds=9", "micro_batch_tokens=99").train(), new_run("once").train()
    )
    assert stored(run).stop_timeout_seconds == 15


def test_the_report_says_from_which_step_a_setting_held(new_run):
    run = new_run(max_steps=2, **RESUMES).train()
    run.set("max_steps=9", "optimizer.lr=0.125").recipe().run.folder.unlock()  # which takes no step
    assert stored(run).optimizer.lr == 1e-3
    page = (run.set("max_steps=4", "optimizer.lr=0.25").train(report=True).output / "report.html").read_text()
    assert (
        "<td>step 3<td>optimizer.lr<td>0.001<td>0.25" in page
        and "0.125" not in page.partition("changed")[2][:600]
    )
    assert stored(run).optimizer.lr == 0.25

    shutil.rmtree(run.output / "checkpoints/step_000004")
    run.set("optimizer.lr=0.5", "max_steps=5").recipe()
    assert stored(run).optimizer.lr == 1e-3


def test_an_edited_config_is_set_aside_before_it_is_rewritten(new_run):
    run = new_run(max_steps=1, **RESUMES).train()
    with (run.output / "config.yaml").open("a") as file:
        file.write("# my note\n")
    run.set("max_steps=2").train()
    assert "# my note" in (run.output / "set_aside/1/config.yaml").read_text()


def test_overwrite_beside_a_resume_is_refused_with_advice_that_works(new_run):
    run = new_run(max_steps=2, overwrite=True, **RESUMES).train()
    with pytest.raises(InputError, match=r"overwrite=false to go on, or resume_from_checkpoint=false"):
        run.set("max_steps=3").train()
    assert len(run.set("overwrite=false").train().metrics) == 3


@pytest.mark.parametrize(
    ("name", "call"), [("metrics.jsonl", 2), ("metrics.jsonl", 3), ("metrics.jsonl", 4), ("pairs.jsonl", 2)]
)
def test_one_failed_write_leaves_no_gap_in_the_logs(new_run, monkeypatch, name, call):
    whole, calls, real = best_run(new_run, "whole", max_steps=2).train(), [], Path.open

    def failing(path, mode="r", *args, **keys):
        if (path.name, mode) == (name, "a"):
            calls.append(path)
            if len(calls) == call:
                raise OSError(28, "No space left on device")
        return real(path, mode, *args, **keys)

    monkeypatch.setattr(Path, "open", failing)
    run = best_run(new_run, "run", max_steps=2)
    with pytest.raises(RunError, match="No space left"):
        run.train()
    assert_same_run(run.train(), whole)
    assert best_of(run)[0] == 2


def test_logging_and_the_report_grow_with_the_steps(new_run, monkeypatch):
    parse, costs = run_folder._parse, []
    for steps in (6, 60):
        parsed = []
        monkeypatch.setattr(
            run_folder, "_parse", lambda *args, parsed=parsed: parsed.append(1) or parse(*args)
        )
        run = new_run(
            f"{steps}", max_steps=steps, epochs=9, batch_size=1, eval={"num_prompts": 1, "every_n_steps": 2}
        )
        run.set("sampling.max_new_tokens=1").train(report=True)
        costs.append((len(parsed), (run.output / "report.html").stat().st_size))
    assert all(large <= 10.5 * small for small, large in zip(*costs, strict=True))


@pytest.mark.parametrize("text", ["word " * 6400, "<" * 3000], ids=["long", "escaped"])
def test_the_report_is_capped_and_says_what_it_left_out(new_run, text):
    run = new_run(max_steps=1).train()
    write_jsonl(run.output / "pairs/pairs.jsonl", [run.pairs[0] | {"prompt": text, "chosen": text}] * 1000)
    write_jsonl(run.output / "metrics.jsonl", [run.metrics[0] | {"num_prompts": 1000}])
    main(["report", str(run.output), str(run.output), "--output", str(path := run.folder / "both.html")])
    assert len(page := path.read_text()) < 5e6 and "from an even sample of all 1000" in page
    assert ("28,000 characters are left out" in page) == (len(text) > 4000)


@pytest.mark.parametrize("keys", [{}, {"lora": {}}, {"lora": {"merge": False}}, {"dtype": "bf16"}])
def test_the_starting_model_is_best_if_no_step_beats_it(new_run, model, capsys, keys):
    longer = {"_component_": "torchtune_judges.LengthPairwiseJudge", "objective": "longer", "unit": "tokens"}
    evaluation = {"num_prompts": 12, "judge": longer, "keep_best": "eval/win_rate"}
    run = new_run(eval=evaluation, max_steps=7, **keys).set("optimizer.lr=0.03").train()
    assert run.metrics[-1]["eval/win_rate"] <= 0.5 and best_of(run)[0] == 0
    assert "The best model, the starting one" in capsys.readouterr().out
    dtype = torch.bfloat16 if "dtype" in keys else torch.float32
    assert torch.equal(load_hf(run.output / "best", dtype)(IDS).logits, load_hf(model, dtype)(IDS).logits)


@pytest.mark.parametrize("figure", ["truncated_rate", "change/truncated_rate", "truncated_rate_high"])
def test_a_figure_with_a_known_direction_needs_no_minimize(new_run, figure):
    evaluation = {"num_prompts": 12, "every_n_steps": 1, "keep_best": f"eval/{figure}"}
    run = new_run(eval=evaluation, max_steps=6).set("optimizer.lr=0.03", "sampling.max_new_tokens=4").train()
    values = [line[f"eval/{figure}"] for line in run.metrics]
    assert json.loads((run.output / "best/best.json").read_text())["value"] == min(values) < max(values)


@pytest.mark.parametrize("key", ["batch_size", "max_retries", "base_url", "hf_token"])
def test_a_harmless_key_does_not_start_the_choice_again(new_run, key):
    run = best_run(new_run, "run", max_steps=3)
    run.config.eval.judge.rewards.peak = {"_component_": "tests.fakes.by_step_with", key: "1"}
    run.train().set("max_steps=4", f"eval.judge.rewards.peak.{key}='2'").train()
    assert best_of(run)[0] == 2 and not (run.output / "set_aside").exists()


@pytest.mark.parametrize(
    "change", ["eval.sampling.min_p=0.1", "eval.minimize=true", "golds", "eval.judge.margin=1"]
)
def test_when_it_does_start_again_the_old_best_is_set_aside(new_run, tmp_path, change):
    def write_golds(gold):
        return write_jsonl(tmp_path / "validation.jsonl", [{"prompt": "V", "solution": gold}])

    run = best_run(new_run, "run", max_steps=2).set(f"eval.dataset.source={write_golds(1)}")
    old = best_of(run.train())[2]
    write_golds(2) if change == "golds" else run.set(change)
    assert best_of(run.set("max_steps=3").train())[0] != 2
    assert_same_weights(load_file(run.output / "set_aside/1/best/model.safetensors"), old)


def test_a_best_from_steps_that_were_undone_says_so(new_run, capsys):
    whole = best_run(new_run, "whole", max_steps=2).train()
    crashed_copy(whole, best_run(new_run, "run", max_steps=1), 1).train()
    assert "of step 2 by eval/rewards/peak in an earlier attempt" in capsys.readouterr().out


@pytest.mark.parametrize("lora", [{}, {"quantize_base": True}, {"quantize_base": True, "merge": False}])
def test_every_adapter_loads_in_peft_as_the_model_that_was_evaluated(new_run, tmp_path, lora):
    import peft
    from transformers import AutoTokenizer

    run = best_run(new_run, "run", max_steps=2, lora=lora).set("optimizer.lr=0.05").warm(processes=2)
    merged = best_run(new_run, "merged", max_steps=2, lora=lora | {"merge": True}).set("optimizer.lr=0.05")
    expected = load_hf(merged.warm(processes=2).output / "final")(IDS).logits
    main(["export", str(run.output / "checkpoints/step_000002"), str(tmp_path / "exported")])
    best = run.output / ("best/adapter" if lora.get("merge", True) else "best")
    for folder in (run.output / "adapter", best, tmp_path / "exported"):
        logits = peft.AutoPeftModelForCausalLM.from_pretrained(folder)(IDS).logits
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
        assert AutoTokenizer.from_pretrained(folder).chat_template


@pytest.mark.parametrize("name", ["best", "best/adapter", "final"])
def test_evaluate_gives_a_bf16_lora_model_its_metrics(new_run, name):
    run = best_run(new_run, "run", max_steps=2, lora={}, dtype="bf16", judge=IS_SHORT)
    run.set("eval.num_prompts=20", "optimizer.lr=1e-4").train()
    _, folder = evaluated(run, f"eval.model={run.output / name}", "eval.judge=null")
    for line, own in zip(
        *(read_jsonl(p) for p in (folder / "eval/step_000001.jsonl", run.output / "eval/step_000002.jsonl")),
        strict=True,
    ):
        assert line["text"] == own["text"]
    assert eval_metrics(read_jsonl(folder / "metrics.jsonl")[0])


def test_an_adapter_knows_its_base_by_content(new_run, model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    run = best_run(new_run, "run", max_steps=2, lora={}).set(f"pretrained={base}").train()
    main(["export", str(run.output / "checkpoints/step_000002"), str(tmp_path / "exported")])
    os.utime(base / "model.safetensors")
    assert open_pretrained(str(run.output / "adapter")).adapter
    shutil.copy(new_run("other").train().output / "final/model.safetensors", base)
    for folder in (run.output / "adapter", run.output / "best/adapter", tmp_path / "exported"):
        with pytest.raises(InputError, match="trained on other weights than those that are now in"):
            open_pretrained(str(folder))


def test_a_qlora_adapter_goes_on_only_over_a_quantized_base(new_run):
    first = new_run("first", lora={"quantize_base": True}, max_steps=1).train()
    run = new_run(model=first.output / "adapter", lora={}, max_steps=1)
    with pytest.raises(InputError, match=r"Set lora\.quantize_base=true"):
        run.train()
    assert_same_weights(run.set("lora.quantize_base=true", "optimizer.lr=0").train().weights, first.weights)


@pytest.mark.parametrize("is_older", [False, True])
def test_a_resume_refuses_another_chat_template(new_run, model, tmp_path, is_older):
    run = new_run(model=(base := shutil.copytree(model, tmp_path / "base")), max_steps=1, **RESUMES).train()
    if is_older:
        record = json.loads((path := run.output / "checkpoints/step_000001/checkpoint.json").read_text())
        del record["identity"]["the chat template"]
        path.write_text(json.dumps(record))
    (base / "chat_template.jinja").write_text("Hi. " + (base / "chat_template.jinja").read_text())
    with pytest.raises(InputError, match="What changed: the chat template"):
        run.set("max_steps=2").train()


def test_mlflow_gets_names_that_it_takes(new_run):
    judge = IS_SHORT | {"rewards": {"is short?": "tests.fakes.is_short"}}
    keys = {"judge": judge, "eval": {"num_prompts": 2, "sampling": {"num_samples": 2}}, "max_steps": 1}
    recipe = new_run(metric_logger={"_component_": "tests.fakes.MLFlowLogger"}, **keys).recipe()
    recipe.train()
    assert {"eval/pass_at_2/is short_", "rewards/is short_", "loss"} <= recipe.run.reporter.logger.names


@pytest.mark.parametrize("key", ["mode", "key"])
def test_a_change_that_the_stored_config_cannot_show_still_counts(new_run, monkeypatch, key):
    run = best_run(new_run, "run", max_steps=2)
    reward = {"_component_": "tests.fakes.by_step_with", key: "${oc.env:MODE}"}
    run.config.eval.judge.rewards = {"peak": "tests.fakes.by_step", "cites_url": reward}
    monkeypatch.setenv("MODE", "long")
    run.train()
    monkeypatch.setenv("MODE", "short")
    with pytest.raises(InputError, match=f"would change nothing: eval.judge.rewards.cites_url.{key}"):
        run.train()
    run.set("max_steps=3").train(report=True)
    assert (run.output / "set_aside/1/best").exists() and "a hidden value" in (
        run.output / "report.html"
    ).read_text()


def test_a_finished_run_is_not_trained_again_from_an_earlier_checkpoint(new_run):
    run = new_run(save_at_end=False, save_every_n_steps=2, **RESUMES).train()
    with pytest.raises(InputError, match="finished at step 3"):
        run.set("judge.objective=longer").train()


def test_a_value_that_an_older_run_did_not_mask_is_no_change(new_run):
    run = new_run(judge={"_component_": "tests.fakes.TakesAnything", "auth": "none"}, **RESUMES).train()
    (run.output / "config_history.json").unlink()
    (run.output / "config.yaml").write_text(
        (run.output / "config.yaml").read_text().replace("<secret>", "none")
    )
    assert len(run.train().metrics) == 3
