"""Runs docs/walkthrough.md from its own text, in an empty folder, and times each command.

    python -m benchmarks.walkthrough FOLDER

It uses the `python`, `tune` and `torchtune-judges` on the PATH, so put first those of an environment with the
wheel. You label the pairs, which is not timed. It pastes the fitted block into the config, as the page says.
"""

import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import yaml

PAGE = Path(__file__).parent.parent / "docs/walkthrough.md"
NOT_RUN = "### Other programs"  # from here on, the page needs vLLM, llama.cpp, a GPU or a paid service

Runner = Callable[[list[str], Path], str]


def run_command(words: list[str], folder: Path) -> str:
    """Returns what the command printed. `label` gets this terminal instead."""
    output = None if words[1] == "label" else subprocess.PIPE
    return subprocess.run(words, cwd=folder, stdout=output, text=True, check=True).stdout or ""


def follow(page: str, folder: Path, run: Runner = run_command) -> float:
    """Saves each block that starts with a file's name, runs each command, and returns their seconds."""
    total = 0.0
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page.partition(NOT_RUN)[0], re.DOTALL):
        if named := re.match(r"# (\w+\.\w+)\n", block):
            (folder / named[1]).write_text(block)
        for line in block.replace("\\\n", "").splitlines() if language == "bash" else ():
            words, start = shlex.split(line, comments=True), time.perf_counter()
            output = run(words, folder)
            total += (seconds := 0 if words[1] == "label" else time.perf_counter() - start)
            print(f"$ {line}\n{output}({seconds:.0f} s)\n", flush=True)
            if "--fit" in words:
                config = folder / words[words.index("--config") + 1]
                fitted = yaml.safe_load(output[output.index("\njudge:\n") :])
                config.write_text(
                    yaml.safe_dump(yaml.safe_load(config.read_text()) | fitted, sort_keys=False)
                )
    return total


if __name__ == "__main__":
    (empty := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    if any(empty.iterdir()):
        sys.exit(f"{empty} is not empty.")
    print(f"In all, {follow(PAGE.read_text(), empty) / 60:.1f} minutes.")
