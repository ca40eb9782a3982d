"""`audit --fit` and `--disagreements`, and an audit of a hosted judge."""

import json
import math
import random

import pytest
from omegaconf import OmegaConf

from tests.fake_server import chat, grade
from tests.runs import read_jsonl, write_jsonl
from tests.support.judging import llm_judge, rubric_judge
from torchtune_judges import Rollout
from torchtune_judges.cli import main
from torchtune_judges.judges import build_judge

PLANTED = {"rubric/a": 2.0, "rubric/b": 1.0, "rubric/c": -1.5, "rubric/d": 0.0, "dots": -0.5}
LENGTH = {"_component_": "torchtune_judges.LengthPairwiseJudge"}


def dots(completions):
    return [completion[0]["content"].count(".") for completion in completions]


@pytest.fixture
def audit(tmp_path, capsys):
    def audit(judge, rows, *flags):
        OmegaConf.save({"judge": judge}, config := tmp_path / "my.yaml")
        main(
            ["audit", "--config", str(config), write_jsonl(tmp_path / "pairs.jsonl", rows), *map(str, flags)]
        )
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else printed

    return audit


def utility(text, weights=PLANTED):
    return sum(weight * text.count("." if name == "dots" else name[-1]) for name, weight in weights.items())


def planted_pairs(count, weights=PLANTED):
    """People who choose as Bradley and Terry's do."""
    rng, rows = random.Random(0), []
    for number in range(count):
        a, b = ("".join(c for c in "abcd.." if rng.random() < 0.5) + "!" for _ in range(2))
        a_wins = rng.random() < 1 / (1 + math.exp(utility(b, weights) - utility(a, weights)))
        rows.append({"prompt": f"Q{number % 2}", "output_1": a, "output_2": b, "label": 1 if a_wins else 2})
    return rows


def planted_judge(server):
    server.answer = grade
    return rubric_judge(server, {c: f"Has {c}" for c in "abcd"}, {"dots": f"{__name__}.dots"})


def test_fit_recovers_planted_weights_and_a_second_audit_asks_nothing(audit, server):
    judge, rows = planted_judge(server), planted_pairs(1200)
    result = audit(judge, rows, "--json", "--fit")
    assert result["weights"] == pytest.approx(PLANTED, abs=0.25)
    assert result["fitted_accuracy_low"] > result["accuracy_high"]
    assert result["judge/requests"] == (count := len(server.requests))
    assert audit(judge, rows[:50], "--json")["judge/requests"] == 0 and len(server.requests) == count


@pytest.mark.parametrize("planted", [PLANTED, {f"rubric/{c}": -3 for c in "abcd"}])
def test_the_printed_block_scores_with_the_fitted_weights(audit, server, planted):
    judge, rows = planted_judge(server) | {"margin": 0.5}, planted_pairs(60, planted)
    weights, printed = audit(judge, rows, "--json", "--fit")["weights"], audit(judge, rows, "--fit")
    block = OmegaConf.to_container(OmegaConf.create(printed[printed.index("judge:\n") :]))["judge"]
    texts = ["a", "bc.", "d..", "abd"]
    [verdict] = build_judge(block).compare([Rollout.from_texts("Q", texts, {})])
    assert verdict.scores == pytest.approx([utility(text, weights) for text in texts], abs=0.03)
    assert verdict.margin == 0


def test_accuracy_is_cross_validated_by_prompt(audit):
    judge = {"_component_": "torchtune_judges.RewardPairwiseJudge", "rewards": {"dots": f"{__name__}.dots"}}
    rows = [{"prompt": "P", "chosen": ".", "rejected": "a"}] * 30 + [
        {"prompt": "Q", "chosen": "a", "rejected": "."}
    ]
    assert audit(judge, rows, "--json", "--fit")["fitted_accuracy"] == 0
    assert "needs more than one prompt" in audit(judge, rows[:30], "--fit")


def test_fit_needs_rewards(audit, server):
    with pytest.raises(SystemExit, match="needs a RewardPairwiseJudge"):
        audit(llm_judge(server), planted_pairs(2), "--fit")
    assert not server.requests


@pytest.mark.parametrize(("texts", "side"), [(("aa", "b"), "longer"), (("b", "aa"), "shorter")])
def test_every_audit_shows_what_length_alone_would_score(audit, texts, side):
    rows = [{"prompt": "p", "chosen": a, "rejected": b} for a, b in [texts] * 3 + [texts[::-1], "ab"]]
    assert audit(LENGTH, rows, "--json")["length_baseline_accuracy"] == pytest.approx(0.7)
    assert f"70.0% (the {side} text wins)" in audit(LENGTH, rows)


def test_disagreements_hold_the_wrong_pairs_with_reasons_and_spare_the_users_files(audit, server, tmp_path):
    server.answer = lambda q: chat(
        f"Shouting is clearer.\nVerdict: {'A' if '!' in q.split('Response B')[0] else 'B'}"
    )
    rows = [
        {"prompt": "p", "chosen": a, "rejected": b, "id": a}
        for a, b in [("a!", "b"), ("c", "d!"), ("e", "f")]
    ]
    judge, path = llm_judge(server, reasoning=True), tmp_path / "wrong.jsonl"
    for _ in range(2):
        assert "The 1 pairs" in audit(judge, rows, "--disagreements", path)
    [line] = read_jsonl(path)
    assert (line["chosen"], line["rejected"], line["id"]) == ("c", "d!", "c") and "row 2" in line["origin"]
    assert (
        line["extra"]["reason"][0].startswith("Shouting") and audit(judge, [line], "--json")["accuracy"] == 0
    )
    path.write_text(edited := path.read_text().replace('"c"', '"mine"'))
    for taken in (path, tmp_path / "pairs.jsonl", tmp_path):
        with pytest.raises(SystemExit, match="not as an audit wrote it"):
            audit(judge, rows, "--disagreements", taken)
    assert path.read_text() == edited


def test_a_fit_that_may_be_chance_says_so(audit, server):
    judge = planted_judge(server)
    assert "may be chance" in audit(judge, planted_pairs(60, {"dots": 0}), "--fit")
    assert "may be chance" not in audit(judge, planted_pairs(200), "--fit")
