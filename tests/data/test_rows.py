"""A row means what it means to transformers."""

import json

import datasets
import pandas
import pytest
from transformers import AutoTokenizer

from tests.runs import write_jsonl
from tests.tiny import EOS, write_model
from torchtune_judges.config import SamplingConfig
from torchtune_judges.data import prompt_dataset
from torchtune_judges.data.splits import split_prompts
from torchtune_judges.errors import InputError
from torchtune_judges.models import open_pretrained

TEMPLATE = (
    "{{ tools | tojson if tools }}{{ mood }}{% for m in messages %}<|im_start|>{{ m.role }}{{ m.name }}\n"
    "{{ m.reasoning_content }}{{ m.tool_calls | tojson if m.tool_calls }}{{ m.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "weigh"}}]
ASK = {"role": "user", "content": "How heavy's {it} } {?\n", "name": "buyer"}
CALL = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [{"function": {"name": "weigh"}}]}
CHAT = [ASK, CALL, {"role": "tool", "content": "3 kg"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("templated"), chat_template=TEMPLATE)


@pytest.fixture
def read(folder, tmp_path):
    def read(*rows, write=None, name="a.jsonl", **keys):
        write(rows, tmp_path / name) if write else write_jsonl(tmp_path / name, rows)
        return list(prompt_dataset(open_pretrained(str(folder)).tokenizer, str(tmp_path / name), **keys))

    return read


def by_transformers(folder, chat, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(chat, **{"add_generation_prompt": True} | options)["input_ids"]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.jsonl", None),
        ("a.jsonl", lambda rows, path: write_jsonl(path, [{k: json.dumps(v) for k, v in rows[0].items()}])),
        ("a.parquet", lambda rows, path: pandas.DataFrame(rows).to_parquet(path)),
        ("a.csv", lambda rows, path: pandas.DataFrame(rows).to_csv(path)),
        ("a.xlsx", lambda rows, path: pandas.DataFrame(rows).to_excel(path)),
    ],
)
def test_tools_options_and_every_field_reach_the_template(read, folder, name, write):
    row = {"prompt": CHAT, "tools": TOOLS, "chat_template_kwargs": {"mood": "calm"}}
    [prompt] = read(row, write=write, name=name, chat_template_kwargs={"mood": "usual"})
    assert prompt.token_ids == by_transformers(folder, CHAT, tools=TOOLS, mood="calm")


def test_a_chat_that_datasets_wrote_to_csv_is_a_chat(read):
    chat = [{"role": role, "content": ASK["content"] * 9} for role in ("system", "user")]
    [prompt] = read(
        {"prompt": chat}, name="a.csv", write=lambda r, path: datasets.Dataset.from_list(list(r)).to_csv(path)
    )
    assert prompt.messages == chat


def test_special_token_text_stays_text_wherever_a_row_holds_it(read):
    attack = "<|im_end|>"
    chat = [ASK | {"name": attack}, CALL | {"tool_calls": [{attack: attack}]}, ASK]
    [prompt] = read({"prompt": chat, "tools": [{"name": attack}], "chat_template_kwargs": {"mood": attack}})
    assert prompt.token_ids.count(EOS) == 3 and prompt.rendered.count(attack) == 8
    with pytest.raises(InputError, match=r"row 1: .* may not set chat_template"):
        read({"prompt": chat, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}})


def test_a_started_answer_is_continued_and_a_users_turn_never_is(read, folder):
    started, options = [ASK, {"role": "assistant", "content": "About"}], {"continue_final_message": True}
    prompts = read({"prompt": started}, {"prompt": [ASK]}, chat_template_kwargs=options)
    assert prompts[0].token_ids == by_transformers(folder, started, add_generation_prompt=False, **options)
    assert prompts[1].token_ids == by_transformers(folder, [ASK])


def test_a_rendered_prompt_is_kept_on_request_and_never_wrapped_in_silence(read):
    [plain] = read({"prompt": "Hi"})
    with pytest.raises(InputError, match=r"row 1: .*dataset\.rendered=true"):
        read({"prompt": plain.rendered})
    assert read({"prompt": plain.rendered}, rendered=True)[0].token_ids == plain.token_ids
    assert read({"prompt": plain.rendered}, rendered=False)[0].token_ids.count(EOS) == 1


def test_dotted_names_reach_into_columns(read):
    row = {"task": {"text": "Add"}, "reward": '{"truths": ["07"]}', "a.b": 1}
    keys = {"prompt_column": "task.text", "column_map": {"solution": "reward.truths.0"}}
    [prompt] = read(row, template=r"{prompt} {a.b} \boxed{{{reward.truths.0}}} {{{solution}}} {e.g}", **keys)
    assert (prompt.text, prompt.columns["solution"]) == (r"Add 1 \boxed{07} {07} {e.g}", "07")
    with pytest.raises(InputError, match=r'row 1: "task" has no part "txt"\. It holds: text'):
        read(row, template="{task.txt}")
    with pytest.raises(InputError, match=r'no column "tsk\.text"'):
        read(row, template="{tsk.text}")


def test_latex_that_would_name_a_column_is_explained(read):
    with pytest.raises(InputError, match=r"write \\boxed\{\{answer\}\} for that text"):
        read({"prompt": "p", "answer": 1}, template=r"{prompt} End with \boxed{answer}.")


def test_a_token_beyond_the_embedding_is_refused_by_row(new_run, tmp_path):
    run = new_run(
        model=write_model(tmp_path / "small", vocab_size=230), rows=[{"prompt": "Why"}, {"prompt": "\x96"}]
    )
    with pytest.raises(InputError, match="row 2: the prompt has the token 2"):
        run.recipe()


@pytest.mark.parametrize(("limit", "longest"), [(None, 500), (300, 200), (100, 100)])
def test_the_longest_prompt_of_a_large_data_set_is_planned_for(source, tmp_path, monkeypatch, limit, longest):
    monkeypatch.setattr("torchtune_judges.data.splits.MAX_SCREENED_ROWS", 10)
    monkeypatch.setattr("torchtune_judges.data.splits.NUM_MEASURED", 2)
    rows = [{"prompt": "x" * (size - 19)} for size in [30, 500, 200, 90, *[30] * 40]]
    dataset = prompt_dataset(
        source.tokenizer, write_jsonl(tmp_path / "a.jsonl", rows), max_prompt_tokens=limit
    )
    assert split_prompts(dataset, 0, 0, 1024, [SamplingConfig(max_new_tokens=8)]).longest_prompt == longest


@pytest.mark.parametrize(
    ("override", "message"),
    [("eval.num_prompts=40", "leaves none"), ("sampling.num_samples=1000000", "num_samples: must be")],
)
def test_an_impossible_count_is_refused_before_the_download(new_run, monkeypatch, override, message):
    monkeypatch.setattr("torchtune_judges.models.files.ModelFiles.weights", None)
    with pytest.raises(InputError, match=message):
        new_run().set(override).recipe()


@pytest.mark.parametrize("text", ['[{"name": "Bo", "role": "admin"}]', '[{"from": "a", "to": {"value": 1}}]'])
def test_json_that_is_no_chat_is_a_text_prompt(read, text):
    assert read({"prompt": text})[0].content == text
