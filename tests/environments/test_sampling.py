"""Episodes in the built-in sampler, against transformers' plain pass."""

import threading
import time

import pytest
import torch
import torch.nn.functional as F

from tests import agents
from tests.support.episodes import EVERYTHING, Stage
from tests.support.families import load_family
from tests.support.samplers import COARSE
from tests.tiers import slow_except
from tests.tiny import CPU
from torchtune_judges.errors import RunError
from torchtune_judges.losses import DPOLoss
from torchtune_judges.models.packing import ids_and_labels
from torchtune_judges.training import Pair, PairBatch


def by_hand(prompt, completion, tokenizer):
    """The episode's ids and which were sampled, from its messages and the test's own chat template."""
    ids, turn_ends = list(completion.episode.prompt_ids or prompt.token_ids), tokenizer.stop_ids
    mask, sampled, answer = [False] * len(ids), iter(completion.token_ids), ""
    for message in completion.episode.messages:
        if message["role"] != "assistant":
            form = "<tool_response>{}</tool_response>" if message["role"] == "tool" else "{}"
            answer += f"\n<|im_start|>{message['role']}\n{form.format(message['content'])}<|im_end|>"
            continue
        given = tokenizer.encode(f"{answer}\n<|im_start|>assistant\n") if answer else []
        ids, mask, answer = ids + given, mask + [False] * len(given), ""
        for token in sampled:
            ids, mask = [*ids, token], [*mask, True]
            if token in turn_ends:
                break
    return ids, mask


def masked_logprobs(plain, ids, mask):
    ids = torch.tensor(ids)
    logprobs = plain(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return logprobs[torch.tensor(mask[1:])]


def test_the_loss_and_its_gradient_equal_a_plain_loop_with_a_mask_made_by_hand(agent, tmp_path):
    stage = Stage(agent, tmp_path, EVERYTHING | {"factory": "tests.agents.Tracked"})
    played, plain = stage.play(), load_family(agent)
    roles = {message["role"] for _, completion in played for message in completion.episode.messages}
    assert roles == {"assistant", "tool", "user"}
    sums = [masked_logprobs(plain, *by_hand(*one, stage.source.tokenizer)).sum() for one in played]
    expected = -F.logsigmoid(0.1 * (torch.stack(sums[::2]) - torch.stack(sums[1::2]))).mean()

    pairs = [Pair(p.token_ids, a, b) for (p, a), (_, b) in zip(played[::2], played[1::2], strict=True)]
    batch = PairBatch.collate(pairs, CPU)
    logprobs = stage.model(batch.scoring)
    actual = DPOLoss()(batch.scored(logprobs, None))[0].mean()
    assert actual.item() == pytest.approx(expected.item(), abs=1e-5)
    assert batch.sampler_gap(logprobs).max() < 1e-5
    assert batch.lengths.tolist() == [len(c.token_ids) for _, c in played[::2] + played[1::2]]
    actual.backward(), expected.backward()
    gradients = stage.model.as_stored(((n, p.grad) for n, p in stage.model.named_parameters()), dict)
    torch.testing.assert_close(
        dict(gradients), {n: p.grad for n, p in plain.named_parameters()}, atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("scheduling", [None, COARSE], ids=["cpu-scheduling", "gpu-scheduling"])
@pytest.mark.parametrize(
    "family",
    slow_except(
        ["qwen3", "gemma2", "gpt_oss", "deepseek_v3", "qwen3_5_text", "lfm2", "mamba2", "bloom"], "qwen3"
    ),
)
def test_later_turns_are_sampled_as_a_plain_pass_would(model_of, tmp_path, family, scheduling):
    """There are too few slots for all, and turns end at the config's tokens and strings."""
    stops = {"stop_tokens": list(range(3, 33)), "stop_strings": ["a", "Z"], "max_batch_size": 6}
    stage = Stage(
        model_of(family), tmp_path, {"user": "tests.agents.follow_up"}, scheduling=scheduling, **stops
    )
    played, plain = stage.play(), load_family(model_of(family))
    assert max(completion.episode.num_turns for _, completion in played) > 2
    for prompt, completion in played:
        ids, labels = ids_and_labels(prompt.token_ids, completion)
        with torch.no_grad():
            expected = masked_logprobs(plain, ids, [label >= 0 for label in labels])
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_no_token_is_computed_twice(agent, tmp_path):
    stage, counts = Stage(agent, tmp_path, EVERYTHING), []
    stage.sampler.engine.model.embedding.register_forward_hook(
        lambda _, args, __: counts.append(len(args[0]))
    )
    played = stage.play()
    after_prompts = sum(
        len(ids_and_labels(p.token_ids, c)[0]) - len(c.episode.prompt_ids) - 1 for p, c in played
    )
    assert sum(counts[1:]) == after_prompts > 500


def test_an_episode_does_not_depend_on_its_neighbours_or_on_timing(agent, tmp_path):
    steady = Stage(agent, tmp_path, EVERYTHING).play()
    patient = EVERYTHING | {"patience_seconds": 30}
    assert Stage(agent, tmp_path, patient, tool=agents.jittery(0.03)).play() == steady
    hasty = Stage(
        agent, tmp_path, EVERYTHING | {"patience_seconds": 0}, tool=agents.jittery(0.03), max_batch_size=4
    )
    assert [c.text for _, c in hasty.play()] == [c.text for _, c in steady]


def test_a_slow_tool_holds_up_only_its_own_episode(agent, tmp_path):
    """The first call returns only once all other episodes are over."""
    agents.Tracked.made.clear()
    first = threading.Lock()

    def act(number):
        deadline = time.monotonic() + (20 if first.acquire(blocking=False) else 0)
        while time.monotonic() < deadline:
            if sum(not one.closings for one in agents.Tracked.made) == 1:
                return "the last one left"
            time.sleep(0.01)
        return "at once"

    played = Stage(
        agent, tmp_path, EVERYTHING | {"factory": "tests.agents.Tracked"}, tool=agents.tool_that(act)
    ).play()
    assert sum("the last one left" in completion.text for _, completion in played) == 1


@pytest.mark.parametrize(
    ("limits", "tokens", "reason"),
    [
        ({"max_turns": 2}, 99, "turns"),
        ({"max_added_tokens": 60}, 99, "context"),
        ({}, 1000 - 90, "context"),
        ({}, 4, "length"),
    ],
)
def test_running_out_is_a_finish_reason(agent, tmp_path, limits, tokens, reason):
    played = Stage(agent, tmp_path, EVERYTHING | limits, max_new_tokens=tokens).play()
    assert reason in {completion.finish_reason for _, completion in played}
    for prompt, completion in played:
        added = (
            len(ids_and_labels(prompt.token_ids, completion)[0])
            - len(prompt.token_ids)
            - len(completion.token_ids)
        )
        assert added <= min(limits.get("max_added_tokens", 2048), 1024 - len(prompt.token_ids) - tokens)
        assert (
            completion.episode.num_turns <= limits.get("max_turns", 4) and len(completion.token_ids) <= tokens
        )
        assert completion.episode.messages[-1]["role"] == "assistant"


def test_each_episode_has_its_own_environment_which_is_closed_even_after_an_error(agent, tmp_path):
    agents.Tracked.made.clear()
    played = Stage(agent, tmp_path, {"factory": "tests.agents.Tracked"}).play()
    assert len({id(completion.episode.environment) for _, completion in played}) == len(played)
    for prompt, completion in played:
        sums = [m["content"] for m in completion.episode.messages if m.get("name") == "add"]
        assert completion.episode.rewards == {"Tracked": -abs(int(["0", *sums][-1]) - prompt.columns["goal"])}
    failing = {"factory": {"_component_": "tests.agents.Tracked", "fail_in": "Q?1"}}
    with pytest.raises(RunError, match=r"environment.factory failed on .*row 2: KeyError: 'no such level'"):
        Stage(agent, tmp_path, failing).play()
    assert {environment.closings for environment in agents.Tracked.made} == {1}
