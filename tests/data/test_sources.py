"""Files as other programs write them, and folders as people lay them out."""

import gzip
import json
import logging
from datetime import date
from functools import partial

import datasets
import openpyxl
import pandas
import pyarrow
import pytest

from tests.support.prompt_files import CLEAN, JSONL, NEEDS_SOLUTION, ROWS, contents
from torchtune_judges.data import prompt_dataset
from torchtune_judges.errors import InputError

FRAME, TABLE = pandas.DataFrame(ROWS), datasets.Dataset.from_list(ROWS)
WRITERS = {
    **{f"a.csv{suffix}": FRAME.to_csv for suffix in ("", ".gz", ".bz2", ".xz", ".zip")},
    **{f"{o}.json": partial(FRAME.to_json, orient=o) for o in ("columns", "index", "split", "records")},
    "table.json": partial(FRAME.to_json, orient="table", index=False),
    "a.jsonl.gz": partial(FRAME.to_json, orient="records", lines=True),
    "a.jsonl.zst": lambda path: path.write_bytes(pyarrow.compress(JSONL.encode(), "zstd", asbytes=True)),
    "a.tsv": partial(FRAME.to_csv, sep="\t"),
    "a.txt": partial(FRAME.to_csv, sep="\t", index=False),
    "commas.txt": partial(FRAME.to_csv, index=False),
    "a.xlsx": partial(FRAME.to_excel, startrow=2),
    "a.feather": FRAME.to_feather,
    "a.parquet": FRAME.to_parquet,
    "lists.json": lambda path: path.write_text(json.dumps(TABLE.to_dict())),
    "datasets.json": TABLE.to_json,
    "datasets.csv": TABLE.to_csv,
}


@pytest.mark.parametrize("name", WRITERS)
def test_what_pandas_and_datasets_write_is_read(load, tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert contents(load(name, **NEEDS_SOLUTION)) == CLEAN


def test_one_object_is_one_row(load):
    assert contents(load("a.json", json.dumps(ROWS[0]))) == CLEAN[:1]
    chat = [{"role": "user", "content": "Hi"}]
    assert contents(load("a.json", json.dumps({"prompt": chat}))) == [(chat, {})]


def test_a_workbooks_cells_are_what_its_sheet_shows(load, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Prompts")
    for row in [("prompt", "solution"), ("a", 7), ("b", 0.25), (12, date(2020, 1, 2)), ("d", None)]:
        sheet.append(row)
    sheet["B2"].number_format, sheet["B3"].number_format = "000", "0%"
    book.save(tmp_path / "a.xlsx")
    cells = [(prompt.text, prompt.columns["solution"]) for prompt in load("a.xlsx")]
    assert cells == [("a", "007"), ("b", "25%"), ("12", "2020-01-02"), ("d", "")]
    book.copy_worksheet(sheet)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="the sheets Prompts, Prompts Copy"):
        load("a.xlsx")


def test_quotes_in_tab_separated_text(load):
    assert load("a.tsv", 'prompt\tn\n"Emma" is by whom?\t1\n')[0].text == '"Emma" is by whom?'
    assert [p.text for p in load("a.tsv", 'prompt\tn\n"Open\t1\nnext\t2\n')] == ['"Open', "next"]
    with pytest.raises(InputError, match="row 2: a quote opens here"):
        load("a.tsv", 'prompt\tn\n"Open\t1\nnext\t2\nIt is 5"\t3\n')
    assert [p.text for p in load("a.txt", "Prompt\nA prompt\tand more\n")] == ["A prompt\tand more"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "cannot be read"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"prompt": "p", "x": ' + "[" * 400 + "]" * 400 + "}", "row 1: .* at most 50 deep"),
        ("a.csv", "prompt\n\"[{'role': 'user', 'content': oops}]\"", "row 2: this looks like a chat"),
        ("*.csv", None, "no data file matches"),
        ("a.json", '{"prompt": "Title", "rows": [{"prompt": "a"}]}', 'hold the rows in "rows"'),
        ("a.txt", "question\tanswer\nWhy?\t1\n", "Columns: question, answer"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused(load, name, content, message):
    with pytest.raises(InputError, match=message):
        load(name, content)


CARD = """---
configs:
- {config_name: hard, data_files: [{split: train, path: b/*}]}
- {config_name: easy, data_dir: a}
---
"""


@pytest.mark.parametrize(
    ("files", "keys", "expected"),
    [
        ("train1 train2 test1", {}, "train1 train2"),
        ("myTrain Test constraints/Val", {}, "myTrain"),
        ("train/a train/b test/a", {}, "train/a train/b"),
        ("trainset testset training_more", {}, "training_more trainset"),
        ("train/2024/a train/2025/a", {"name": "default"}, "train/2024/a train/2025/a"),
        ("train part2.ndjson", {}, InputError("is part2.ndjson of the split")),
        ("data/main/train data/other/train", {}, InputError("name: .* data/main, data/other")),
        ("train other/train", {}, InputError("name: .* other")),
        ("train dev", {"split": "validation"}, "dev"),
        ("train_sft-0 train_gen-0", {"split": "train_sft"}, "train_sft-0"),
        ("part-0 part-1.gz 2024/a", {}, "2024/a part-0 part-1.gz"),
        ("main/train other/train main/test", {"name": "main"}, "main/train"),
        ("main/train other/train", {"data_dir": "other"}, "other/train"),
        ("a/x b/x README.md", {"name": "hard"}, "b/x"),
        ("a/x b/x README.md", {"name": "easy"}, "a/x"),
        ("dev_ops math code", {"data_files": "*.jsonl"}, "code dev_ops math"),
        ("a b", {"data_files": {"train": "a.jsonl", "test": "b.jsonl"}, "split": "test"}, "b"),
        ("train_extra part1", {}, InputError("is part1.jsonl of the split")),
        ("train_test", {}, InputError("is train_test.jsonl of the split")),
        ("dev_ops math", {}, InputError('no file of the split "train"')),
        ("main/train other/train", {}, InputError("name: .* main, other")),
        ("a/x b/x README.md", {}, InputError("name: .* hard, easy")),
        ("a b", {"name": "main"}, InputError('no configuration or subfolder "main"')),
    ],
)
def test_a_folders_files_are_chosen_and_listed_or_asked_for(load, tmp_path, caplog, files, keys, expected):
    for name in files.split():
        path = (
            tmp_path / "set" / name.replace(".gz", ".jsonl.gz")
            if "." in name
            else tmp_path / f"set/{name}.jsonl"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        text = (CARD if name == "README.md" else json.dumps({"prompt": name})).encode()
        path.write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    if isinstance(expected, InputError):
        with pytest.raises(InputError, match=str(expected)):
            load("set", **keys)
    else:
        with caplog.at_level(logging.INFO):
            assert [prompt.text for prompt in load("set", **keys)] == expected.split()
        assert caplog.text.count(".jsonl") == len(expected.split())


def test_a_pattern_and_a_formats_name_read_local_files(load, source, tmp_path):
    for name, row in zip("ab", ROWS, strict=True):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps(row))
    by_format = prompt_dataset(source.tokenizer, "json", data_files=str(tmp_path / "?.jsonl"))
    (tmp_path / "both.txt").write_text(JSONL)
    assert contents(prompt_dataset(source.tokenizer, "json", data_files=str(tmp_path / "both.txt"))) == CLEAN
    assert contents(load("*.jsonl")) == contents(by_format) == CLEAN


def test_a_saved_data_set_without_the_split_is_not_looked_for_on_the_hub(source, tmp_path, monkeypatch):
    datasets.DatasetDict(test=TABLE).save_to_disk(tmp_path / "saved")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r'no split "train"\. Splits: test'):
        prompt_dataset(source.tokenizer, "saved")
