import pytest
import torch

from tests.fakes import IS_SHORT
from tests.runs import write_jsonl
from tests.support.blocks import LENGTH, mixed, routed
from tests.support.preview import preview

MATH = {
    "_component_": "torchtune_judges.RewardPairwiseJudge",
    "rewards": {"correct": "torchtune_judges.rewards.accuracy_reward"},
}


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"lora": {"quantize_base": True}}])
def test_it_shows_the_runs_own_first_samples_with_no_optimizer_and_writes_nothing(
    new_run, capsys, monkeypatch, keys
):
    run = new_run(judge=IS_SHORT, eval={"num_prompts": 4}, max_steps=None, **keys)
    with monkeypatch.context() as patches:
        patches.setattr(torch.optim.Optimizer, "__init__", None)
        result = preview(run, capsys, "--json", "--prompts", "4")
    assert {path.name for path in run.folder.iterdir()} == {"config.yaml", "prompts.jsonl"}
    first, *others = run.train().metrics
    assert all(
        result[key] == first[key] for key in ("num_prompts", "tie_rate", "truncated_rate", "rewards/short")
    )
    assert result["num_steps"] == 1 + len(others) and result["files"] == {run.config.dataset.source: 40}
    shown = {one["prompt"]: {sample["text"] for sample in one["samples"]} for one in result["examples"]}
    assert shown == {pair["prompt"]: {pair["chosen"], pair["rejected"]} for pair in run.pairs[:4]}
    assert result["rendered_prompt"].endswith("<|im_start|>assistant\n") and result["estimated_seconds"] > 0

    result = preview(run, capsys, "--json", "--nproc_per_node", "3")
    assert result["num_steps"] == 3 and "holds another run's" in result["advice"][0]


@pytest.mark.slow
def test_it_says_that_all_prompts_tie_and_why(new_run, capsys):
    run = new_run(
        rows=[{"prompt": f"Q{i}", "solution": 987654} for i in range(20)],
        judge=MATH,
        sampling={"max_new_tokens": 40},
    )
    text = " ".join(preview(run, capsys).split())
    assert (
        'All prompts tie, so nothing would be trained. The reward "correct" gave 0.0 to every sample' in text
    )
    assert "no final answer that it can read" in text and "dataset.examples" in text and "\x1b" not in text


def test_a_mixture_is_previewed_by_part(new_run, capsys, tmp_path):
    sums = write_jsonl(tmp_path / "sums.jsonl", [{"prompt": f"Q{i}", "solution": 987654} for i in range(9)])
    dataset = mixed(math={"source": sums}, chat={"source": "bundled:questions"})
    text = preview(new_run(dataset=dataset, judge=routed(math=MATH, chat=LENGTH)), capsys)
    assert "math: All prompts tie" in text and "chat: All" not in text
    assert "A prompt of chat" in text and "chat: bundled:questions: 200 rows" in text


def test_a_judges_prints_stay_out_of_the_json_and_a_mistake_is_named(new_run, capsys):
    run = new_run(judge={"_component_": "tests.fakes.AlwaysFirst"})
    assert preview(run, capsys, "--json", "batch_size=3")["num_prompts"] == 16
    with pytest.raises(SystemExit, match="batch_sise: unknown key"):
        preview(run, capsys, "batch_sise=3")
