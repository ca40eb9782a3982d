"""How long a file of a million prompts delays the first step, and how much memory it adds."""

import argparse
import json
import tempfile
import time
from pathlib import Path

from benchmarks.step import in_child, run
from benchmarks.workloads import SHAPES, WORKLOADS, write_model


def main() -> None:
    work = WORKLOADS["tiny"]
    args = argparse.Namespace(device="cpu", steps=1, set=["overwrite=true", "eval.num_prompts=32"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_child(write_model, SHAPES[work.shape], folder / "model")
        for rows in (100, 1_000_000):
            with (folder / "prompts.jsonl").open("w") as file:
                for row in range(rows):
                    prompt = (
                        f"A shop sold {row} pens on Monday and twice as many on Tuesday. How many in all?"
                    )
                    print(json.dumps({"prompt": prompt, "solution": 3 * row}), file=file)
            start = time.perf_counter()
            steps = run("ours", work, args, folder)
            seconds = time.perf_counter() - start
            if isinstance(steps, str):
                raise SystemExit(steps)
            peak = steps[-1]["peak_memory_gib"] * 1024
            print(f"{rows:>9,} rows: {seconds:.0f} s for a whole run of two steps, peak {peak:.0f} MiB")


if __name__ == "__main__":
    main()
