import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch

from torchtune_judges import LengthPairwiseJudge, PairwiseJudge, Verdict, judge_all
from torchtune_judges.judges import as_judge, build_judge, judge_rollouts
from torchtune_judges.records import Completion, Rollout


def rollouts(*texts):
    return [Rollout.from_texts(f"p{i}", pair, {}) for i, pair in enumerate(texts)]


def outcomes(judge, *texts):
    return [(j.verdict.outcome, j.verdict.winner) for j in judge_rollouts(as_judge(judge), rollouts(*texts))]


class Second:
    def judge(self, prompt, candidates):
        return 1


@pytest.mark.parametrize(("objective", "expected"), [("shorter", [1, 0, 0]), ("longer", [0, 1, 0])])
def test_length_judge_counts_characters_and_answers_0_on_a_tie(objective, expected):
    judge = LengthPairwiseJudge(objective)
    assert isinstance(judge, PairwiseJudge)
    assert judge.judge_all(["p"] * 3, [["abc", "éé"], ["", "a"], ["ab", "cd"]], pbar=False) == expected
    assert outcomes(judge, ["ab", "cd"]) == [("tie", None)]


def test_length_judge_counts_tokens_on_request():
    [rollout] = rollouts(["a", "b"])
    rollout = Rollout(rollout.prompt, (Completion("a", [1, 2, 3]), Completion("a long word", [1])))
    assert LengthPairwiseJudge(unit="tokens").compare([rollout])[0].winner == 1
    assert LengthPairwiseJudge().compare([rollout])[0].winner == 0
    with pytest.raises(ValueError, match="sampled ids"):
        LengthPairwiseJudge(unit="tokens").judge("p", ["a", "b"])


def test_an_unknown_objective_is_refused():
    with pytest.raises(ValueError, match=r"shorter.*longer.*shortest"):
        LengthPairwiseJudge("shortest")


def test_judge_all_keeps_order_while_calls_overlap():
    together = threading.Barrier(4, timeout=10)

    def judge(prompt, candidates):
        together.wait()
        time.sleep(0.02 * (3 - int(prompt)))
        return int(prompt)

    assert judge_all(judge, list("0123"), [list("abcd")] * 4, pbar=False) == [0, 1, 2, 3]


def test_the_progress_bar_ends_full(capsys):
    judge_all(Second().judge, ["p"] * 7, [["a", "b"]] * 7)
    last = capsys.readouterr().err.strip().split("\r")[-1]
    assert "100%" in last and "7/7" in last


def test_an_empty_batch_gives_an_empty_list():
    assert judge_all(Second().judge, [], []) == LengthPairwiseJudge().run([], []) == []


@pytest.mark.parametrize(
    ("completions", "message"), [([], "1 prompts and 0"), (["ab"], "two"), ([["a"]], "two")]
)
def test_mismatched_lists_are_refused(completions, message):
    with pytest.raises(ValueError, match=message):
        judge_all(Second().judge, ["p"], completions)


@pytest.mark.parametrize("answer", [2, -1, None, "0", 0.5, True, np.True_, torch.tensor(True)])
def test_an_answer_that_is_no_index_is_refused(answer):
    with pytest.raises(ValueError, match="candidate's index"):
        judge_all(lambda *_: answer, ["p"], [["a", "b"]], pbar=False)


@pytest.mark.parametrize("answer", [np.int64(1), torch.tensor([0.0, 1.0]).argmax()])
def test_an_argmax_is_an_index(answer):
    [choice] = judge_all(lambda *_: answer, ["p"], [["a", "b"]], pbar=False)
    assert choice == 1 and type(choice) is int


def test_a_torch_judge_builds_no_graph_in_worker_threads():
    weight = torch.ones(1, requires_grad=True)
    assert judge_all(lambda *_: int((weight * 2).requires_grad), ["p"], [["a", "b"]], pbar=False) == [0]


def test_run_displays_on_rank_0_only(capsys):
    assert LengthPairwiseJudge(rank=1).run(["Why?"], [["Because.", "So."]], display=True) == [1]
    assert capsys.readouterr() == ("", "")
    LengthPairwiseJudge(rank=0).run(["Why?"], [["Because.", "So."]], display=True)
    assert capsys.readouterr().out == "Prompt: Why?\n  [0] Because.\n  [1] So.\nChoice: 1\n\n"


def test_a_one_method_judge_ties_on_equal_texts():
    assert outcomes(Second(), ["a", "a"], ["a", "b"]) == [("tie", None), ("pair", 1)]


@pytest.mark.parametrize("method", ["run", "judge_all"])
def test_the_adapter_uses_a_judges_own_batch_method(method):
    batched = type("Batched", (Second,), {method: lambda self, prompts, completions: [0] * len(prompts)})
    assert outcomes(batched(), ["a", "b"]) == [("pair", 0)]
    short = type("Short", (Second,), {method: lambda self, prompts, completions: []})
    with pytest.raises(ValueError, match="Short must give one answer for each of 1"):
        outcomes(short(), ["a", "b"])


def test_a_subclass_that_overrides_judge_is_obeyed():
    class Contrary(LengthPairwiseJudge):
        def judge(self, prompt, candidates):
            return 1 - super().judge(prompt, candidates)

    assert outcomes(Contrary("shorter"), ["a", "bb"]) == [("pair", 1)]


def test_a_constructor_that_takes_rank_gets_it():
    assert build_judge({"_component_": "torchtune_judges.LengthPairwiseJudge"}, rank=3).source.rank == 3


def test_wrong_verdicts_and_non_judges_are_refused():
    with pytest.raises(ValueError, match="is not a judge"):
        as_judge(object())
    for verdict, message in [(0, "must return Verdicts"), (Verdict("pair", 2), "index")]:
        with pytest.raises(ValueError, match=message):
            outcomes(type("J", (), {"compare": lambda self, r, v=verdict: [v]})(), ["a", "b"])


def test_scores_that_differ_by_rounding_tie():
    assert Verdict.from_scores([0.1 + 0.2, 0.3]).outcome == "tie"


def test_judges_import_without_torch():
    code = "import sys, torchtune_judges as t; t.LengthPairwiseJudge().run(['p'], [['a', 'b']])"
    code += "; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
