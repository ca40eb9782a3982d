"""Runs the manual's commands and Python examples, with a tiny model in place of SmolLM2."""

import io
import re
import runpy
import shlex
import subprocess
from contextlib import redirect_stdout
from pathlib import Path

import pexpect
import pytest
from omegaconf import OmegaConf

from benchmarks import walkthrough
from benchmarks.memory_table import table
from tests.fake_server import chat
from tests.runs import CLI, ENV, ROOT, SMOLLM2, TUNE, read_jsonl, write_jsonl
from tests.support.stored import chat_rows, pair_rows
from tests.warm_start import run_module
from torchtune_judges import train
from torchtune_judges.cli import main

# In this order, each page finds the files that the earlier ones made. scaling.md needs GPUs.
PAGES = [
    "README.md",
    *(
        f"docs/{n}.md"
        for n in (
            "first-run",
            "configuration",
            "runs",
            "metrics",
            "evaluation",
            "judges",
            "tools",
            "examples",
        )
    ),
]


@pytest.mark.slow
def test_the_manuals_commands_work(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    tiny = [f"pretrained={model}", "sampling.max_new_tokens=8", "device=cpu"]
    monkeypatch.setattr("torchtune_judges.train", lambda *args, **keys: train(*args, *tiny, **keys))
    Path("prompts.csv").write_text("prompt\n" + "".join(f"Question {i}?\n" for i in range(50)))
    write_jsonl(Path("pairs.jsonl"), pair_rows(40))
    write_jsonl(Path("chats.jsonl"), chat_rows(40))
    for page in PAGES:
        for language, block in re.findall(
            r"```(bash|python|yaml)\n(.*?)```", (ROOT / page).read_text(), re.S
        ):
            if language == "yaml":
                if named := re.match(r"# (\w+\.yaml)\n", block):
                    Path(named[1]).write_text(block)
                continue
            if language == "python":
                path = Path(re.match(r"(?:# (\w+\.py))?", block)[1] or "snippet.py")
                path.write_text(block)
                runpy.run_path(str(path))
                continue
            for words in (
                shlex.split(line.replace(SMOLLM2, str(model)), comments=True) for line in block.splitlines()
            ):
                if words[0] == "torchtune-judges":
                    main([*words[1:], *(tiny if words[1] == "preview" else [])])
                elif words[0] == "tune":
                    starts_from_a_run = any(word.startswith("pretrained=runs/") for word in words)
                    command = [*TUNE, *words[2:], *tiny[starts_from_a_run:]]
                    result = subprocess.run(command, env=ENV, capture_output=True, text=True)
                    assert result.returncode == 0, f"{page}: {words}: {result.stderr}"
    made = ["runs/json/best/config.json", "my_model/config.json", "runs/smollm2_135m_length/comparison.html"]
    assert all(Path(path).exists() for path in [*made, "runs/scorer/final/config.json"])


@pytest.mark.slow
def test_the_walkthrough_runs_from_its_own_text(model, server, tmp_path, monkeypatch):
    def run(words, folder):
        if words[1] == "label":
            with pexpect.spawn(CLI[0], [*CLI[1:], *words[1:]], cwd=folder, env=ENV, timeout=60) as child:
                while child.expect(["q quit", pexpect.EOF]) == 0:
                    child.send("1")
            return ""
        if words[0] == "tune":
            result = run_module(words[2].replace("/", "."), words[3:], folder, ENV, None, timeout=240)
            assert result.returncode == 0, result.stderr
            return result.stdout
        with redirect_stdout(io.StringIO()) as output:
            runpy.run_path(words[1]) if words[0] == "python" else main(words[1:])
        return output.getvalue()

    page = walkthrough.PAGE.read_text().replace(SMOLLM2, str(model))
    server.answer = lambda question: chat("Yes" if len(question) % 3 else "No")
    page = page.replace("ibm-granite/granite-4.0-350m", f"any\n        base_url: {server.url}")
    page = re.sub(r"max_steps([=:] ?)\d+", r"max_steps\g<1>2", page).replace(
        "max_new_tokens: 48", "max_new_tokens: 8"
    )
    monkeypatch.chdir(tmp_path)
    walkthrough.follow(page, tmp_path, run)
    assert len(read_jsonl(tmp_path / "labels.jsonl")) == 16
    fitted = OmegaConf.load(tmp_path / "runs/support/config.yaml").judge.rewards.rubric
    assert "weight" in fitted and list(tmp_path.glob("runs/support/evaluations/*/report.html"))


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/**/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (
                    anchor
                )


def test_the_memory_table_is_current():
    assert table() in (ROOT / "docs/scaling.md").read_text()


def test_the_first_run_shows_the_example_reward():
    assert (ROOT / "examples/json_reward.py").read_text() in (ROOT / "docs/first-run.md").read_text()
