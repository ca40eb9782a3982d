import csv
import io
import json
import random

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from tests.runs import write_jsonl
from tests.support.prompt_files import CLEAN, JSONL, NEEDS_SOLUTION, ROWS, contents
from torchtune_judges.data import prompt_dataset
from torchtune_judges.data.readers import MAX_ROW_CHARACTERS
from torchtune_judges.errors import InputError


def table(delimiter=",", header=("prompt", "solution"), rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [header, *(row.values() for row in rows)]
    )
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.JSONL", "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n")),
        ("a.jsonl", JSONL.replace('"prompt"', '" Prompt"').replace('"solution"', '"SOLUTION"')),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", JSONL),
        ("a.csv", table()),
        ("a.csv", "\ufeff" + table().replace("\n", "\r\n")),
        ("a.csv", table().replace("\n", "\r")),
        ("a.csv", table(";")),
        ("a.csv", table("\t")),
        ("a.tsv", table("\t")),
        ("a.csv", table(header=(" Prompt ", "Solution "))),
        ("a.csv", "My prompts, version 2\n\n" + table()),
        ("a.csv", "Prompt;\n" + table(";") + ";\n\n"),
        ("a.csv", table(rows=ROWS[:1]) + table(rows=ROWS[1:])),
        ("a.csv", 'prompt, solution,\n"Name {x}, 日本 😀", 007,\n"Say ""hi"";\nthen stop", "1/2",\n'),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(load, name, content):
    assert contents(load(name, content, **NEEDS_SOLUTION)) == CLEAN


def test_parquet_folders_and_saved_data_sets(load, tmp_path):
    (tmp_path / "set").mkdir()
    for name, rows in [("train-0", ROWS[:1]), ("train-1", ROWS[1:]), ("test-0", ROWS)]:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / f"set/{name}.parquet")
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    assert contents(load("set")) == contents(load("set/test-0.parquet")) == contents(load("saved")) == CLEAN


def test_a_hub_id_goes_to_datasets(source, monkeypatch):
    def load_dataset(path, split, name, **options):
        return datasets.Dataset.from_list(ROWS if (path, split, name) == ("org/set", "test", "main") else [])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert contents(prompt_dataset(source.tokenizer, "org/set", split="test", name="main")) == CLEAN


def test_a_text_file_has_a_prompt_a_line(load):
    assert [p.text for p in load("a.txt", "\ufeffone, two\r\n\r\n \n{three}\u2028four")] == [
        "one, two",
        "{three}\u2028four",
    ]


def test_cells_keep_their_written_form(load, tmp_path):
    values = ["007", 7, "1.50", 1.5, "1/2", None, [1, "2"]]
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": "p", "solution": value} for value in values])
    assert repr([prompt.columns["solution"] for prompt in load("a.jsonl")]) == repr(values)


def test_empty_prompts_are_skipped_and_counted(load, tmp_path):
    cells = ["", " \n", None, float("nan"), [], [{"role": "user", "content": ""}], "real"]
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": cell} for cell in cells])
    dataset = load("a.jsonl", template="Briefly: {prompt}")
    assert ([prompt.text for prompt in dataset], dataset.num_empty) == (["Briefly: real"], 6)


def test_chats_in_each_form_give_the_same_prompt(load, tmp_path):
    turns = [("system", "S"), ("user", "A"), ("assistant", "B"), ("user", "C")]
    openai = [{"role": role, "content": text} for role, text in turns]
    sharegpt = [{"from": {"user": "human", "assistant": "gpt"}.get(r, r), "value": text} for r, text in turns]
    parts = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
    answered = [*openai, {"role": "assistant", "content": "D"}]
    write_jsonl(tmp_path / "a.jsonl", [{"messages": chat} for chat in (openai, sharegpt, parts, answered)])
    prompts = list(load("a.jsonl", prompt_column="messages", system_prompt="Unused", template="{prompt}!"))
    assert [prompt.messages for prompt in prompts] == [[*openai[:3], {"role": "user", "content": "C!"}]] * 4
    assert prompts[0].text == "C!"


def test_template_system_prompt_examples_and_column_map(load):
    example = [{"role": "user", "content": "U"}, {"role": "assistant", "content": "A"}]
    [prompt] = load(
        "a.csv",
        "question,hint,answer\n{hint}?,none,4\n",
        template=r"{question} ({hint}) \boxed{} \boxed{{x}} \frac{1}{\sqrt{2}}",
        system_prompt="S",
        examples=example,
        column_map={"solution": "answer"},
    )
    assert prompt.text == r"{hint}? (none) \boxed{} \boxed{x} \frac{1}{\sqrt{2}}"
    assert prompt.messages[:3] == [{"role": "system", "content": "S"}, *example]
    assert prompt.columns["solution"] == "4"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", None, "does not exist"),
        ("a.ods", "x", "unknown kind of file"),
        ("a.xlsx", "x", "cannot be read"),
        ("a.jsonl", "", "holds no prompt"),
        ("a.csv", "", "holds no prompt"),
        ("a.jsonl", JSONL + "{oops\n", r"a\.jsonl, row 3: not JSON"),
        ("a.jsonl", JSONL + '{"prompt": "p"}', 'row 3: no column "solution", which reward "correct" needs'),
        ("a.csv", "question,solution\nq,1", r"Columns: question, solution\. Set dataset\.prompt_column"),
        ("a.csv", "prompt,solution\none, two,3", "row 2: it has 3 cells, but the header has 2"),
        ("a.csv", 'prompt,solution\nfine,1\n"open,3\nmore,4', "row 3: unexpected end of data"),
        ("a.csv", "prompt,solution,solution\na,1,2", 'names "solution" twice'),
        ("a.csv", "Prompt,PROMPT,solution\na,b,1", 'could each be "prompt"'),
        ("a.csv", "prompt,solution\ncafé,1".encode("cp1252"), "Save the file as UTF-8"),
        ("a.csv", table().encode("utf-16"), "Save the file as UTF-8"),
        ("a.parquet", "not parquet", "cannot be read"),
        ("a.jsonl", '{"prompt": "\\ud83d", "solution": 1}', "row 1: .* a lone surrogate"),
        (
            "a.jsonl",
            '{"prompt": [{"role": "cat", "content": "m"}], "solution": 1}',
            'row 1: unknown role "cat"',
        ),
        ("a.jsonl", '{"prompt": ["a", "b"], "solution": 1}', "row 1: a message needs role and content"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(load, name, content, message):
    with pytest.raises(InputError, match=message):
        load(name, content, **NEEDS_SOLUTION)


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.jsonl"])
def test_a_row_past_the_limit_is_refused(load, name):
    with pytest.raises(InputError, match="row 1: a row may hold at most 1,000,000 characters"):
        load(name, json.dumps(["x" * (MAX_ROW_CHARACTERS + 1)]))


@pytest.mark.parametrize("seed", range(40))
def test_any_rows_survive_any_format(load, seed):
    rng = random.Random(seed)
    pieces = [*",;\t|\"'\n {}\\", "é", "😀", "007", "prompt", "null", "\u2028"]
    rows = [
        {key: "".join(rng.choices(pieces, k=6)) + "x" for key in ("prompt", "solution")} for _ in range(5)
    ]
    expected = [(row["prompt"], {"solution": row["solution"]}) for row in rows]
    assert contents(load("a.csv", table(rng.choice(",;\t"), rows=rows))) == expected
    assert (
        contents(load("a.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in rows))) == expected
    )
