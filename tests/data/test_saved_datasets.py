"""Rows that `datasets` or pyarrow saved give the prompts that transformers renders from them."""

import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from datasets import Dataset, Features, Json, LargeList, List, Value

from tests.runs import write_jsonl
from tests.support.templates import trl_tokenizer
from torchtune_judges.data import prompt_dataset
from torchtune_judges.errors import InputError


def row(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    parameters = {"type": "object", "properties": {key: {"type": "string"} for key in arguments}}
    chat = [
        {"role": "user", "content": f"The {name}, 日本?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "007"},
    ]
    return {
        "prompt": chat,
        "tools": [{"type": "function", "function": {"name": name, "parameters": parameters}}],
    }


ROWS = [row("tide", port="Old Quay"), row("wind", hill="3")]
CHATS = [
    {"prompt": [{"role": "system", "content": "007"}, {"role": "user", "content": f"{n}'s"}]} for n in "ab"
]
MESSAGE = {"role": Value("string"), "content": Value("string")}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return trl_tokenizer("qwen2_5", tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def check(tokenizer):
    def check(path, rows):
        options = {"add_generation_prompt": True, "tokenize": False}
        expected = [
            tokenizer.inner.apply_chat_template(r["prompt"], tools=r.get("tools"), **options) for r in rows
        ]
        assert [prompt.rendered for prompt in prompt_dataset(tokenizer, str(path))] == expected

    return check


def saved(dataset, kind, folder):
    path = folder / f"rows.{kind}"
    if kind == "parquet":
        dataset.to_parquet(path)
    elif kind in ("jsonl", "csv"):
        (dataset.to_json if kind == "jsonl" else dataset.to_csv)(path)
    elif kind == "splits":
        datasets.DatasetDict(train=dataset).save_to_disk(path)
    else:
        dataset.save_to_disk(path)
    return next(path.glob("*.arrow")) if kind == "arrow" else path


KINDS = ["parquet", "disk", "splits", "arrow", "jsonl", "csv"]
FEATURES = {
    "padded": (lambda: Dataset(pyarrow.Table.from_pylist(ROWS)), ROWS),
    "json": (lambda: Dataset.from_list(ROWS, Features(prompt=Json(), tools=Json())), ROWS),
    "list of json": (
        lambda: Dataset.from_list(ROWS, Features(prompt=List(Json()), tools=List(Json()))),
        ROWS,
    ),
    "mixed": (lambda: Dataset.from_list(ROWS, on_mixed_types="use_json"), ROWS),
    "text": (lambda: Dataset.from_list([{k: json.dumps(v) for k, v in one.items()} for one in ROWS]), ROWS),
    "large list": (lambda: Dataset.from_list(CHATS, Features(prompt=LargeList(MESSAGE))), CHATS),
    "fixed list": (lambda: Dataset.from_list(CHATS, Features(prompt=List(MESSAGE, length=2))), CHATS),
    "sequence": (
        lambda: Dataset.from_list(
            [{"prompt": {k: [m[k] for m in one["prompt"]] for k in MESSAGE}} for one in CHATS]
        ),
        CHATS,
    ),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("features", FEATURES)
def test_each_feature_type_in_each_kind_of_file(check, tmp_path, features, kind):
    make, rows = FEATURES[features]
    check(saved(make(), kind, tmp_path), rows)


@pytest.mark.parametrize("form", ["numpy", "pandas", "torch", "arrow"])
@pytest.mark.parametrize("kind", ["disk", "splits", "parquet"])
def test_the_format_that_was_set_changes_nothing(check, tmp_path, form, kind):
    dataset = Dataset(pyarrow.Table.from_pylist(ROWS)).with_format(form, columns=["prompt"])
    check(saved(dataset, kind, tmp_path), ROWS)


@pytest.mark.parametrize("kind", ["parquet", "disk", "jsonl"])
def test_a_null_that_was_written_stays(check, tmp_path, kind):
    rows = [row("tide", port=None)]
    rows[0]["tools"][0]["function"]["parameters"]["properties"]["port"]["default"] = None
    check(saved(Dataset.from_list(rows, Features(prompt=Json(), tools=Json())), kind, tmp_path), rows)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mixed", [None, "use_json"])
def test_tools_that_differ_in_one_keyword(check, tmp_path, kind, mixed):
    rows = [row("tide", port="a"), row("wind", port="b")]
    rows[0]["tools"][0]["function"]["parameters"]["properties"]["port"]["enum"] = ["a"]
    check(saved(Dataset.from_list(rows, on_mixed_types=mixed), kind, tmp_path), rows)


def test_a_rewards_column_keeps_its_nulls_as_in_trl(tokenizer, tmp_path):
    rows = [{"prompt": "a", "kwargs": {"x": 1}}, {"prompt": "b", "kwargs": {"y": 2}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    cell = prompt_dataset(tokenizer, str(tmp_path / "rows.parquet"))[0].columns["kwargs"]
    assert cell == {"x": 1, "y": None} and type(cell) is dict


def with_calls(calls):
    user, assistant, tool = ROWS[0]["prompt"]
    return [{"prompt": [user, assistant | {"tool_calls": calls}, tool]}]


@pytest.mark.parametrize(
    ("calls", "arguments"),
    [
        ([{"function": {"name": "tide", "arguments": '{"port": "Old Quay"}'}}], {"port": "Old Quay"}),
        ([{"name": "tide", "arguments": '{"at": [1, null]}'}], {"at": [1, None]}),
        ([{"function": {"name": "tide", "arguments": ""}}], {}),
        ('[{"function": {"name": "tide", "arguments": "{\\"at\\": 1}"}}]', {"at": 1}),
    ],
)
def test_arguments_as_json_text_are_encoded_once(check, tmp_path, calls, arguments):
    path = write_jsonl(tmp_path / "rows.jsonl", with_calls(calls))
    check(path, with_calls([{"function": {"name": "tide", "arguments": arguments}}]))


def test_a_template_that_takes_only_json_text_gets_it(tmp_path):
    tokenizer = trl_tokenizer("deepseekv3_v2", tmp_path)
    [prompt] = prompt_dataset(tokenizer, write_jsonl(tmp_path / "rows.jsonl", ROWS[:1]))
    assert '```json\n{"port": "Old Quay"}\n```' in prompt.rendered


@pytest.mark.parametrize("calls", ["tide", ["tide"], [{"function": "tide"}]])
def test_calls_that_are_no_objects_are_refused_with_their_row(tokenizer, tmp_path, calls):
    with pytest.raises(InputError, match="row 1: tool_calls must be a list of objects"):
        prompt_dataset(tokenizer, write_jsonl(tmp_path / "rows.jsonl", with_calls(calls)))
