"""How long a file of a million prompts delays the first step, and how much memory it adds."""

import argparse
import json
import tempfile
import time
from pathlib import Path

from benchmarks.step import in_child, run
from benchmarks.workloads import SHAPES, WORKLOADS, write_model


def write_rows(path: Path, rows: range) -> Path:
    with path.open("w") as file:
        for row in rows:
            prompt = f"A shop sold {row} pens on Monday and twice as many on Tuesday. How many in all?"
            print(json.dumps({"prompt": prompt, "solution": 3 * row}), file=file)
    return path


def main() -> None:
    work = WORKLOADS["tiny"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_child(write_model, SHAPES[work.shape], folder / "model")
        for files, rows in [(1, 100), (1, 1_000_000), (10, 100_000)]:
            keys = ["overwrite=true", "eval.num_prompts=32"]
            if files == 1:
                write_rows(folder / "prompts.jsonl", range(rows))
            else:
                keys += ["dataset._component_=torchtune_judges.data.mixture", "~dataset.source"]
                for part in range(files):
                    path = write_rows(folder / f"{part}.jsonl", range(part * rows, (part + 1) * rows))
                    keys.append(f"dataset.parts.part{part}.source={path}")
            args = argparse.Namespace(device="cpu", dtype="fp32", steps=1, lora=False, set=keys)
            start = time.perf_counter()
            steps = run("ours", work, args, folder)
            seconds = time.perf_counter() - start
            if isinstance(steps, str):
                raise SystemExit(steps)
            peak = steps[-1]["peak_memory_gib"] * 1024
            print(
                f"{files} x {rows:,} rows: {seconds:.0f} s for a whole run of two steps, peak {peak:.0f} MiB"
            )


if __name__ == "__main__":
    main()
