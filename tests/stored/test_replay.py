"""Stored rows within an online step."""

from unittest.mock import patch

import pytest
import torch
from transformers import AutoTokenizer

from tests.runs import assert_same_run, assert_same_weights, write_jsonl
from tests.support.resuming import KEYS, crashed_copy
from tests.support.stored import DEMONSTRATIONS, PAIRS, SGD, completion_rows, pair_rows
from tests.tiny import load_hf, plain_dpo_loss, plain_logprobs
from torchtune_judges import InputError

TIES = {
    "rows": [{"prompt": f"Q{n}", "verdict": "tie"} for n in range(9)],
    "judge": {"_component_": "tests.fakes.ByColumn"},
}


@pytest.fixture
def replay(tmp_path):
    def block(component, rows, **keys):
        return {
            "dataset": {"_component_": component, "source": write_jsonl(tmp_path / "kept.jsonl", rows)},
            **keys,
        }

    return block


def ids_of(model, row, *sides):
    render = AutoTokenizer.from_pretrained(model).apply_chat_template
    prompt = render(row["prompt"], add_generation_prompt=True)["input_ids"]
    return prompt, *(render(row["prompt"] + row[side])["input_ids"][len(prompt) :] for side in sides)


@pytest.mark.parametrize("processes", [None, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("component", [DEMONSTRATIONS, PAIRS])
def test_the_step_is_the_weighted_sum_of_both_losses(new_run, model, replay, component, processes):
    """With 9 prompts and a share of a quarter, a step replays 3 rows."""
    rows, policy = pair_rows(3), load_hf(model)
    if component == PAIRS:
        pairs = [ids_of(model, row, "chosen", "rejected") for row in rows]
        loss = plain_dpo_loss(policy, load_hf(model), pairs, beta=0.5)
    else:
        loss = -torch.cat([plain_logprobs(policy, *ids_of(model, row, "chosen")) for row in rows]).mean()
    loss.backward()
    keys = {"optimizer": SGD, "max_steps": 1, "batch_size": 10, "loss": {"beta": 0.5}}
    keys["rows"] = [{"prompt": f"Question {n}"} for n in range(9)]
    online = new_run("online", **keys).train().weights
    mixed = new_run("mixed", replay=replay(component, rows, share=0.25), **keys).set(
        "sampling.temperature=1.0"
    )
    mixed.warm("batch_size=5", processes=2) if processes else mixed.train()
    assert mixed.metrics[0]["replay/loss"] == pytest.approx(loss.item(), rel=1e-4)
    expected = {name: 0.75 * online[name] + 0.25 * (p - p.grad) for name, p in policy.named_parameters()}
    assert_same_weights(mixed.weights, expected, atol=1e-4)


def test_a_step_whose_prompts_all_tie_still_replays(new_run, replay, capsys):
    run = new_run(replay=replay(DEMONSTRATIONS, completion_rows(1)), **TIES).train()
    assert [line["loss"] for line in run.metrics] == [None] * 3
    assert run.metrics[2]["replay/loss"] < run.metrics[0]["replay/loss"]
    assert "The trained model is in" in capsys.readouterr().out


@pytest.mark.parametrize("processes", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_it_resumes_exactly_with_lora_and_steps_ahead(new_run, replay, processes):
    def finish(run):
        run.set("sampling.steps_ahead=1", f"batch_size={4 // (processes or 1)}")
        return run.warm(processes=processes) if processes else run.train()

    keys = KEYS | {"replay": replay(PAIRS, pair_rows(5), share=0.4), "lora": {"rank": 2}}
    keys["loss"] = {"_component_": "torchtune_judges.losses.SimPOLoss"}
    keys["replay"]["loss"] = {"_component_": "torchtune_judges.losses.DPOLoss"}
    whole = finish(new_run("whole", **keys))
    assert_same_run(finish(crashed_copy(whole, new_run("resumed", **keys), 3)), whole)


def test_a_held_out_prompt_is_never_replayed(new_run, replay):
    rows = [{"prompt": f"Q{n}", "completion": "A"} for n in range(12)]
    run = new_run(rows=rows, replay=replay(DEMONSTRATIONS, rows), eval={"num_prompts": 5})
    own = run.set("dataset.template='Say: {prompt}'").recipe().run
    assert {*own.replay.rows.tolist()} == {*range(12)} - {prompt.row for prompt in own.loader.split.held_out}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("replay.share=1", "replay.share: must be above 0 and at most 0.9"),
        ("replay.dataset.source=nowhere.jsonl", "replay.dataset: .*does not exist"),
        (
            "replay.dataset._component_=torchtune_judges.data.prompt_dataset",
            "replay.dataset: .* has no answers",
        ),
        ("replay.loss._component_=torchtune_judges.losses.DPOLoss", "replay.loss: is for pairs"),
    ],
)
def test_a_mistake_is_refused_before_weights_load(new_run, replay, override, message):
    with patch("torchtune_judges.run.base.load_policy", None), pytest.raises(InputError, match=message):
        new_run(replay=replay(DEMONSTRATIONS, completion_rows(3))).set(override).train()
