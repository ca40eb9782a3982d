"""`label` and the human teacher, in a pseudo-terminal."""

import os
import re
import signal
import time
from pathlib import Path

import pexpect
import psutil
import pytest
from rich.cells import cell_len

from tests.runs import CLI, ENV, read_jsonl, write_jsonl
from tests.support.stored import assistant, user
from torchtune_judges.cli import main
from torchtune_judges.data.label_file import LabelFile, pair_key
from torchtune_judges.data.labelled_pairs import LabelledPair, PairColumns, read_pairs
from torchtune_judges.errors import InputError
from torchtune_judges.labelling.screen import draw_pair

ROWS = [
    {"prompt": f"Question {n}", "output_1": f"bad {n}", "output_2": f"good {n}", "id": n} for n in range(24)
]


class Person:
    def __init__(self, command, folder, size=(30, 100)):
        options = {"cwd": folder, "env": ENV, "encoding": "utf-8", "timeout": 90, "dimensions": size}
        self.child = pexpect.spawn(command[0], list(map(str, command[1:])), **options)
        self.child.delaybeforesend = None

    def look(self):
        """Waits for the next page, and returns it, or None once the program has ended."""
        if self.child.expect(["q quit", pexpect.EOF]) == 0:
            return self.child.before.rpartition("\x1b[2J")[2]
        self.child.close()
        return None

    def press(self, key):
        self.child.send(key)
        return self.look()

    def kill(self):
        for process in [
            *psutil.Process(self.child.pid).children(recursive=True),
            psutil.Process(self.child.pid),
        ]:
            process.kill()
        self.child.close(force=True)


def columns(page):
    """Returns the left and the right answer."""
    cells = re.findall(r"^│(.*)│(.*)│", page, re.M)[1:]
    return ["".join(line[side].strip() for line in cells) for side in (0, 1)]


def key_for_good(page):
    return "1" if columns(page)[0].startswith("good") else "2"


@pytest.fixture
def label(tmp_path):
    def start(rows=ROWS, source=None, *options, **keys):
        source = source or write_jsonl(tmp_path / "pairs.jsonl", rows)
        return Person([*CLI, "label", source, "labels.jsonl", *options], tmp_path, **keys)

    return start


def test_a_kill_loses_no_label_and_none_is_asked_for_twice(label, tmp_path):
    seen, keys = [], []
    for count in (9, 15):
        page = (person := label()).look()
        assert f"Pair {len(seen) + 1} of 24" in page
        for _ in range(count):
            seen.append(re.search(r"Question \d+", page)[0])
            keys.append(key_for_good(page))
            page = person.press(keys[-1])
        if page:
            person.kill()
        assert len(read_jsonl(tmp_path / "labels.jsonl")) == len(seen)
    assert len(set(seen)) == 24 and set(keys) == {"1", "2"} and "No pair is left" in person.child.before
    pairs, _ = read_pairs(str(tmp_path / "labels.jsonl"), PairColumns(), "audit", {"id": "the test"})
    assert {(one.prompt.columns["id"], *one.texts) for one in pairs} == {
        (n, f"good {n}", f"bad {n}") for n in range(24)
    }


def test_ties_skips_and_undo(label, tmp_path):
    first = (person := label()).look()
    assert person.press("u") == person.press("x") == first
    second = person.press("t")
    person.press("s")
    assert [line["outcome"] for line in read_jsonl(tmp_path / "labels.jsonl")] == ["tie", "abstain"]
    assert person.press("u") == second
    person.press({"1": "\x1b[D", "2": "\x1b[C"}[key_for_good(second)])
    assert person.press("q") is None and person.child.exitstatus == 0
    assert [(line["outcome"], line["chosen"][:4]) for line in read_jsonl(tmp_path / "labels.jsonl")][1:] == [
        ("pair", "good")
    ]
    assert "1 chosen, 1 tied and 0 skipped. To label the other 22" in person.child.before


def test_the_terminal_is_restored_after_a_signal_and_cannot_be_suspended(label):
    first = (person := label()).look()
    assert person.press("\x1a") == person.press("\x1c") == first
    person.child.kill(signal.SIGTERM)
    person.child.expect("run the same command")
    assert "\x1b[?1049l" in person.child.before and person.child.getecho()


def test_a_file_in_another_layout_takes_no_labels(tmp_path):
    with pytest.raises(InputError, match="row 1: a file of labels has prompt, chosen and rejected"):
        LabelFile(Path(write_jsonl(tmp_path / "labels.jsonl", ROWS)))


def test_a_long_answer_scrolls_and_cannot_steer_the_terminal(label, tmp_path):
    hostile = "\x1b[2J\x1b]0;title\x07\r\x9b31m\u202e[bold]" + "\nline" * 40 + "\nThe end"
    page = (
        person := label([{"prompt": "\x1b[31m", "chosen": hostile, "rejected": "a"}], size=(20, 120))
    ).look()
    assert not re.search("[\x00-\x09\x0b\x0c\x0e-\x1f\x7f-\x9f\u202e]", page) and len(page.splitlines()) <= 20
    assert r"\x1b[2J\x1b]0;title\x07\r\x9b31m\u202e[bold]" in page and "lines below" in page
    person.press(" ")
    assert "The end" in person.press(" ")
    person.press("t")
    assert read_jsonl(tmp_path / "labels.jsonl")[0]["chosen"] == hostile


@pytest.mark.parametrize("text", ["漢字" * 50, "é" * 99, "a\tb " * 40, "x" * 300, "\ud800", ""])
def test_the_columns_stay_straight(text):
    assert {cell_len(line) for line in draw_pair([user(text)], text, "b", 61)} == {61}


def test_a_runs_models_are_not_named_and_its_reasoning_is_not_shown(label, new_run, tmp_path):
    run = new_run(eval={"num_prompts": 6}, max_steps=2).set(
        "dataset.system_prompt=Be kind", "optimizer.lr=0.05"
    )
    run.train()
    samples = read_jsonl(run.output / "eval/step_000002.jsonl")
    pages = [(person := label(None, run.output, "--only", "held-out")).look()]
    while pages[-1]:
        assert "Be kind" in pages[-1] and not re.search("start|train|before|after|step", pages[-1], re.I)
        pages.append(person.press("1"))
    labels = {line["prompt"]: line["chosen"] for line in read_jsonl(tmp_path / "labels.jsonl")}
    wins = sum(labels.get(line["prompt"]) == line["text"] for line in samples)
    assert labels and f"answer in {wins} of {len(labels)}" in person.child.before

    thought = run.pairs[0] | {
        "open_thought": "<think>",
        "chosen": "Hidden</think>Yes",
        "rejected": "Hidden too",
    }
    write_jsonl(run.output / "pairs/pairs.jsonl", [thought])
    page = (person := label(None, run.output)).look()
    assert sorted(columns(page)) == ["", "Yes"]
    person.press("q")


@pytest.mark.parametrize(
    "answer", ["Human: a\n\nAssistant: b", '[{"role": "user", "content": "a"}]', "", "a\u2028b\r\n", "\ud800"]
)
def test_any_answer_reads_back_as_it_was_labelled(tmp_path, answer):
    pair = LabelledPair(
        [user("Q")], ([assistant(answer)], [assistant("b")]), "pair", {"chosen": 1, "outcome": "tie"}
    )
    (tmp_path / "labels.jsonl").write_text('\ufeff{"prompt": "P", "chosen": "c", "rejected": "d"}')
    file = LabelFile(tmp_path / "labels.jsonl")
    file.add(pair)
    with pytest.raises(InputError, match="another command"):
        LabelFile(file.path)
    file.close()
    _, again = LabelFile(file.path).pairs
    assert (again.answers, again.outcome, pair_key(again)) == (pair.answers, "pair", pair_key(pair))


def test_without_a_terminal_it_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="needs a terminal"):
        main(["label", write_jsonl(tmp_path / "pairs.jsonl", ROWS), str(tmp_path / "labels.jsonl")])
    assert not (tmp_path / "labels.jsonl").exists()


@pytest.mark.slow
@pytest.mark.parametrize("processes", [None, 2])
def test_a_person_teaches_across_a_pause_a_kill_and_a_stop(new_run, classifier, processes):
    teacher = {"_component_": "torchtune_judges.judges.HumanPairwiseJudge"}
    judge = {"_component_": "torchtune_judges.judges.LearnedPairwiseJudge", "encoder": str(classifier)}
    run = new_run(judge=judge | {"teacher": teacher, "max_comparisons": 8}, resume_from_checkpoint=True)
    command = run.command("sampling.num_samples=3", "collective_timeout_seconds=10", processes=processes)
    path, seen = run.output / "teacher_labels.jsonl", []

    def answer(person, page, count):
        for _ in range(count):
            seen.append((re.search(r"Question \d+", page)[0], *sorted(columns(page))))
            page = person.press("1")
        return page

    page = (person := Person(command, run.folder)).look()
    time.sleep(12 if processes else 0)
    assert "pair 4 of 6" in answer(person, page, 3)
    person.kill()
    assert len(read_jsonl(path)) == 3

    page = answer(person := Person(command, run.folder), person.look(), 4)
    assert "Step 2" in page and "8 of 8 in the run" in page
    os.kill(person.child.pid, signal.SIGINT) if processes else person.child.send("q")
    assert person.look() is None and "Stopped after step 1" in person.child.before

    person = Person(command, run.folder)
    assert answer(person, person.look(), 1) is None
    assert person.child.exitstatus == 0 and len(set(seen)) == len(read_jsonl(path)) == 8
    assert [line["judge/teacher_comparisons"] for line in run.metrics] == [6, 2, 0]
