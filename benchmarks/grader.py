"""Our accuracy reward beside TRL's, on public data: how often each is right, and how fast.

DATA holds math500_half.jsonl (solution, answer), graded_solutions.jsonl (answer, completion, correct) and
gsm8k_train_500.jsonl (answer).
"""

import argparse
import itertools
import json
import os
import time
from pathlib import Path

from trl.rewards import accuracy_reward as trl_reward

from torchtune_judges.rewards import accuracy_reward
from torchtune_judges.rewards.grading.pool import WORKERS_VARIABLE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    os.environ[WORKERS_VARIABLE] = "2"
    math, graded, gsm8k = (
        [json.loads(line) for line in (data / f"{name}.jsonl").read_text().split("\n") if line]
        for name in ("math500_half", "graded_solutions", "gsm8k_train_500")
    )
    numbers = [int(row["answer"].split("####")[1].replace(",", "")) for row in gsm8k]
    # Each is a list of (completion, gold, the right reward). The first is timed with cold caches.
    checks = {
        "graded solutions": [(row["completion"], row["answer"], row["correct"]) for row in graded],
        "MATH solutions": [(row["solution"], row["answer"], 1) for row in math],
        "GSM8K, right": [
            (rf"\boxed{{{n}}}", row["answer"], 1) for n, row in zip(numbers, gsm8k, strict=True)
        ],
        "GSM8K, off by one": [
            (rf"\boxed{{{n + 1}}}", r["answer"], 0) for n, r in zip(numbers, gsm8k, strict=True)
        ],
    }
    for name, reward in (("ours", accuracy_reward), ("trl", trl_reward)):
        start = time.perf_counter()
        reward([[{"content": r"\boxed{x}"}]] * 8, [f"${n}x$" for n in range(8)])
        print(f"{name:<5} start-up {time.perf_counter() - start:.2f} s")
        for check, rows in checks.items():
            start = time.perf_counter()
            rewards = reward([[{"content": row[0]}] for row in rows], [row[1] for row in rows])
            rate = len(rows) / (time.perf_counter() - start)
            right = sum(value == row[2] for value, row in zip(rewards, rows, strict=True))
            print(f"{name:<5} {check:<18} {right}/{len(rows)} right, {rate:.0f} answers/s", flush=True)

    pairs = list(itertools.permutations(sorted({row["answer"] for row in math}), 2))
    rewards = accuracy_reward([rf"\boxed{{{answer}}}" for _, answer in pairs], [gold for gold, _ in pairs])
    print(f"Of {len(pairs)} pairs of differently written MATH answers, ours takes these as equal:")
    for (gold, answer), value in zip(pairs, rewards, strict=True):
        if value and gold < answer:
            print(f"  {gold}   {answer}")


if __name__ == "__main__":
    main()
