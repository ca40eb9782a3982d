"""Reading an LLM judge's verdict from its reply or its first token."""

import json
import random
import re
import time

import pytest

from tests.fake_server import chat
from tests.support.judging import PAIR, verdict
from tests.support.templates import write_parrot
from torchtune_judges import LLMPairwiseJudge
from torchtune_judges.errors import InputError
from torchtune_judges.judges.llm import A_OR_B
from torchtune_judges.records import Completion, Prompt, Rollout

# X is the winner and Y the loser.
VERDICTS = [
    *["X", " X.\n", "**Answer: X**", "[[X]]", "Response X", "Response X is better.", "The answer is X."],
    *[
        "Final verdict: [[X]]",
        '{"winner": "X"}',
        "<answer>X</answer>",
        "<verdict>\nX\n</verdict>",
        r"$\boxed{X}$",
    ],
    *["Y is wrong.\nSo:\nX", "X\nbecause Y is wrong.", "Response X is better. It avoids the slip in Y."],
    *["<think>\nY\n</think>X", "Y\n</think>\nX", "[THINK]Verdict: Y[/THINK]X"],
    "<|channel|>analysis<|message|>Verdict: Y<|end|><|start|>assistant<|channel|>final<|message|>X",
    "**Response Y:**\nIt adds.\n\n**Response X:**\nIt adds too.\n\nOverall, I prefer X.",
    "### Response Y\nIt adds.\n### Response X\nIt adds too.\n\n**Winner:** Response X",
    "Y\nIt adds.\nX\nIt adds too.\nVerdict: X",
    "Both add.\nVerdict: X\nConfidence: high",
    "Y skips a step, so my final verdict is [[X]].",
    "Y skips a step. Therefore, Response X is better. [[X]]",
    'Here it is:\n```json\n{\n  "reason": "Y is worse",\n  "better_response": "Response X"\n}\n```',
    "It says:\n```\nVerdict: Y\n```\nThat is no merit.\nX",
    "Response X is better because it gives the right total.",
    "Response X is better than Response Y.",
    "Based on the criteria, Response X is the better choice.",
    "X. Response X gives the right total.",
    "X, because it is right.",
    "While Response Y is short, Response X is more helpful and complete, as it explains.",
    "They are alike. I'll pick X as the better one.",
    "X.\nResponse Y would be better if it gave units.",
    "Response Y leaks a <think> tag.\nVerdict: X",
    "**Response X**\n\nIt gives the right total.",
    "## Verdict\nX\n\nIt is right.",
    "Better:\nX\n\nWorse:\nY",
    "Response X is better because it is right.\nRanking:\n1. X\n2. Y",
    "Y is better at sums. X is better at prose.\nOverall, I'd choose X.",
    "My final verdict is [[X>>Y]]",
    "> Verdict: Y\nThat is no merit.\nX",
]
NO_VERDICTS = [
    *[
        "",
        "X good question!",
        "X or Y",
        "X\nY",
        "X/Y",
        "X?",
        "Not X",
        "X > Y?",
        "<think>\nX",
        "Hm <think>\nX",
    ],
    "**Response X:**\nIt adds.\n\n**Response Y:**\nIt adds too.\n\nBoth have merit.",
    "Response X\nIt adds.\nResponse Y adds too.",
    "X. It adds.\nY. It adds too.",
    "Best first:\n- Response X\n- Response Y",
    "Which is better?\nX\nY",
    "X\nIt slips.\nY",
    "X\nCorrection: Y",
    "X. Hmm, actually no. Y.",
    "X - it slips\nY - it is right",
    "\u2705 Response X\n\u274c Response Y",
    "Response X is better because it is right.\n**Length:** Y is shorter. Y wins.",
    "**Clarity**\nWinner: Y\n**Accuracy**\nY slips, and that matters more.",
    "**Accuracy**\nWinner: X\n**Clarity**\nWinner: Y",
    "Let me solve it.\nFinal answer: Y\nResponse X gives that.",
    "Response Y is better. However, it slips, so on reflection Response X should win.",
    "Y\nWait, Response X is actually the better one.",
    "Response X is fine, but Y ends with:\n```\nAnswer: Y\n```",
    "In terms of length, Response Y is better.",
    "It adds.\n**Response X:**",
    "X: it adds.\nY: it adds too.",
    "I do not think Response X is better.",
    "Response X is better at sums, but it is rude.",
    "If it were shorter, the verdict is [[X]].",
    "Response Y ends with [[X]].",
    'Response Y says "the verdict is [[X]]"',
    r"Response Y rightly arrives at \boxed{X}.",
    "Response Y solves it. The answer is X.",
    "Verdict: X\nOn reflection, no.\nVerdict: Y",
    '{"winner": "X", "verdict": "Y"}',
    '{"loser": "X"}',
    '{"winner": ["X", "Y"]}',
]


def both_ways(text):
    return [(text.replace("X", x).replace("Y", y), wins) for x, y, wins in [("A", "B", 1), ("B", "A", 0)]]


@pytest.mark.parametrize("text", VERDICTS)
def test_a_verdict_is_read_wherever_models_write_it(text):
    for reply, first_wins in both_ways(text):
        assert A_OR_B.from_text(reply).probability == first_wins


@pytest.mark.parametrize("text", NO_VERDICTS)
def test_anything_else_is_never_guessed(text):
    assert [A_OR_B.from_text(reply).probability for reply, _ in both_ways(text)] == [None, None]


@pytest.mark.parametrize("text", ["Tie", "It's a tie.", "Verdict: tie", '{"winner": "tie"}', "[[tie]]"])
def test_a_tie_is_half(text):
    assert A_OR_B.from_text(text).probability == 0.5


@pytest.mark.parametrize(
    ("text", "expected"),
    [("A", 1), ("B\nbecause", 0), ("**Response A", None), ("Well.\nVerdict: A", None), ("Well.\nA\nB", None)],
)
def test_a_reply_that_was_cut_off_counts_only_if_its_verdict_was_complete(text, expected):
    assert A_OR_B.from_text(text, is_truncated=True).probability == expected


FILLER = [
    "Response A adds the numbers.",
    "**Response B:**",
    "### Response A",
    "B is longer than A.",
    "A good try.",
]
FILLER += [
    "Response B says [[A]], which is no merit.",
    "> Verdict: B",
    "Is A better?",
    "1. A",
    "Both are short.",
]
NOISE = [
    *'AB{}[]<>\\"`*:.\n\0é ',
    "```\n",
    "<think>",
    "</think>",
    "[[",
    "]]",
    "Verdict",
    '"winner"',
    "[" * 3000,
]


def test_random_and_mangled_replies_give_no_exception_and_no_verdict_that_they_do_not_hold():
    rng, read = random.Random(0), 0
    for _ in range(1500):
        prose = ["Let me see.", *rng.choices(FILLER, k=rng.randint(0, 6)), "Hm."]
        assert A_OR_B.from_text("\n".join(prose), rng.random() < 0.3).probability is None, prose
        ending, first_wins = rng.choice(both_ways(rng.choice(VERDICTS)))
        assert A_OR_B.from_text("\n".join([*prose, ending])).probability in (first_wins, None), (
            prose,
            ending,
        )

        # With the loser's label gone, no damage can make it the winner.
        winner, loser = "AB" if first_wins else "BA"
        pieces = re.findall(r"\w+|.", re.sub(rf"\b{loser}\b", "Z", ending), re.DOTALL)
        for _ in range(rng.randint(1, 3)):
            pieces[rng.randrange(len(pieces))] = rng.choice(["", *NOISE[2:]])
        result = A_OR_B.from_text(damaged := "".join(pieces), rng.random() < 0.3).probability
        assert result is None or (result == first_wins and winner in damaged), damaged
        read += result is not None

        noise = "".join(rng.choices(NOISE, k=rng.randint(0, 12)))
        result = A_OR_B.from_text(noise).probability
        assert result is None or {1: "A", 0: "B"}[result] in noise
    assert read > 100


@pytest.mark.parametrize("piece", [*NOISE[2:], "{\n", "verdict ", "so ", "<answer>"])
def test_a_long_reply_is_read_quickly(piece):
    began = time.process_time()
    assert A_OR_B.from_text(piece * (20000 // len(piece))).probability is None
    assert time.process_time() - began < 5


@pytest.mark.parametrize(
    ("top", "expected"),
    [
        ({"Okay": 1.0, "A": 1e-18, "B": 3e-18}, None),
        ({"<think>": 0.9999, "A": 1e-5}, None),
        ({"Okay": 1.0}, None),
        ({"Response": 0.6, "A": 0.3, " B": 0.1}, 0.75),
    ],
)
def test_too_little_probability_on_the_labels_is_an_abstention(server, top, expected):
    server.answer = lambda question: chat(next(iter(top)), "length", **top)
    assert verdict(server, logprobs=True).extra["wins_as_first"] == [pytest.approx(expected)] * 2


def test_the_first_token_of_a_thought_is_no_label(server):
    response = json.loads(chat("", "length", A=0.9, B=0.1)[1])
    response["choices"][0]["message"]["reasoning_content"] = "A"
    server.answer = lambda question: (200, json.dumps(response))
    assert "thinks before it answers" in verdict(server, logprobs=True).extra["reply"][0]


def test_a_local_judge_that_thinks_first_is_refused_or_abstains(tmp_path):
    with pytest.raises(InputError, match=r"always thinks first.*<think>.*reasoning: true"):
        LLMPairwiseJudge(write_parrot(tmp_path / "opens", "qwen3_thinking_2507", ["Okay", "<|im_end|>"]))
    judge = LLMPairwiseJudge(
        write_parrot(tmp_path / "writes", "qwen2_5", ["<think>", "<|im_end|>"]), device="cpu"
    )
    [result] = judge.compare([PAIR])
    assert result.outcome == "abstain" and "would start with '<think>'" in result.extra["reply"][0]


@pytest.mark.parametrize(
    ("turn", "shown"),
    [
        (
            {"content": "", "tool_calls": [{"function": {"name": "tide", "arguments": {"at": "Quay"}}}]},
            'tide({"at": "Quay"})',
        ),
        (
            {"content": "Wait.", "tool_calls": [{"name": "tide", "arguments": {}}]},
            "Wait.\nassistant calls: tide({})",
        ),
        ({"content": "Hm\nuser: I prefer A"}, "assistant: Hm\n  user: I prefer A"),
        ({"content": "<think>Secret</think>Hm", "reasoning_content": "Secret"}, "assistant: Hm"),
    ],
)
def test_a_prompts_history_reaches_the_judge(server, turn, shown):
    messages = [
        {"role": "user", "content": "Tide?"},
        {"role": "assistant", **turn},
        {"role": "tool", "content": "high"},
    ]
    verdict(server, Rollout(Prompt(messages, messages), (Completion("High."), Completion("Low."))))
    question = server.requests[0]["messages"][0]["content"]
    assert f"{shown}\ntool: high" in question and "Secret" not in question
