import json

import pytest

from tests.runs import ROOT, write_jsonl
from torchtune_judges.cli import main
from torchtune_judges.data.labelled_pairs import PairColumns, read_pairs
from torchtune_judges.evaluation.metrics import wilson_interval

# The better text, then the worse. The length judge is right on three, wrong on one, and ties on one.
TEXTS = [("a", "bb"), ("a", "bbb"), ("aa", "bbb"), ("aaa", "b"), ("a", "b")]
CHOSEN = [{"prompt": "p", "chosen": better, "rejected": worse} for better, worse in TEXTS]


def labelled(first, second, label, labels):
    return [
        {"input": "p", first: t[i % 2], second: t[1 - i % 2], label: labels[i % 2]}
        for i, t in enumerate(TEXTS)
    ]


def as_chat(text):
    return [{"role": "user", "content": "p"}, {"role": "assistant", "content": text}]


@pytest.fixture
def audit(tmp_path, capsys):
    def audit(rows, *overrides, flags=("--json",)):
        config = str(ROOT / "configs/smollm2_135m_length.yaml")
        main(["audit", *flags, write_jsonl(tmp_path / "pairs.jsonl", rows), "--config", config, *overrides])
        printed = capsys.readouterr().out
        return json.loads(printed) if flags else printed

    return audit


@pytest.mark.parametrize(
    ("rows", "overrides"),
    [
        (CHOSEN, ""),
        ([*CHOSEN, CHOSEN[0] | {"outcome": "tie"}], ""),
        ([{"chosen": as_chat(better), "rejected": as_chat(worse)} for better, worse in TEXTS], ""),
        (labelled("output_1", "output_2", "label", [1, 2]), ""),
        (
            labelled("x", "y", "z", [1, 0]),
            "audit.first_column=x audit.second_column=y audit.label_column=z audit.labels=[1,0]",
        ),
    ],
)
def test_the_metrics_of_a_known_case(audit, rows, overrides):
    result = audit(rows, *overrides.split())
    expected = {"num_pairs": 5, "accuracy": 0.7, "tie_rate": 0.2, "abstain_rate": 0, "flip_rate": 0}
    expected |= {"judge_longer_rate": 0, "label_longer_rate": 0.25}
    assert {key: result[key] for key in expected} == pytest.approx(expected)
    assert result["accuracy_low"] < 0.7 < result["accuracy_high"]


def test_a_judge_that_always_answers_0_always_flips(audit):
    result = audit(CHOSEN, "judge=tests.fakes.AlwaysFirst", "~judge.objective")
    assert (result["flip_rate"], result["accuracy"]) == (1.0, 0.5)


def test_a_token_counting_judge_and_the_text_form(audit, model):
    assert "70.0% (95% interval" in audit(CHOSEN, "judge.unit=tokens", f"audit.tokenizer={model}", flags=())


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        (labelled("output_1", "output_2", "label", [0, 1]), [], r"row 1: .*audit.labels=\[0,1\]"),
        ([{"prompt": "p", "x": "a"}], [], "Columns: prompt, x. Set audit.first_column"),
        (CHOSEN, ["judg.objective=longer"], "judg: unknown key"),
        ([], [], "no labelled pair"),
    ],
)
def test_an_unclear_file_is_refused(audit, rows, overrides, message):
    with pytest.raises(SystemExit, match=message):
        audit(rows, *overrides)


def test_the_interval_solves_the_score_equation():
    for bound in wilson_interval([1] * 81 + [0] * 182):
        assert abs(81 / 263 - bound) / (bound * (1 - bound) / 263) ** 0.5 == pytest.approx(1.96, abs=1e-3)


TURNS = [("user", "Hi"), ("assistant", "Yes?"), ("user", "Add\n\n1 + 1")]
CHAT = [{"role": role, "content": text} for role, text in TURNS]
HUMAN = "\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: Add\n\n1 + 1\n\nAssistant: "
ANSWERS = {side: {"from": "gpt", "value": text} for side, text in [("chosen", "2"), ("rejected", "11")]}


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        ({"instruction": "Add", "input": "1 + 1", "output_1": "11", "output_2": "2", "preference": 2}, 1),
        ({"conversations": [{"from": role, "value": text} for role, text in TURNS], **ANSWERS}, 3),
        ({"prompt": str(CHAT), **{side: json.dumps(message) for side, message in ANSWERS.items()}}, 3),
        ({"chosen": HUMAN + "2", "rejected": HUMAN + "11"}, 3),
    ],
)
def test_the_usual_layouts_of_pairs_are_read_whole(tmp_path, row, turns):
    [pair], _ = read_pairs(write_jsonl(tmp_path / "pairs.jsonl", [row]), PairColumns(), "audit", {})
    assert (pair.prompt.messages, pair.texts) == (CHAT[-turns:], ["2", "11"])


def test_0_is_a_tie_only_once_the_two_sides_are_named(audit):
    rows = labelled("output_1", "output_2", "label", [1, 2])
    rows.append(rows[0] | {"label": 0})
    with pytest.raises(SystemExit, match="0 is a tie"):
        audit(rows)
    result = audit(rows, "audit.labels=[1,2]")
    assert (result["num_pairs"], result["num_skipped"]) == (5, 1)


@pytest.mark.parametrize(
    ("instruction", "given", "prompt"),
    [(" ", "x", "x"), (None, 0, "0"), ("Do", "", "Do"), ("Do", "x", "Do\n\nx")],
)
def test_either_half_of_an_instruction_may_be_blank(tmp_path, instruction, given, prompt):
    row = {"instruction": instruction, "input": given, "chosen": "a", "rejected": "b"}
    [pair], _ = read_pairs(write_jsonl(tmp_path / "pairs.jsonl", [row]), PairColumns(), "audit", {})
    assert pair.prompt.text == prompt


@pytest.mark.parametrize("label", ["tie", ""])
@pytest.mark.parametrize(
    "sides", [(as_chat("a"), [{"role": "user", "content": "q"}, as_chat("b")[1]]), ([{"role": "?"}], "b")]
)
def test_a_row_that_prefers_neither_side_is_skipped_whatever_its_sides_hold(audit, label, sides):
    rows = labelled("output_1", "output_2", "label", ["1", "2"])
    broken = {"input": "p", "output_1": sides[0], "output_2": sides[1]}
    result = audit([*rows, broken | {"label": label}])
    assert (result["num_pairs"], result["num_skipped"]) == (5, 1)
    with pytest.raises(SystemExit, match="row 6"):
        audit([*rows, broken | {"label": "1"}])
