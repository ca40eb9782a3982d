"""The recipe on one process."""

import math
from statistics import fmean

import datasets
import pytest
import torch
from omegaconf import OmegaConf
from torchtune_judges.recipes.online_dpo_distributed import Recipe

from tests.runs import assert_same_weights
from tests.support.blocks import BY_COLUMN
from tests.support.learning import assert_learns_to_be_brief, learning_run
from tests.tiny import load_hf, plain_dpo_loss, write_model
from torchtune_judges.errors import InputError


def test_the_length_judge_shortens_completions(new_run):
    run = learning_run(new_run).train()
    assert_learns_to_be_brief(run)
    assert run.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("processes", [None, 1])
def test_a_gpu_learns_through_graphs_and_bf16(new_run, processes):
    run = learning_run(new_run, device="cuda", dtype="bf16").tune(processes=processes)
    assert_learns_to_be_brief(run)
    assert max(line.get("sampler_gap") or 0 for line in run.metrics) < 0.1


def test_the_sampled_ids_of_the_winning_pairs_are_what_is_trained_on(new_run, tmp_path):
    """Random bytes do not survive decoding, and the config asks for dropout, which must stay off."""
    seen = []

    class Recording(Recipe):
        def prompts_to_preferences(self, batch, step):
            preferences = super().prompts_to_preferences(batch, step)
            seen.append([judgement.rollout for judgement in preferences.judgements])
            return preferences

    folder = write_model(tmp_path / "model", attention_dropout=0.5)
    rows = [{"prompt": f"Q{i}", "verdict": ["pair", "tie", "pair", "abstain"][i % 4]} for i in range(12)]
    sgd = {"_component_": "torch.optim.SGD", "lr": 0.5}
    run = new_run(model=folder, rows=rows, judge=BY_COLUMN, optimizer=sgd, shuffle=False).train(Recording)

    policy, reference = load_hf(folder), load_hf(folder)
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.5)
    for rollouts, line in zip(seen, run.metrics, strict=True):
        pairs = [(r.prompt.token_ids, *sorted(c.token_ids for c in r.completions)) for r in rollouts[::2]]
        loss = plain_dpo_loss(policy, reference, pairs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert line["loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert (line["num_pairs"], line["tie_rate"], line["abstain_rate"]) == (2, 0.25, 0.25)
    assert any("\ufffd" in line["chosen"] for line in run.pairs)
    assert_same_weights(run.weights, dict(policy.named_parameters()), atol=2e-5)


def test_the_sampler_holds_the_newest_weights(new_run):
    run = new_run(judge=BY_COLUMN, max_steps=4).set(
        "optimizer.lr=1e-2", "sampling.temperature=0.7", "sampling.top_k=9"
    )
    assert max(line["sampler_gap"] for line in run.train().metrics) < 1e-5
    assert abs(run.metrics[-1]["kl"]) > 0.1


def test_the_schedule_spans_the_run_and_the_logger_gets_each_step(new_run, tmp_path):
    run = new_run(
        judge=BY_COLUMN,
        max_steps=4,
        lr_scheduler={
            "_component_": "torchtune.training.get_cosine_schedule_with_warmup",
            "num_warmup_steps": 2,
        },
        metric_logger={
            "_component_": "torchtune.training.metric_logging.DiskLogger",
            "log_dir": str(tmp_path / "logs"),
        },
    ).train()
    assert [line["lr"] for line in run.metrics] == pytest.approx([0, 5e-4, 1e-3, 5e-4])
    [log] = (tmp_path / "logs").glob("log_*.txt")
    assert [line.split(" |")[0] for line in log.read_text().splitlines()] == [
        f"Step {i}" for i in range(1, 5)
    ]


def test_the_runs_folder(new_run, tmp_path, capsys):
    rows = [{"prompt": f"Q{i}", "id": f"{i:03d}", "step": "mine", "row_step": i} for i in range(20)]
    run = new_run(rows=rows, eval={"num_prompts": 5, "every_n_steps": 2}, base="x")
    run.set("dataset.system_prompt=${base}", "dataset.chat_template_kwargs.api_key=hunter2").train()

    saved = (run.output / "config.yaml").read_text()
    assert OmegaConf.create(saved).dataset.system_prompt == "x" and "hunter2" not in saved
    assert [(line["step"], "eval/completion_tokens" in line) for line in run.metrics] == [
        (1, 0),
        (2, 1),
        (3, 1),
    ]
    for line in run.metrics:
        lines = [pair for pair in run.pairs if pair["step"] == line["step"]]
        assert line["completion_tokens"] == fmean(n for pair in lines for n in pair["tokens"])
        assert line["num_pairs"] == sum(pair["outcome"] == "pair" for pair in lines)
    for pair in run.pairs:
        assert pair["prompt"] == f"Q{int(pair['id'])}" and pair["row_row_step"] == "mine"
        assert (pair["tokens"][0] < pair["tokens"][1]) == (pair["outcome"] == "pair")
    files = str(run.output / "pairs/*.jsonl")
    loaded = datasets.Dataset.from_json(files, cache_dir=str(tmp_path / "cache"))
    assert list(loaded["chosen"]) == [pair["chosen"] for pair in run.pairs]
    printed = capsys.readouterr().out
    assert "On 5 held-out prompts" in printed and "before:" in printed


def test_evaluating_changes_nothing_in_training(new_run):
    seldom = new_run("seldom", eval={"num_prompts": 4}).train()
    often = new_run("often", eval={"num_prompts": 4, "every_n_steps": 1}).train()
    assert_same_weights(often.weights, seldom.weights)


def test_another_runs_folder_is_kept_unless_told(new_run):
    run = new_run().train()
    (run.output / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="overwrite=true"):
        run.train()
    assert len(run.metrics) == 3
    assert len(run.set("overwrite=true", "max_steps=1").train().metrics) == 1
    assert (run.output / "notes.txt").exists()


@pytest.mark.slow
def test_a_one_method_judge_in_the_working_folder_trains(new_run):
    run = new_run(judge={"_component_": "my_judge.Alphabetical"})
    (run.folder / "my_judge.py").write_text(
        "class Alphabetical:\n"
        "    def judge(self, prompt, candidates):\n"
        "        assert prompt.startswith('Question')\n"
        "        return candidates.index(min(candidates))\n"
    )
    won = [pair for pair in run.warm().pairs if pair["outcome"] == "pair"]
    assert won and all(pair["chosen"] < pair["rejected"] for pair in won)
