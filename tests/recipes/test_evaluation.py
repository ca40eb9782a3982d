from statistics import fmean

import pytest
from omegaconf import OmegaConf
from torchtune_judges.recipes import evaluate

from tests.runs import read_jsonl, write_jsonl
from tests.support.evaluations import evaluated
from tests.support.learning import learning_run
from torchtune_judges.cli import main
from torchtune_judges.config import parse_config
from torchtune_judges.errors import InputError
from torchtune_judges.processes import World

LONGER = {"_component_": "torchtune_judges.LengthPairwiseJudge", "objective": "longer", "unit": "tokens"}
ROWS = [{"prompt": f"Question {i}"} for i in range(120)]


def last_evaluation(run):
    [path] = run.output.glob("evaluations/*/metrics.jsonl")
    return read_jsonl(path)[-1]


@pytest.mark.slow
def test_the_win_rate_by_two_judges_in_training_and_from_the_recipe(new_run):
    run = learning_run(new_run, rows=ROWS, eval={"num_prompts": 40, "judge": LONGER}).train(report=True)
    last = run.metrics[-1]
    before, after = (
        [line["tokens"] for line in read_jsonl(run.output / f"eval/step_{n:06d}.jsonl")] for n in (0, 30)
    )
    shorter = fmean(0.5 if new == old else new < old for old, new in zip(before, after, strict=True))
    assert (
        last["eval/training_judge/win_rate"] == shorter > 0.7
        and abs(last["eval/win_rate"] - (1 - shorter)) < 1e-9
    )
    assert "judges_disagree" in last["alarms"]
    assert "By the training judge the model wins" in (run.output / "report.html").read_text()

    run.warm(recipe="torchtune_judges/recipes/evaluate", processes=2)
    result = last_evaluation(run)
    assert result["eval/win_rate_high"] < 0.5 and "95% interval" in run.result.stdout
    assert result["eval/start/completion_tokens"] == last["eval/start/completion_tokens"]


def test_a_model_ties_with_itself_as_both_get_the_same_draws(new_run, model):
    run = new_run(rows=ROWS, eval={"num_prompts": 120, "model": str(model)})
    evaluate.main(parse_config(OmegaConf.create(run.config), evaluate.EvaluateConfig), World.join("cpu"))
    result = last_evaluation(run)
    assert (
        0.3
        < result["eval/win_rate_low"]
        < result["eval/win_rate"]
        == 0.5
        < result["eval/win_rate_high"]
        < 0.7
    )
    assert result["eval/change/completion_tokens_low"] == result["eval/change/completion_tokens_high"] == 0


def test_a_liking_for_one_position_wins_nothing(new_run):
    run = new_run(eval={"num_prompts": 9, "judge": {"_component_": "tests.fakes.AlwaysFirst"}}).train()
    assert run.metrics[-1]["eval/win_rate"] == 0.5


@pytest.mark.slow
def test_no_prompt_that_was_trained_on_counts_as_held_out(new_run, tmp_path):
    run = new_run(eval={"num_prompts": 6}, max_steps=8).train()
    held_out = {line["prompt"] for line in read_jsonl(run.output / "eval/step_000000.jsonl")}
    assert evaluated(run, "seed=5")[0] == held_out > evaluated(run, "seed=5", "eval.num_prompts=3")[0]
    assert evaluated(run, "seed=5", "dataset.template='{prompt}!'")[0] == {f"{text}!" for text in held_out}
    with pytest.raises(InputError, match="held only 6"):
        evaluated(run, "eval.num_prompts=7")
    other = write_jsonl(tmp_path / "other.jsonl", [{"prompt": "New"}, {"prompt": run.pairs[0]["prompt"]}])
    prompts, folder = evaluated(run, f"dataset.source={other}")
    assert prompts == {"New"} and OmegaConf.load(folder / "config.yaml").dataset.source == other
    assert len(list(run.output.glob("evaluations/*/metrics.jsonl"))) == 4
    with pytest.raises(SystemExit, match="is an evaluation"):
        main(["report", str(folder)])
