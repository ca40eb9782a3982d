import random
from types import SimpleNamespace

import pytest

from tests.fake_server import grade
from tests.runs import assert_same_run, write_jsonl
from tests.soak import kill_once
from tests.support.blocks import LENGTH, rewarded
from tests.support.stored import chat_rows


@pytest.mark.slow
def test_rubric_ranking_replay_suite_lora_and_sampling_ahead_resume_exactly_after_kills(
    new_run, server, tmp_path
):
    server.answer = grade
    criteria = {"odd": "Is odd", "a": "Has a", "e": {"text": "Has e", "weight": -0.5}}
    rubric = {"_component_": "torchtune_judges.rewards.get_rubric_reward", "criteria": criteria}
    chats = write_jsonl(tmp_path / "chats.jsonl", chat_rows(9))
    suite = {"dataset": {"source": "bundled:sums"}, "judge": LENGTH, "num_prompts": 3}
    keys = {
        "judge": rewarded(rubric=rubric | {"model": "m", "base_url": server.url}),
        "replay": {
            "dataset": {"_component_": "torchtune_judges.data.demonstration_dataset", "source": chats}
        },
        "eval": {"num_prompts": 3, "every_n_steps": 4, "suites": {"sums": suite}},
        "lora": {"rank": 2},
        "batch_size": 2,
        "epochs": 3,
        "max_steps": 16,
        "save_every_n_steps": 2,
        "resume_from_checkpoint": True,
    }
    sampling = "sampling={num_samples: 4, pairs_per_prompt: 3, steps_ahead: 1}"
    killed, whole = (new_run(name, **keys).set(sampling) for name in ("killed", "whole"))
    rng = random.Random(0)
    kill_once(killed, rng, during_save=False, after_step=2)
    assert "Resuming from" in killed.warm(processes=2).result.stderr
    whole.warm(processes=2)

    # An answer that was in flight at the kill is asked for again, so only the count of requests may differ.
    def unpaid(run):
        lines = [
            {key: value for key, value in line.items() if not key.startswith("judge/")}
            for line in run.metrics
        ]
        return SimpleNamespace(metrics=lines, pairs=run.pairs, weights=run.weights)

    assert_same_run(unpaid(killed), unpaid(whole))
    last = whole.metrics[-1]
    assert {"rewards/rubric/odd", "replay/loss", "eval/sums/win_rate"} <= last.keys() and last["lag"] == 1
    assert any(line["num_pairs"] > line["num_prompts"] for line in whole.metrics)
    assert (killed.output / "adapter/adapter_model.safetensors").exists()
