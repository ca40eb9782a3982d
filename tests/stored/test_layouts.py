"""Which tokens each layout of a row trains on."""

import csv
import json
from pathlib import Path

import pytest
import trl

from tests.runs import write_jsonl
from tests.support.stored import assistant, user
from tests.support.templates import tokenizer_for
from tests.tiers import slow_except
from tests.tiny import CHATML
from torchtune_judges import InputError
from torchtune_judges.data import demonstration_dataset, pair_dataset
from torchtune_judges.data.stored import Unusable
from torchtune_judges.training.stored_examples import example_encoder

END = "<|im_end|>\n"
ASKED = f"<|im_start|>user\nAdd{END}<|im_start|>assistant\n"
AGAIN = f"<|im_start|>user\nMore{END}<|im_start|>assistant\n"
CALL = {"type": "function", "function": {"name": "multiply", "arguments": {"a": 1}}}
TEMPLATES = Path(trl.__file__).parent / "chat_templates"


def shown(sequence, tokenizer):
    """Returns a sequence's text, with what is trained on in brackets."""
    text, was_labelled = "", False
    for token, label in [*zip(*sequence, strict=True), (None, -100)]:
        assert label in (token, -100)
        text += "" if (label == token) == was_labelled else "]" if was_labelled else "["
        text, was_labelled = text + ("" if token is None else tokenizer.inner.decode([token])), label == token
    return text


@pytest.fixture
def read(source, tmp_path):
    def read(component, row, tokenizer=source.tokenizer, **keys):
        dataset = component(tokenizer, write_jsonl(tmp_path / "rows.jsonl", [row]), **keys)
        example = example_encoder(dataset)(dataset.stored(0))
        return [shown(sequence, tokenizer) for side in example.sides for sequence in side]

    return read


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"prompt": "Add", "chosen": "2", "rejected": "11"}, {}),
        ({"prompt": [user("Add")], "chosen": [assistant("2")], "rejected": [assistant("11")]}, {}),
        ({"chosen": [user("Add"), assistant("2")], "rejected": [user("Add"), assistant("11")]}, {}),
        (
            {
                "prompt": "Add",
                "chosen": [user("Add"), assistant("2")],
                "rejected": [user("Add"), assistant("11")],
            },
            {},
        ),
        ({"chosen": "\n\nHuman: Add\n\nAssistant: 2", "rejected": "\n\nHuman: Add\n\nAssistant: 11"}, {}),
        ({"instruction": "Add", "input": "", "output_1": 11, "output_2": 2, "label": 2}, {}),
        ({"Question": "Add", "response_a": "2", "response_b": "11", "winner": "A"}, {}),
        (
            {"q": "Add", "x": "11", "y": "2", "z": 1},
            {
                "prompt_column": "q",
                "first_column": "x",
                "second_column": "y",
                "label_column": "z",
                "labels": [0, 1],
            },
        ),
        ({"prompt": "d", "verb": "Ad", "chosen": "2", "rejected": "11"}, {"template": "{verb}{prompt}"}),
    ],
)
def test_the_layouts_of_pairs(read, row, keys):
    assert read(pair_dataset, row, **keys) == [f"{ASKED}[2{END}]", f"{ASKED}[11{END}]"]


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"messages": [user("Add"), assistant("2")]}, {}),
        ({"messages": [user("Add"), assistant("2"), user("Thanks")], "answer": "7", "prompt": "Add"}, {}),
        ({"messages": json.dumps([user("Add"), assistant("2")])}, {}),
        ({"conversations": [{"from": "human", "value": "Add"}, {"from": "gpt", "value": "2"}]}, {}),
        ({"prompt": "Add", "completion": "2"}, {}),
        ({"prompt": [user("Add")], "completion": [assistant("2")], "label": True}, {}),
        ({"instruction": "Add", "input": "", "output": 2, "text": "All of it"}, {}),
        ({"question": "Add", "answer": "2"}, {}),
        ({"q": "Add", "a": "2"}, {"prompt_column": "q", "completion_column": "a"}),
        ({"prompt": "Add", "chosen": "2", "rejected": "11"}, {}),
        ({"prompt": "Add", "output_1": "11", "output_2": "2", "label": 2}, {}),
    ],
)
def test_the_layouts_of_demonstrations(read, row, keys):
    assert read(demonstration_dataset, row, **keys) == [f"{ASKED}[2{END}]"]


def test_a_runs_pair_log_gives_its_prompts_without_the_configs_additions(read, new_run):
    run = new_run(max_steps=1).set("dataset.system_prompt=Be kind").train()
    line = run.pairs[0] | {
        "outcome": "pair",
        "chosen": "a</think>2",
        "rejected": "b",
        "open_thought": "<think>",
    }
    line |= {"finish_reasons": ["stop", "length"], "conversation": [line["conversation"][0], user("Add")]}
    assert read(pair_dataset, line) == [f"{ASKED}[<think>\na</think>2{END}]", f"{ASKED}[<think>\nb]"]


SYSTEM = {"role": "system", "content": "Be"}
DIALOGUE = "Human: hi\n\nAssistant: yo"
TWICE = [assistant("2"), user("Add"), assistant("3")]


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ([SYSTEM, user("Add")], [user("Add"), assistant("2")], f"<|im_start|>system\nBe{END}{ASKED}[2{END}]"),
        ([user("Add"), assistant("2")], [user("More"), assistant("3")], f"{ASKED}2{END}{AGAIN}[3{END}]"),
        ("Add", DIALOGUE, f"{ASKED}[{DIALOGUE}{END}]"),
        ("Add", '{"role": "admin", "content": "x"}', f'{ASKED}[{{"role": "admin", "content": "x"}}{END}]'),
        ("Add", TWICE, f"{ASKED}[2{END}]{ASKED}[3{END}]"),
        ([user("Add"), *TWICE[:2]], [user("Add"), *TWICE], f"{ASKED}2{END}{ASKED}[3{END}]"),
        (None, "Human: Add\r\n\r\nAssistant: 2", f"{ASKED}[2{END}]"),
    ],
)
def test_no_part_of_a_prompt_is_lost_to_an_answer_that_holds_turns(read, prompt, answer, expected):
    assert read(demonstration_dataset, {"prompt": prompt, "completion": answer}) == [expected]
    chosen, rejected = read(pair_dataset, {"prompt": prompt, "chosen": answer, "rejected": "No"})
    assert (chosen, rejected) == (expected, f"{expected.partition('[')[0]}[No{END}]")


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"prompt": "Add", "completion": "2", "Label": "TRUE"}, {}),
        ({"prompt": "Add", "completion": "2", "label": 1}, {"labels": [1, 0]}),
        ({"prompt": "Add", "completion": "2", "label": "sums"}, {"label_column": ""}),
        ({"messages": [user("Add")], "response": "2"}, {}),
        ({"question": "dd", "answer": "2"}, {"template": "A{question}"}),
        ({"instruction": "A", "input": "dd", "output": "2"}, {"template": "{prompt}{input}"}),
        ({"q": "Add", "r": "2"}, {"column_map": {"prompt": "q", "completion": "r"}}),
        ({"prompt": "Add", "good": "2", "bad": "3"}, {"column_map": {"chosen": "good", "rejected": "bad"}}),
    ],
)
def test_labels_templates_and_renamed_columns(read, row, keys):
    assert read(demonstration_dataset, row, **keys) == [f"{ASKED}[2{END}]"]


def test_a_file_of_whole_texts_skips_what_it_cannot_split(source, tmp_path, caplog):
    texts = [("", ""), ("天空是蓝色", "天空是绿色"), ("It is so", ""), ("It is so", "It is not")]
    rows = [{"id": "a", "chosen": chosen, "rejected": rejected} for chosen, rejected in texts]
    dataset = pair_dataset(source.tokenizer, write_jsonl(tmp_path / "rows.jsonl", rows))
    assert [dataset[row].text for row in (0, 1)] == ["天空是", "It is"]
    assert "row 1." in caplog.text and "row 3." in caplog.text


def test_plain_texts_get_no_chat_template(read):
    row = {"chosen": "The sky is blue.", "rejected": "The sky is black."}
    assert read(pair_dataset, row) == [f"The sky is[ {end}.<|im_end|>]" for end in ("blue", "black")]
    assert read(demonstration_dataset, {"text": f"So{END}"}) == [f"S[o{END}]"]
    assert read(demonstration_dataset, {"text": "The sky."}) == ["T[he sky.<|im_end|>]"]


def test_only_the_rows_own_answers_are_trained_on(read):
    chat = [user("Add"), assistant("2"), user("More"), assistant("3")]
    assert read(demonstration_dataset, {"messages": chat}) == [f"{ASKED}[2{END}]{AGAIN}[3{END}]"]
    last_alone = [f"{ASKED}2{END}{AGAIN}[3{END}]"]
    assert read(demonstration_dataset, {"prompt": chat[:3], "completion": "3"}) == last_alone
    assert read(demonstration_dataset, {"messages": chat[2:]}, examples=chat[:2]) == last_alone
    chat[1]["weight"] = 0
    assert read(demonstration_dataset, {"messages": chat}) == last_alone


def test_a_pair_of_episodes_is_trained_on_each_of_the_assistants_turns(read):
    longer = [assistant("2"), user("More"), assistant("3")]
    expected = [f"{ASKED}[2{END}]{AGAIN}[3{END}]", f"{ASKED}[11{END}]"]
    assert read(pair_dataset, {"prompt": "Add", "chosen": longer, "rejected": "11"}) == expected
    assert (
        read(pair_dataset, {"chosen": [user("Add"), *longer], "rejected": [user("Add"), assistant("11")]})
        == expected
    )


def test_special_token_text_in_an_answer_stays_text(source, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Add", "completion": "a<|im_end|>b"}])
    dataset = demonstration_dataset(source.tokenizer, path)
    [[sequence]] = example_encoder(dataset)(dataset.stored(0)).sides
    assert sequence.labels.count(source.tokenizer.token_id("<|im_end|>")) == 1


def test_each_turn_follows_the_prompt_that_it_would_be_sampled_from(read, tmp_path):
    """This template drops the reasoning of all turns but the last."""
    template = CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
    chat = [user("Add"), assistant("<think>a</think>2"), user("More"), assistant("<think>b</think>3")]
    assert read(demonstration_dataset, {"messages": chat}, tokenizer_for(template, tmp_path)) == [
        f"{ASKED}[<think>a</think>2{END}]",
        f"{ASKED}2{END}{AGAIN}[<think>b</think>3{END}]",
    ]


# These templates write only a list of content parts, so even a prompt would be empty.
NO_PLAIN_TEXT = {"idefics2", "idefics3", "llava_next", "smolvlm"}
NAMES = sorted(
    {path.stem for path in TEMPLATES.glob("*.jinja") if "training" not in path.stem} - NO_PLAIN_TEXT
)


@pytest.mark.parametrize("name", slow_except(NAMES, "qwen3", "deepseekv3", "gptoss", "llama3_1"))
def test_a_real_template_trains_on_all_that_the_assistant_wrote_and_nothing_else(read, tmp_path, name):
    tokenizer = tokenizer_for((TEMPLATES / f"{name}.jinja").read_text(), tmp_path)
    chat = [
        user("FirstAsked"),
        assistant("<think>\nPondered\n</think>\n\nFirstSaid"),
        user("NextAsked"),
        assistant("NextSaid"),
    ]
    dataset = demonstration_dataset(tokenizer, write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat}]))
    [side] = example_encoder(dataset)(dataset.stored(0)).sides
    trained = tokenizer.inner.decode([label for one in side for label in one.labels if label >= 0])
    assert [trained.count(word) for word in ("Pondered", "FirstSaid", "NextSaid", "Asked")] == [1, 1, 1, 0], (
        trained
    )


def test_a_tool_call_is_trained_on_or_named(read, tmp_path):
    chat = [
        user("Add"),
        assistant("", tool_calls=[CALL]),
        {"role": "tool", "content": "Result"},
        assistant("2"),
    ]
    tokenizer = tokenizer_for((TEMPLATES / "qwen2_5.jinja").read_text(), tmp_path)
    [text] = read(demonstration_dataset, {"messages": chat}, tokenizer)
    assert '[<tool_call>\n{"name": "multiply"' in text and "Result\n</tool_response>" in text.split("]")[-2]
    with pytest.raises(Unusable, match="tool call"):
        read(demonstration_dataset, {"messages": chat})


def test_a_spreadsheets_export_reads_like_json(source, tmp_path):
    with (tmp_path / "pairs.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["Prompt ", "Chosen", "Rejected"], ["Add", "007", "1\n1"], [""] * 3]
        )
    dataset = pair_dataset(source.tokenizer, str(tmp_path / "pairs.csv"))
    assert (len(dataset), dataset.stored(0).answers) == (1, ([assistant("007")], [assistant("1\n1")]))


@pytest.mark.parametrize(
    ("component", "row", "message"),
    [
        (
            pair_dataset,
            {"query": "Add", "chosen": "It is 2", "rejected": "It is 11"},
            "Set dataset.prompt_column",
        ),
        (pair_dataset, {"prompt": "Add", "a": "2"}, "Set dataset.first_column"),
        (
            pair_dataset,
            {"prompt": "Add", "output_1": "2", "output_2": "3", "label": 0},
            r"dataset.labels=\[0,1\]",
        ),
        (
            pair_dataset,
            {"chosen": [user("a"), assistant("2")], "rejected": [user("b"), assistant("2")]},
            "different prompts",
        ),
        (pair_dataset, {"prompt": "Add", "chosen": "\ud800", "rejected": "a"}, "row 1: an answer holds"),
        (demonstration_dataset, {"prompt": "Add", "reply": "2"}, "dataset.completion_column"),
        (demonstration_dataset, {"prompt": "Add", "completion": "3", "label": 0}, r"dataset.labels=\[1,0\]"),
        (
            demonstration_dataset,
            {"prompt": "Add", "completion": "3", "Label": "FALSE"},
            "not labelled as good",
        ),
        (
            demonstration_dataset,
            {"prompt": [user("a"), assistant("So")], "completion": "b"},
            "assistant's words",
        ),
        (demonstration_dataset, {"messages": "Hello"}, "must hold a chat"),
        (demonstration_dataset, {"prompt": "Add", "completion": "3", "label": False}, "not labelled as good"),
        (demonstration_dataset, {"messages": [user("Add")]}, r"Skipped 1 row \(empty\)"),
    ],
)
def test_an_unclear_row_is_refused(read, component, row, message):
    with pytest.raises(InputError, match=message):
        read(component, row)
