import random

import pytest

from tests.support.loading import TEMPLATE_TOKENS, steps
from torchtune_judges.config import SamplingConfig
from torchtune_judges.config.schema import DataKeys
from torchtune_judges.data import prompt_dataset
from torchtune_judges.data.splits import check_enough_prompts, split_prompts
from torchtune_judges.errors import InputError


@pytest.fixture
def dataset(source, tmp_path):
    def dataset(prompts, **keys):
        (tmp_path / "a.txt").write_text("\n".join(prompts))
        return prompt_dataset(source.tokenizer, str(tmp_path / "a.txt"), **keys)

    return dataset


def rows(batches):
    return [prompt.row for batch in batches for prompt in batch.prompts]


@pytest.mark.parametrize("seed", range(20))
def test_each_epoch_has_each_prompt_once_even_if_the_processes_change(dataset, seed):
    rng = random.Random(seed)
    count, keys = rng.randint(1, 30), {"epochs": 2, "batch_size": rng.randint(1, 4), "seed": seed}
    split = split_prompts(dataset(map(str, range(count))), 0, seed, 100, [SamplingConfig(max_new_tokens=10)])
    first = steps(split, rng.randint(1, 3), **keys)
    first = first[: rng.randint(1, len(first))]
    both = first + steps(split, rng.randint(1, 3), first[-1][0], **keys)
    for epoch in range(2):
        assert sorted(row for at, batches, _ in both if at.epoch == epoch for row in rows(batches)) == list(
            range(count)
        )


def test_epochs_are_shuffled_anew_and_can_be_cut_short(dataset):
    result = steps(
        split_prompts(dataset(map(str, range(50))), 0, 0, 100, [SamplingConfig(max_new_tokens=10)]),
        1,
        epochs=2,
        max_steps_per_epoch=1,
    )
    assert len(result) == 2 and rows(result[0][1]) != rows(result[1][1])


def test_no_copy_of_a_held_out_prompt_is_trained_on(dataset):
    data = dataset([str(i % 10) for i in range(40)])
    split = split_prompts(data, 4, 0, 100, [SamplingConfig(max_new_tokens=10)])
    held_out, trained = (
        {prompt.text for prompt in split.held_out},
        {data[row].text for row in split.train_rows},
    )
    assert (len(held_out), len(trained), len(split.train_rows)) == (4, 6, 24) and not held_out & trained


@pytest.mark.parametrize("screened", [True, False])
def test_overlong_prompts_are_dropped_and_counted_never_cut(dataset, monkeypatch, caplog, screened):
    monkeypatch.setattr("torchtune_judges.data.splits.MAX_SCREENED_ROWS", 100 if screened else 0)
    data = dataset(["x" * length for length in range(1, 9)], max_prompt_tokens=TEMPLATE_TOKENS + 5)
    _, batches, dropped = zip(
        *steps(split_prompts(data, 0, 0, 100, [SamplingConfig(max_new_tokens=10)]), 1), strict=True
    )
    assert sorted(n - TEMPLATE_TOKENS for [batch] in batches for n in batch.lengths.tolist()) == [
        1,
        2,
        3,
        4,
        5,
    ]
    assert "Dropped 3 of 8" in caplog.text if screened else sum(dropped) == 3


@pytest.mark.parametrize(
    ("limit", "held_out", "new_tokens", "message"),
    [
        (5, 0, 10, "dataset.max_prompt_tokens: is 5"),
        (None, 2, 10, "eval.num_prompts"),
        (None, 0, 100, "sampling.max_new_tokens: must be below"),
        (None, 0, 80, r"sampling.max_new_tokens: .*a.txt, row 2 exceed the model's context of 100"),
    ],
)
def test_a_split_that_cannot_work_names_the_key(dataset, limit, held_out, new_tokens, message):
    with pytest.raises(InputError, match=message):
        split = split_prompts(
            dataset(["a", "bb"], max_prompt_tokens=limit),
            held_out,
            0,
            100,
            [SamplingConfig(max_new_tokens=new_tokens)],
        )
        check_enough_prompts(split, DataKeys(dataset={}))
