"""The recipe through torchrun, with FSDP2 over gloo."""

import pytest
from safetensors.torch import load_file

from tests.runs import assert_same_weights
from tests.support.blocks import BY_COLUMN

pytestmark = pytest.mark.slow

P, T = "pair", "tie"


def test_processes_and_accumulation_give_the_same_update(new_run, model):
    # Rank 0 takes the even rows. Step 1: uneven pairs. 2: rank 1 has only ties. 3: both have. 4: one prompt.
    verdicts = [P, P, P, T, P, T, P, P] + [P, T] * 4 + [T] * 8 + [P]
    keys = {
        "rows": [{"prompt": f"Q{'?' * i}", "verdict": verdict} for i, verdict in enumerate(verdicts)],
        "judge": BY_COLUMN,
        "optimizer": {"_component_": "torch.optim.SGD", "lr": 0.5, "momentum": 0.9},
        "clip_grad_norm": 0.3,
        "shuffle": False,
        "max_steps": None,
    }
    one = new_run("one", batch_size=8, **keys).train()
    assert [line["num_pairs"] for line in one.metrics] == [6, 4, 0, 1]
    assert one.metrics[2]["loss"] is None
    with pytest.raises(AssertionError):
        assert_same_weights(one.weights, load_file(model / "model.safetensors"), atol=1e-3)

    accumulated = new_run("accumulated", batch_size=2, gradient_accumulation_steps=4, **keys).train()
    two = new_run("two", batch_size=2, gradient_accumulation_steps=2, **keys)
    two.tune("enable_activation_checkpointing=true", processes=2)
    large = new_run("large", batch_size=4, **keys)
    large.warm("judge._component_=tests.fakes.WithOneDNN", processes=2)
    for other in (accumulated, two, large):
        assert other.pairs == one.pairs
        assert_same_weights(other.weights, one.weights, atol=2e-6)
        for key in ("loss", "grad_norm", "kl", "tie_rate", "completion_tokens"):
            assert [m.get(key) for m in other.metrics] == pytest.approx(
                [m.get(key) for m in one.metrics], abs=1e-5
            )


def test_two_processes_train_and_evaluate_in_bf16(new_run, model_of):
    judge = {"_component_": "tests.fakes.NotesDtypes"}
    run = new_run(model=model_of("qwen3"), judge=judge, dtype="bf16", eval={"num_prompts": 1})
    run.warm(processes=2)
    assert [line["num_pairs"] for line in run.metrics] == [8, 8, 8]
    assert {path.name for path in run.folder.glob("rank*")} == {f"rank{r}_torch.bfloat16" for r in range(2)}
    assert max(line["sampler_gap"] for line in run.metrics) < 0.05
    assert run.result.stdout.count("On 1 held-out prompts") == 1
