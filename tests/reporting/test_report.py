import base64
import re
import shutil
from statistics import fmean, stdev
from unittest.mock import patch

import pytest

from tests.fakes import IS_SHORT
from tests.runs import read_jsonl, write_jsonl
from torchtune_judges.cli import main
from torchtune_judges.reporting.health import find_warnings
from torchtune_judges.reporting.report import write_report

HOSTILE = "</div></script><img src=x onerror=\"document.title='hacked'\">{{ 7 * 7 }}"
HEALTHY = {
    "num_prompts": 8,
    "completion_tokens": 40,
    "tie_rate": 0.3,
    "abstain_rate": 0,
    "identical_rate": 0.1,
    "truncated_rate": 0,
}


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"completion_tokens": 20}, None),
        ({"completion_tokens": 3}, "Length is collapsing"),
        ({"identical_rate": 0.8}, "Samples have become identical"),
        ({"tie_rate": 0.95}, "95% of prompts tied"),
    ],
)
def test_each_symptom_gets_its_own_warning(change, warning):
    found = find_warnings([HEALTHY | {"step": step} | (change if step > 5 else {}) for step in range(1, 11)])
    assert [warning in text for text in found] == ([True] if warning else [])


def test_a_crashed_run_and_one_without_steps_can_be_compared(new_run, tmp_path):
    crashed, fresh = new_run("a").train(), new_run("b")
    fresh.recipe()
    shutil.rmtree(crashed.output / "final")
    with (crashed.output / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    main(["report", str(crashed.output), str(fresh.output)])
    page = (crashed.output / "comparison.html").read_text()
    assert "3 (not finished)" in page and "0 (not finished)" in page
    with pytest.raises(SystemExit, match="not a run's folder"):
        main(["report", str(tmp_path)])


@pytest.fixture
def hostile_run(new_run):
    rows = [{"prompt": f"{HOSTILE} number{i}."} for i in range(40)]
    return (
        new_run(rows=rows, eval={"num_prompts": 24}, judge=IS_SHORT)
        .set("optimizer.lr=0.02")
        .train(report=True)
    )


def test_text_is_escaped(hostile_run):
    page = (hostile_run.output / "report.html").read_text()
    assert "<img src=x" not in page and "&lt;img src=x" in page


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_works_offline_in_a_browser(hostile_run):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests, errors = browser.new_page(offline=True), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.goto((hostile_run.output / "report.html").as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert page.title() != "hacked" and HOSTILE in page.inner_text(".examples")
        assert (
            page.eval_on_selector_all("figure img", "all => all.map(i => i.naturalWidth > 0)") == [True] * 8
        )

        rows, pairs = page.locator("tr[data-outcome]:visible"), hostile_run.pairs
        assert rows.count() == len(pairs)
        page.select_option("[aria-label=Outcome]", "pair")
        assert rows.count() == sum(pair["outcome"] == "pair" for pair in pairs)
        page.select_option("[aria-label=Outcome]", "")
        page.fill(".pairs [type=search]", pairs[5]["prompt"].split()[-1].upper())
        assert rows.count() == 1

        samples = read_jsonl(hostile_run.output / "eval/step_000003.jsonl")
        expected = {
            "worse": sum(line["verdict"] == "loss" for line in samples),
            "fails": sum(line["rewards"]["short"] == 0 for line in samples),
        }
        for choice, count in expected.items():
            page.select_option("[aria-label=Change]", choice)
            assert page.locator(".examples tr[data-tags]:visible").count() == count < len(samples)
        for width in (1300, 700, 380):
            page.set_viewport_size({"width": width, "height": 900})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert expected["fails"] and not errors


@pytest.mark.slow
def test_only_a_pair_has_a_chosen_and_a_rejected_side(hostile_run):
    page = (hostile_run.output / "report.html").read_text()
    outcomes = [pair["outcome"] for pair in hostile_run.pairs]
    assert page.count(">chosen<") == page.count(">rejected<") == outcomes.count("pair") < len(outcomes)


@pytest.mark.slow
def test_a_comparison_shows_the_keys_that_differ_and_charts_a_forks_metric(new_run):
    logger = {"_component_": "torchtune.training.metric_logging.DiskLogger", "log_dir": "${output_dir}/logs"}
    first, second = (new_run(name, metric_logger=logger) for name in "ab")
    second.set("optimizer.lr=0.25", f"dataset.source={first.config.dataset.source}").train()
    write_jsonl(
        first.output / "metrics.jsonl", [line | {"own/entropy": 2.5} for line in first.train().metrics]
    )
    main(["report", str(first.output), str(second.output)])
    page = (first.output / "comparison.html").read_text()
    table = page.partition('class="fixed differences"')[2].partition("</table>")[0]
    assert re.findall("<tr><td>(.*)</tr>", table) == ["optimizer.lr<td>0.001<td>0.25"]
    [image] = re.findall('own/entropy</figcaption><img src="[^,]*,([^"]*)', page)
    assert "a/out: own/entropy" in base64.b64decode(image).decode()


def test_a_comparison_groups_seeds_and_says_when_the_prompts_differ(new_run, tmp_path):
    first = new_run("a", eval={"num_prompts": 6}, max_steps=1).train()
    same = {"dataset": first.config.dataset, "max_steps": 1}
    seeds = [first, *(new_run(f"s{n}", seed=n, eval={"num_prompts": 6}, **same).train() for n in (1, 2))]
    other = new_run("other", eval={"num_prompts": 6, "split_seed": 1}, **same).train()

    def page(*runs):
        with patch("torchtune_judges.reporting.report.page.draw_charts"):
            return write_report([run.output for run in runs]).read_text()

    tokens = [run.metrics[-1]["eval/completion_tokens"] for run in seeds]
    spread = f"{fmean(tokens):.2f} ± {stdev(tokens):.2f} ({min(tokens):.2f} to {max(tokens):.2f})"
    assert spread in page(*seeds) and "different prompts" not in page(*seeds)
    mixed = page(*seeds, other)
    assert "Over 3 seeds: a/out, s1/out, s2/out<" in mixed
    assert "a/out, s1/out, s2/out against other/out." in mixed
    assert "<h2>Over" not in page(first, other)
    keys = {"eval": {"num_prompts": 6}, "resume_from_checkpoint": True, "seed": 3, **same}
    changed = (
        new_run("changed", **keys).set("optimizer.lr=0.5").train().set("optimizer.lr=0.001", "max_steps=2")
    )
    longer = new_run("longer", **keys | {"seed": 4, "max_steps": 2}).train()
    assert "<h2>Over" not in page(changed.train(), longer)
