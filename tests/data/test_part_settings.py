"""Parts of a mixture with their own limits and environments. The reference is a run of each setting alone."""

from dataclasses import replace

import pytest
from omegaconf import OmegaConf

from tests import agents
from tests.runs import assert_same_run, assert_same_weights, read_jsonl, write_jsonl
from tests.support.blocks import LENGTH, mixed, rewarded, routed
from tests.support.evaluations import evaluated
from tests.support.preview import preview
from tests.support.resuming import KEYS, crashed_copy
from tests.support.samplers import COARSE
from tests.support.servers import PATCHES, SHAPE, Served
from torchtune_judges.cli.label import _read
from torchtune_judges.data import PromptBatch
from torchtune_judges.data.labelled_pairs import PairColumns
from torchtune_judges.errors import InputError

PATIENT = {"patience_seconds": 30, "max_added_tokens": 200}
OWN = {
    "chat": {"sampling": {"max_new_tokens": 3, "stop_tokens": []}, "environment": None},
    "math": {
        "sampling": {"max_new_tokens": 21, "stop_tokens": list(range(3, 40)), "stop_strings": ["z"]},
        "environment": None,
    },
    "game": {
        "sampling": {"max_new_tokens": 9},
        "environment": {"factory": "tests.agents.Tally", "max_open": 2, **PATIENT},
    },
    "tools": {},
}
SHARED = {
    "sampling": {"max_new_tokens": 12, "stop_tokens": list(range(50, 70))},
    "environment": {"tools": ["tests.agents.double"], **PATIENT},
}
OWN_REWARD = {"_component_": "torchtune_judges.RewardPairwiseJudge"}


@pytest.fixture
def mixed_run(new_run, agent, tmp_path):
    def source(part):
        columns = {"game": {"goal": 30}, "chat": {"messages": 7}}.get(part, {})
        return write_jsonl(
            tmp_path / f"{part}.jsonl", [{"prompt": f"{part} {'?' * i}", **columns} for i in range(6)]
        )

    def mixed_run(name="run", model=agent, **keys):
        dataset = mixed(**{part: {"source": source(part), **own} for part, own in OWN.items()})
        judge = routed(**dict.fromkeys(OWN, LENGTH) | {"game": OWN_REWARD})
        return new_run(name, model, **{"dataset": dataset, "judge": judge, **SHARED} | keys)

    return mixed_run


def sampled(run, parts, scheduling=None):
    run = run.recipe().run
    run.sampler.scheduling = scheduling or run.sampler.scheduling
    prompts = sorted(
        (one for one in run.loader.split.dataset if one.part in parts), key=lambda one: one.row % 6
    )
    rollouts = run.sampler.sample(PromptBatch.collate(prompts, run.sampler.tokenizer.pad_id), (0, 1))
    run.folder.unlock()
    return {
        one.prompt.row: (one.prompt.rendered, [replace(c, logprobs=()) for c in one.completions])
        for one in rollouts
    }


@pytest.mark.parametrize(
    ("parts", "scheduling", "keys"),
    [
        (list(OWN), COARSE, []),
        pytest.param(
            list(OWN), None, ["sampling.max_batch_size=4", "sampling.cache_tokens=1"], marks=pytest.mark.slow
        ),
        pytest.param(["chat", "math"], COARSE, ["sampling.max_batch_size=6"], marks=pytest.mark.slow),
    ],
)
def test_each_part_samples_what_it_would_in_a_run_with_its_settings(mixed_run, parts, scheduling, keys):
    together, alone = sampled(mixed_run().set(*keys), parts, scheduling), {}
    for part in parts:
        own = SHARED | OWN[part] | {"sampling": SHARED["sampling"] | OWN[part].get("sampling", {})}
        run = mixed_run(part, **own, judge=LENGTH)
        # Without the parts' own settings, and with this part's rows under their old numbers
        run.config.dataset = mixed(
            **{name: {"source": run.config.dataset.parts[part].source} for name in OWN}
        )
        alone |= sampled(run, [part])
    assert together == alone
    reasons = {(row // 6, c.finish_reason) for row, (_, completions) in together.items() for c in completions}
    assert {(0, "length"), (1, "stop")} <= reasons


def assert_limits_held(run):
    for line in run.pairs:
        part = line["dataset"]
        assert max(line["tokens"]) <= (OWN[part] or SHARED)["sampling"]["max_new_tokens"]
        assert isinstance(line.get("messages"), list) == (part in ("game", "tools"))
    assert max(line.get("sampler_gap", 0) for line in run.metrics) < 1e-4


@pytest.mark.slow
def test_two_processes_a_resume_the_logs_and_each_command(mixed_run, capsys):
    keys = {key: value for key, value in KEYS.items() if key not in ("rows", "judge")}
    keys |= {
        "epochs": 1,
        "optimizer": {"_component_": "torch.optim.SGD", "lr": 0.1},
        "eval": {"num_prompts": 4},
    }
    one = mixed_run("one", **keys)
    assert len(preview(one, capsys, "--json")["examples"]) == 16
    assert_limits_held(one.train(report=True))
    two = mixed_run("two", batch_size=2, **keys).warm(processes=2)
    assert_same_weights(one.weights, two.weights, atol=1e-5)
    assert one.pairs == two.pairs

    last = one.metrics[-1]
    assert last["turns"] == pytest.approx((last["game/turns"] + last["tools/turns"]) / 2)
    assert not {"chat/turns", "eval/chat/turns"} & last.keys() and last["eval/game/turns"] >= 1
    again = read_jsonl(evaluated(one)[1] / "metrics.jsonl")[0]
    assert all(again[key] == last[key] for key in last if key.startswith("eval/"))
    held_out, trained = _read(str(one.output), one.folder / "labels.jsonl", None, PairColumns())
    assert (len(held_out), len(trained)) == (4, 20)
    with pytest.raises(InputError, match=r"dataset\.parts\.chat\.sampling\.max_new_tokens \(was 3, is 4\)"):
        one.set("dataset.parts.chat.sampling.max_new_tokens=4").train()

    ahead, resumed = (mixed_run(name, **keys).set("sampling.steps_ahead=1") for name in "ab")
    assert_same_run(crashed_copy(ahead.train(), resumed, 2).train(), ahead)


@pytest.mark.slow
def test_on_a_server(mixed_run, tmp_path):
    model = agents.write_agent(tmp_path / "served", "llama3", **SHAPE)
    with Served(model, *PATCHES) as served:
        run = mixed_run(model=model, batch_size=8).set(
            f"sampling.server.urls=[{served.url}]", "optimizer.lr=1e-4"
        )
        assert_limits_held(run.train())
    assert max(max(line["tokens"]) for line in run.pairs if line["dataset"] == "chat") == 3


def test_eval_sampling_holds_for_every_part(mixed_run):
    cfg = mixed_run().set("eval.sampling.max_new_tokens=5").recipe().cfg
    assert [cfg.eval_sampling.of_part(part).max_new_tokens for part in OWN] == [5] * 4
    assert cfg.eval_sampling.of_part("math").stop_strings == ["z"] and cfg.sampling.most_new_tokens == 21


def test_a_long_prompt_needs_room_only_for_its_own_parts_completions(mixed_run, agent, tmp_path):
    context = OmegaConf.load(agent / "config.json").max_position_embeddings
    run = mixed_run(max_steps=1, batch_size=8).set(
        f"dataset.parts.math.sampling.max_new_tokens={context - 60}"
    )
    write_jsonl(tmp_path / "chat.jsonl", [{"prompt": "x" * (context - 40)}])
    assert_limits_held(run.train())
    with pytest.raises(
        InputError, match=r"parts\.chat\.sampling\.max_new_tokens: 50 and .*chat\.jsonl, row 1"
    ):
        run.set("dataset.parts.chat.sampling.max_new_tokens=50", "overwrite=true").recipe()


def test_only_a_part_with_an_environment_tells_rows_apart_by_their_columns(mixed_run, tmp_path):
    run = mixed_run()
    rows = [{"prompt": "Same.", "goal": n} for n in range(4)] + [{"prompt": "Other.", "goal": 0}]
    for part in ("chat", "game"):
        own = [row | {"prompt": part + row["prompt"]} for row in rows]
        write_jsonl(tmp_path / f"{part}.jsonl", own[1:])
        run.set(f"eval.dataset.parts.{part}.source={write_jsonl(tmp_path / f'v_{part}.jsonl', own[:1])}")
    assert run.set("eval.num_prompts=2").recipe().run.loader.split.left_out == [0, 1, 2]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "dataset.parts.chat.sampling.temperature=0.5",
            r"parts\.chat\.sampling\.temperature: is the same for all",
        ),
        (
            "dataset.parts.chat.sampling.max_new_tokens=0",
            r"parts\.chat\.sampling\.max_new_tokens: must be at least 1",
        ),
        ("dataset.parts.chat.sampling.max_new_token=1", 'Did you mean "max_new_tokens"'),
        (
            "dataset.parts.chat.sampling.max_new_tokens=99999",
            r"parts\.chat\.sampling\.max_new_tokens: must be below",
        ),
        ("dataset.parts.chat.max_new_tokens=5", r"write it as parts\.chat\.sampling\.max_new_tokens"),
        ("eval.dataset.parts.tools.environment=null", "evaluated with the settings that it has in dataset"),
        ("dataset.parts.tools.sampling=5", r"parts\.tools\.sampling: expected a block"),
        ("dataset.parts.chat.sampling.stop_tokens=[two words]", r"parts\.chat\.sampling\.stop_tokens"),
        ("dataset.parts.chat.environment={max_turns: 2}", r"parts\.chat\.environment: needs tools"),
        (
            "dataset.parts.chat.environment={tools: [no.such]}",
            r"parts\.chat\.environment\.tools: cannot load",
        ),
        ("dataset.parts.chat.environment={factory: tests.agents.Tally}", r'parts\.chat: .*no column "goal"'),
        (
            "dataset.parts.game.environment=null",
            r"unless the environment of dataset\.parts\.game has get_reward",
        ),
        ("eval.dataset.parts.chat.sampling.max_new_tokens=5", "set eval.sampling"),
    ],
)
def test_a_mistake_names_its_part(mixed_run, override, message):
    with pytest.raises(InputError, match=message):
        mixed_run().set(override).recipe()


@pytest.mark.slow
def test_the_json_and_instruction_rewards_share_a_run_on_two_processes(new_run):
    parts = {name: {"source": f"bundled:{name}"} for name in ("records", "instructions")}
    judge = routed(
        records=rewarded(valid="torchtune_judges.rewards.json_schema_reward"),
        instructions=rewarded(followed="torchtune_judges.rewards.ifeval_reward"),
    )
    keys = {
        "dataset": mixed(**parts),
        "judge": judge,
        "optimizer": {"_component_": "torch.optim.SGD", "lr": 0.1},
    }
    keys |= {
        "sampling": {"max_new_tokens": 60},
        "eval": {"num_prompts": 2, "keep_best": "eval/rewards/followed/all"},
    }
    one, two = new_run("one", batch_size=8, **keys).train(), new_run("two", **keys).warm(processes=2)
    assert one.pairs == two.pairs and any(line["outcome"] == "pair" for line in one.pairs)
