import json
import random
import subprocess
import sys

import pyarrow
import pytest

from tests.runs import ENV
from tests.support.blocks import rewarded
from torchtune_judges.errors import InputError
from torchtune_judges.rewards import ifeval, ifeval_reward

SENTENCE = "the weather is very nice today and we are going to the park"
# Each instruction with its arguments, an answer that follows it, and one that does not
CASES = [
    ("keywords:existence", {"keywords": ["C++", "a.b"]}, "c++ or a.b", "c++ or axb"),
    ("keywords:frequency", {"keyword": "(a", "frequency": 2, "relation": "at least"}, "(a (A", "(a"),
    ("keywords:forbidden_words", {"forbidden_words": ["cat", "C++"]}, "cats", "A c++ fan."),
    (
        "keywords:letter_frequency",
        {"letter": "#", "let_frequency": 2, "let_relation": "at least"},
        "##",
        SENTENCE,
    ),
    ("language:response_language", {"language": "de"}, "Das Wetter ist heute sehr schön.", "123"),
    (
        "length_constraints:number_sentences",
        {"num_sentences": 2, "relation": "less than"},
        "Dr. No<stop>has 2.5 cats!!!",
        "Go. Now.",
    ),
    ("length_constraints:number_paragraphs", {"num_paragraphs": 2}, "a *** b", "a"),
    ("length_constraints:number_words", {"num_words": 3, "relation": "less than"}, "a b", "a b c"),
    (
        "length_constraints:nth_paragraph_first_word",
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "so"},
        "a\n\nSo, b",
        "So\n\nb",
    ),
    ("detectable_content:number_placeholders", {"num_placeholders": 1}, "[name]", "name"),
    ("detectable_content:postscript", {"postscript_marker": "P.S."}, "a\nP. S. b", "pass"),
    ("detectable_format:number_bullet_lists", {"num_bullets": 0}, "a", "* a"),
    ("detectable_format:constrained_response", {}, "My answer is no.", "No."),
    ("detectable_format:number_highlighted_sections", {"num_highlights": 1}, "*a*", "a"),
    (
        "detectable_format:multiple_sections",
        {"section_spliter": "Day", "num_sections": 2},
        "Day 1 a Day 2",
        "Day 1",
    ),
    ("detectable_format:json_format", {}, "[1]", "[" * 5000),
    ("detectable_format:title", {}, "<<A>>", "A"),
    ("combination:two_responses", {}, "a******b", "a******a"),
    ("combination:repeat_prompt", {"prompt_to_repeat": "Why?"}, "Why? So.", "So."),
    ("startend:end_checker", {"end_phrase": "Bye."}, "A. Bye.", "Bye. A."),
    ("startend:quotation", {}, '"a"', "a"),
    (
        "change_case:capital_word_frequency",
        {"capital_frequency": 2, "capital_relation": "at least"},
        "NO. Go NOW.",
        "NO. Go.",
    ),
    ("change_case:english_capital", {}, SENTENCE.upper(), "\u24b6"),
    ("change_case:english_lowercase", {}, SENTENCE, SENTENCE.title()),
    ("punctuation:no_comma", {}, "a b", "a, b"),
]


def test_every_instruction_has_a_case():
    assert {case[0] for case in CASES} == set(ifeval._registry().INSTRUCTION_DICT)


@pytest.mark.parametrize(("name", "kwargs", "follows", "breaks"), CASES, ids=[case[0] for case in CASES])
def test_each_instruction_also_as_parquet_pandas_and_csv_store_it(name, kwargs, follows, breaks):
    padded = pyarrow.array([kwargs, *(case[1] for case in CASES)]).to_pylist()[0]
    floats = {key: float(value) if isinstance(value, int) else value for key, value in padded.items()}
    state = random.getstate()
    for names, own in [([name], [kwargs]), ([name], [floats]), (str([name]), json.dumps([padded]))]:
        assert ifeval_reward([follows, breaks, " "], [names] * 3, [own] * 3) == [1, 0, 0]
    assert random.getstate() == state


def test_it_gives_the_share_followed_by_the_answer_alone():
    names, logged = ["punctuation:no_comma", "startend:quotation"], {}
    answers = ['<think>a, b</think>"a"', '"a, b"', "a, b"]
    log = {"log_extra": logged.__setitem__, "log_criterion": logged.__setitem__}
    assert ifeval_reward(answers, [names] * 3, **log) == [1, 0.5, 0]
    assert logged == {"all": [1, 0, 0], "not_followed": ["", names[0], ", ".join(names)]}


def test_a_text_of_unclear_language_gets_the_same_reward_every_time():
    assert len(set(ifeval_reward(["no me die hat"] * 40, [["change_case:english_lowercase"]] * 40))) == 1


@pytest.mark.parametrize(
    ("names", "kwargs", "message"),
    [
        (["punctuation:no_commas"], [{}], 'no instruction.*Did you mean "punctuation:no_comma"'),
        ([], [], "must list instructions"),
        (["punctuation:no_comma"], [{}, {}], "an object for each of the 1"),
        (["keywords:existence"], [{}], "it takes keywords, got nothing"),
        (["keywords:existence"], [{"keywords": "cat"}], "keywords must be a list of words"),
        (
            ["length_constraints:number_words"],
            [{"num_words": -1, "relation": "at least"}],
            "num_words must be",
        ),
        (["length_constraints:number_words"], [{"num_words": 1, "relation": "over"}], "relation must be"),
        (["language:response_language"], [{"language": "German"}], "language must be one of"),
    ],
)
def test_a_bad_row_is_refused_by_its_number(new_run, names, kwargs, message):
    rows = [{"prompt": "a", "instruction_id_list": ["startend:quotation"], "kwargs": [{}]}]
    rows.append({"prompt": "b", "instruction_id_list": names, "kwargs": kwargs})
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        new_run(rows=rows, judge=rewarded(rules="torchtune_judges.rewards.ifeval_reward")).recipe()


@pytest.mark.slow
def test_a_new_process_downloads_and_prints_nothing():
    script = f"""
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
        sys.exit(event)
sys.addaudithook(refuse)
from torchtune_judges.rewards import ifeval_reward
for name, kwargs, follows, _ in {CASES!r}:
    assert ifeval_reward([follows], [[name]], [[kwargs]]) == [1]
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], env=ENV, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
