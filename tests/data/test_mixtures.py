import random
from collections import Counter

import pytest

from tests.fakes import IS_SHORT
from tests.runs import assert_same_run, assert_same_weights, read_jsonl, write_jsonl
from tests.support.blocks import LENGTH, mixed, routed
from tests.support.judging import preferring_finished
from tests.support.loading import TEMPLATE_TOKENS, steps
from tests.support.resuming import KEYS, crashed_copy
from tests.tiers import slow_except
from torchtune_judges import LengthPairwiseJudge, RoutedPairwiseJudge
from torchtune_judges.config import SamplingConfig
from torchtune_judges.data import mixture
from torchtune_judges.data.splits import split_prompts
from torchtune_judges.errors import InputError
from torchtune_judges.judges import judge_rollouts
from torchtune_judges.records import Completion, Prompt, Rollout


@pytest.fixture
def part(tmp_path):
    def part(name, size, columns=None, **keys):
        rows = [{"prompt": f"{name} {i}", **(columns or {})} for i in range(size)]
        return {"source": write_jsonl(tmp_path / f"{name}.jsonl", rows), **keys}

    return part


def drawn(split, processes, **keys):
    """The prompts in the order in which they are dealt."""
    return [
        batches[index % processes].prompts[index // processes]
        for _, batches, _ in steps(split, processes, **keys)
        for index in range(sum(len(batch.prompts) for batch in batches))
    ]


@pytest.mark.parametrize("seed", slow_except(range(12), 0, 1))
def test_parts_keep_their_shares_in_any_stretch_and_repeat_a_row_only_after_all_others(source, part, seed):
    rng = random.Random(seed)
    weights = dict(zip("abcd", [3, 1] if seed < 4 else [rng.uniform(0.2, 9) for _ in range(4)], strict=False))
    sizes = {name: rng.choice([1, 7, 40, 150]) for name in weights}
    data = mixture(
        source.tokenizer, {name: part(name, sizes[name], weight=weights[name]) for name in weights}
    )
    split = split_prompts(data, 0, seed, 100, [SamplingConfig(max_new_tokens=10)])
    keys = {"epochs": 300 // len(data) + 2, "seed": seed, "shuffle": seed % 3 > 0}
    prompts = drawn(split, 1, batch_size=6, **keys)
    assert [p.place for p in drawn(split, 3, batch_size=2, **keys)] == [p.place for p in prompts]
    for start in range(len(prompts) - 100):
        counts = Counter(prompt.part for prompt in prompts[start : start + 100])
        assert all(
            abs(counts[name] - 100 * weight / sum(weights.values())) < 2 for name, weight in weights.items()
        )
    for name, size in sizes.items():
        texts = [prompt.text for prompt in prompts if prompt.part == name]
        passes = [texts[start : start + size] for start in range(0, len(texts), size)]
        assert all(len(set(one)) == len(one) and one[0].startswith(name) for one in passes)


def test_each_part_has_its_own_keys_and_its_share_of_the_held_out_prompts(source, part):
    parts = {
        "a": part("a", 50, weight=3, template="{prompt}?", columns={"dataset": "own"}),
        "b": part("b", 50, system_prompt=None, max_prompt_tokens=TEMPLATE_TOKENS + 3),
    }
    split = split_prompts(
        mixture(source.tokenizer, parts, system_prompt="S"), 8, 0, 100, [SamplingConfig(max_new_tokens=10)]
    )
    assert Counter(prompt.part for prompt in split.held_out) == {"a": 6, "b": 2}
    assert len(split.train_rows) == 50 + 10 - 8
    first, last = split.dataset[0], split.dataset[-1]
    assert (first.text, len(first.messages), first.columns) == (
        "a 0?",
        2,
        {"dataset": "a", "row_dataset": "own"},
    )
    assert (last.text, len(last.messages), last.columns) == ("b 49", 1, {"dataset": "b"})


def test_no_prompt_reaches_another_parts_judge_even_after_a_tie(new_run, part):
    remembers = {"_component_": "tests.fakes.Remembers"}
    dataset = mixed(math=part("math", 30, {"solution": 1}, weight=3), chat=part("chat", 30))
    judge = routed(math=remembers | {"column": "solution"}, chat=remembers)
    recipe = (
        new_run(dataset=dataset, judge=judge, eval={"num_prompts": 4}).set("sampling.num_samples=3").recipe()
    )
    recipe.train()
    for name, judge in recipe.run.judge.source.judges.items():
        assert {text.split()[0] for text in judge.source.seen} == {name}


@pytest.mark.slow
def test_a_mixture_is_logged_by_part_is_the_same_on_two_processes_and_resumes_exactly(new_run, part):
    keys = KEYS | {"dataset": mixed(a=part("a", 3, weight=3), b=part("b", 20)), "epochs": 1}
    keys |= {
        "judge": routed(a=IS_SHORT, b=LENGTH),
        "optimizer": {"_component_": "torch.optim.SGD", "lr": 0.1},
    }
    one = new_run("one", **keys).train(report=True)
    two = new_run("two", batch_size=2, **keys).warm(processes=2)
    assert one.pairs == two.pairs
    assert_same_weights(one.weights, two.weights, atol=1e-5)
    assert_same_run(crashed_copy(one, new_run("resumed", **keys), 3).train(), one)

    first, pairs = (
        one.metrics[0],
        [line for line in one.pairs if line["step"] == 1 and line["dataset"] == "a"],
    )
    assert (first["a/num_prompts"], first["b/num_prompts"]) == (3, 1) and "b/rewards/short" not in first
    assert first["a/tie_rate"] == pytest.approx(sum(line["outcome"] == "tie" for line in pairs) / 3)
    assert len({line["row"] for line in pairs}) == 1 and len({line["chosen"] for line in pairs}) == 3
    assert "a: rewards" in (one.output / "report.html").read_text()
    with pytest.raises(InputError, match=r"dataset\.parts, by their shares"):
        one.set("dataset.parts.a.weight=1").recipe()


def test_win_rates_split_by_part_and_a_validation_set_takes_only_the_parts_that_it_names(new_run, part):
    dataset = mixed(a=part("a", 20, template="{prompt}!"), b=part("b", 20), c=part("c", 20))
    validation = {"parts": {"a": part("x", 5), "b": part("y", 3)}}
    run = new_run(dataset=dataset, eval={"dataset": validation}).set("optimizer.lr=0.02").train()
    lines = read_jsonl(run.output / "eval/step_000003.jsonl")
    assert [line["prompt"] for line in lines] == [f"x {i}!" for i in range(5)] + [f"y {i}" for i in range(3)]
    for name in "ab":
        shares = [
            {"win": 1, "tie": 0.5, "loss": 0}[line["verdict"]] for line in lines if line["part"] == name
        ]
        assert run.metrics[-1][f"eval/{name}/win_rate"] == pytest.approx(sum(shares) / len(shares))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dataset.parts.a.weight=0", r"parts\.a\.weight must be above 0"),
        ("dataset.parts.a.sorce=x", r'parts\.a\.sorce: .*Did you mean "source"'),
        ("dataset.parts.eval.source=x", r"parts\.eval: a name has"),
        ("dataset.parts.bb.source=x", r'parts\.bb: no judge is called "bb".*Did you mean "b"'),
        ("judge.judges.b.column=solution", r'parts\.b: .*row 1: no column "solution"'),
        ("judge.column=topic", r'parts\.a: .*row 1: no judge is called "cats"'),
        ("eval={num_prompts: 2, dataset: {source: x}}", r"as in eval\.dataset\.parts\.a\.source"),
        ("eval.num_prompts=10", r"parts\.a: none of its prompts is left"),
    ],
)
def test_a_mistake_in_a_mixture_names_its_part(new_run, part, override, message):
    dataset = mixed(a=part("a", 3, {"topic": "cats"}), b=part("b", 30))
    run = new_run(dataset=dataset, judge=routed(a=LENGTH, b={"_component_": "tests.fakes.Remembers"}))
    with pytest.raises(InputError, match=message):
        run.set(override).recipe()


def test_any_column_can_route_and_a_finished_completion_is_still_preferred():
    class Longer:
        def judge(self, prompt, candidates):
            return int(len(candidates[1]) > len(candidates[0]))

    judge = RoutedPairwiseJudge({1: LengthPairwiseJudge(), "rest": Longer()}, column="level", default="rest")
    completions = (
        Completion("bb"),
        Completion("a"),
        Completion("dddd", finish_reason="length"),
        Completion("ccc"),
    )
    rollouts = [
        Rollout(Prompt("", [{"role": "user", "content": ""}], {"level": n}), completions) for n in (1, 2)
    ]
    assert [j.verdict.order for j in judge_rollouts(judge, rollouts)] == [(1, 2), (2, 1)]
    assert [j.rejected.text for j in judge_rollouts(preferring_finished(judge), rollouts)] == ["dddd", "dddd"]
