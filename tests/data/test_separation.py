"""No run trains on a row that it evaluates."""

import csv
import json
import random
import shutil

import pytest

from tests.runs import read_jsonl, write_jsonl
from tests.support.evaluations import evaluated
from tests.tiers import slow_except
from torchtune_judges.config import Config, parse_config
from torchtune_judges.data.dataset import RunTokenizer
from torchtune_judges.data.splits import read_prompts
from torchtune_judges.errors import InputError
from torchtune_judges.storage.fingerprint_keys import Key

READINGS = [
    {"prompt_column": "question"},
    {"prompt_column": "question", "template": "{prompt} Think."},
    {"template": "Be brief: {question}"},
    {"template": "{question} Hint: {hint}"},
    {"prompt_column": "question", "system_prompt": "Be kind."},
    {"prompt_column": "chat", "template": "Q: {prompt}"},
]


def write_rows(rng, path, numbers):
    """Each file has its own format, spacing and further columns. `n` is for the test alone to read."""
    rows, pad, has_id = [], rng.choice(["", " ", "\r\n"]), rng.random() < 0.5
    for index, n in enumerate(numbers):
        question = f"What comes after the number {n}?{pad}"
        chat = [{"role": "user", "content": question}]
        rows.append(
            {"question": question, "hint": "add 1", "chat": chat, "n": n} | ({"id": index} if has_id else {})
        )
    if rng.random() < 0.5:
        return write_jsonl(path.with_suffix(".jsonl"), rows)
    with path.with_suffix(".csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row | {"chat": json.dumps(row["chat"])} for row in rows)
    return str(path.with_suffix(".csv"))


@pytest.mark.parametrize("seed", slow_except(range(60), *range(8)))
def test_no_row_is_on_both_sides_and_no_other_is_lost(new_run, source, tmp_path, seed):
    rng = random.Random(seed)
    numbers = [rng.choices(range(60), k=40) for _ in range(3)]
    files = [write_rows(rng, tmp_path / f"file{i}", own) for i, own in enumerate(numbers)]

    def reading(choices):
        usual = {"prompt_column": "prompt", "template": None, "system_prompt": None}
        return usual | rng.choice(READINGS) | {"source": rng.choice(choices)}

    if names := rng.choice(["", "ab", "abc"]):
        dataset = {
            "_component_": "torchtune_judges.data.mixture",
            "parts": {n: reading(files[:2]) for n in names},
        }
        own = {"parts": {name: reading(files) for name in names[1:]}}
    else:
        dataset, own = (
            {"_component_": "torchtune_judges.data.prompt_dataset", **reading(files[:2])},
            reading(files),
        )
    evaluation = {"num_prompts": 8, "dataset": rng.choice([None, own])}
    cfg = parse_config(new_run(dataset=dataset, eval=evaluation, seed=seed).config, Config)
    split = read_prompts(cfg, RunTokenizer(source.tokenizer), 1024, {}, {})

    everything = [int(split.dataset[row].columns["n"]) for row in range(len(split.dataset))]
    held_out = {int(prompt.columns["n"]) for prompt in split.held_out}
    assert len(split.held_out) == 8
    assert list(split.train_rows) == [row for row, n in enumerate(everything) if n not in held_out]


def rows_of(lines):
    return {line["n"] for line in lines}


@pytest.fixture
def rows():
    return [{"prompt": f"Question {n}", "other": f"Frage {n}", "n": n} for n in range(16)]


@pytest.mark.slow
@pytest.mark.parametrize("over", [{"template": "{prompt} Be brief."}, {"template": "{other}"}])
def test_a_run_trains_on_all_but_the_rows_that_it_evaluates(new_run, rows, over):
    run = new_run(rows=rows, eval={"num_prompts": 4, "dataset": over}, batch_size=2, max_steps=None)
    shown = rows_of(read_jsonl(run.warm(processes=2).output / "eval/step_000000.jsonl"))
    assert len(shown) == 4 and rows_of(run.pairs) == set(range(16)) - shown
    assert len(evaluated(run)[0]) == 4


def test_a_validation_file_that_is_the_training_file_is_refused(new_run):
    run = new_run(eval={})
    with pytest.raises(InputError, match="none is left to train on"):
        run.set(f"eval.dataset.source={run.config.dataset.source}").recipe()


@pytest.mark.parametrize("has_keys", [True, False], ids=["format 4", "format 3"])
def test_evaluate_leaves_out_trained_rows_under_any_template(new_run, rows, has_keys):
    run = new_run(rows=rows, max_steps=2).train()
    if not has_keys:
        (run.output / "row_keys.npy").unlink()
    _, folder = evaluated(run, "eval.num_prompts=null", "eval.dataset.template='Say: {prompt}'")
    assert rows_of(read_jsonl(folder / "eval/step_000001.jsonl")) == set(range(16)) - rows_of(run.pairs)


@pytest.mark.slow
@pytest.mark.parametrize("is_older", [False, True])
def test_a_resumed_run_keeps_its_training_rows_and_evaluates_none_of_them(new_run, rows, tmp_path, is_older):
    fresh = [{"prompt": "New", "n": 99}]
    keys = {"rows": rows, "resume_from_checkpoint": True, "max_steps": 4}
    run = new_run(**keys).set("max_steps=2").train()
    if is_older:
        record = json.loads((path := run.output / "checkpoints/step_000002/checkpoint.json").read_text())
        del record["identity"][Key.LEFT_OUT_ROWS]
        path.write_text(json.dumps(record))
    source = write_jsonl(tmp_path / "validation.jsonl", rows[:5] + fresh)
    run.set("max_steps=4", "eval.num_prompts=null", f"eval.dataset.source={source}").train()
    assert run.pairs == new_run("whole", **keys).train().pairs
    assert rows_of(read_jsonl(run.output / "eval/step_000004.jsonl")) == {99}
    shutil.rmtree(run.output)
    assert rows_of(run.train().pairs) == set(range(5, 16))


def test_for_an_environment_one_prompt_with_other_columns_is_another_task(new_run, agent, tmp_path):
    tasks = [{"prompt": "Add up.", "goal": goal} for goal in range(8)]
    source = write_jsonl(tmp_path / "validation.jsonl", tasks[5:])
    keys = {"environment": {"factory": "tests.agents.Tally"}, "eval": {"dataset": {"source": source}}}
    assert list(new_run(model=agent, rows=tasks[:6], **keys).recipe().run.loader.split.train_rows) == [
        0,
        1,
        2,
        3,
        4,
    ]


@pytest.mark.parametrize(
    ("keys", "count"), [({}, 50), ({"num_prompts": None}, 50), ({"num_prompts": 32}, 32)]
)
def test_a_validation_file_counts_whole_unless_a_number_is_given(new_run, tmp_path, keys, count):
    source = write_jsonl(tmp_path / "validation.jsonl", [{"prompt": f"V{i}"} for i in range(50)])
    assert (
        len(new_run(eval={"dataset": {"source": source}, **keys}).recipe().run.evaluator.sets[0].prompts)
        == count
    )


def test_without_one_32_prompts_are_held_out(new_run):
    assert len(new_run(eval={}).recipe().run.evaluator.sets[0].prompts) == 32


@pytest.mark.parametrize(
    "cell",
    [{"images": ["cat.png"]}, {"Image": {"bytes": None, "path": "a.JPG"}}, {"video_url": "https://h/1"},
     {"audios": ["data:audio/wav;base64,AA"]}],
)  # fmt: skip
def test_a_column_of_media_is_refused_with_advice_that_works(new_run, cell):
    run, [name] = new_run(rows=[{"prompt": "What is this?", **cell}]), cell
    with pytest.raises(InputError, match=f'row 1: the column "{name}" holds media') as refusal:
        run.recipe()
    [advice] = [word for word in str(refusal.value).split() if "=" in word]
    assert run.set(advice).recipe().run.loader.last_step == 1


@pytest.mark.parametrize("cell", [{"images": []}, {"image": None}, {"image": "ubuntu:24.04"}])
def test_such_a_column_without_media_is_read(new_run, cell):
    assert new_run(rows=[{"prompt": "Hi", **cell}]).recipe().run.loader.last_step == 1


def chat(system, user="Go"):
    return {"prompt": [{"role": "system", "content": system}, {"role": "user", "content": user}]}


@pytest.mark.parametrize(
    ("template", "train", "validation", "is_same"),
    [
        (None, chat("Task 1"), chat("Task 2"), False),
        (None, chat("Be kind.", "Why?"), {"prompt": "Why?"}, True),
        (None, {"prompt": "caf\u00e9"}, {"prompt": "cafe\u0301"}, True),
        ("{a} - {b}", {"a": 5, "b": 3}, {"a": 3, "b": 5}, False),
        ("{a} - {b}", {"a": 5, "b": 3}, {"b": "3", "a": "5", "id": 1}, True),
        (
            "{task} {input}",
            {"task": "Translate this", "input": "dog"},
            {"task": "Translate this", "input": ""},
            False,
        ),
    ],
)
def test_what_counts_as_the_same_row(new_run, source, tmp_path, template, train, validation, is_same):
    own = {"source": write_jsonl(tmp_path / "validation.jsonl", [validation])}
    run = new_run(rows=[train], eval={"dataset": own})
    run.config.dataset.template = template
    assert (
        read_prompts(parse_config(run.config, Config), RunTokenizer(source.tokenizer), 1024, {}, {}).left_out
        == [0] * is_same
    )


def test_an_id_makes_no_other_task_of_a_prompt_that_has_only_one(new_run, agent, tmp_path):
    tasks = [{"prompt": f"Task {goal}", "goal": goal, "id": goal} for goal in range(4)]
    source = write_jsonl(tmp_path / "validation.jsonl", [task | {"id": "val"} for task in tasks[2:]])
    keys = {"environment": {"factory": "tests.agents.Tally"}, "eval": {"dataset": {"source": source}}}
    assert new_run(model=agent, rows=tasks, **keys).recipe().run.loader.split.left_out == [2, 3]


@pytest.mark.slow
def test_an_older_run_keeps_its_32_validation_rows(new_run, tmp_path):
    source = write_jsonl(tmp_path / "validation.jsonl", [{"prompt": f"V{i}"} for i in range(50)])
    run = new_run(eval={"dataset": {"source": source}}, resume_from_checkpoint=True, max_steps=1).train()
    record = json.loads((path := run.output / "checkpoints/step_000001/checkpoint.json").read_text())
    del record["identity"][Key.DEFAULT_EVAL_SIZE]
    path.write_text(json.dumps(record))
    for step in (2, 3):
        assert (
            len(read_jsonl(run.set(f"max_steps={step}").train().output / f"eval/step_00000{step}.jsonl"))
            == 32
        )
