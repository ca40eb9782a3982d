"""Scores HumanEval's own solutions with the code reward: alone, and while SmolLM2-135M samples.

python -m benchmarks.sandbox HUMANEVAL.jsonl
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torchtune_judges.config import SamplingConfig
from torchtune_judges.data import PromptBatch, prompt_dataset
from torchtune_judges.models import open_pretrained
from torchtune_judges.processes import World
from torchtune_judges.rewards import get_code_reward
from torchtune_judges.sampling.local.sampler import LocalSampler

MODEL, REPEATS = "HuggingFaceTB/SmolLM2-135M-Instruct", 5


def main(path: str) -> None:
    rows = [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]
    columns = {name: [row[name] for row in rows] for name in ("test", "entry_point")}
    reward, solutions = get_code_reward(), [row["canonical_solution"] for row in rows]

    def passed(answers: list[str]) -> int:
        return reward(answers, prompts=[row["prompt"] for row in rows], **columns).count(1)

    def rate() -> float:
        start = time.perf_counter()
        assert all(passed(solutions) == num_right for _ in range(REPEATS))
        return REPEATS * len(rows) / (time.perf_counter() - start)

    num_right, num_empty = passed(solutions), passed(["    pass"] * len(rows))
    print(f"Of {len(rows)} solutions, {num_right} pass. Of as many empty bodies, {num_empty}.")
    print(f"Alone: {rate():.1f} solutions a second.")

    world, source = World.join("cpu", None), open_pretrained(MODEL)
    cfg = SamplingConfig(num_samples=4, max_new_tokens=48)
    sampler = LocalSampler(source.arch, source.tokenizer, cfg, world.device, world.dtype)
    sampler.engine.load_files(source.weights())
    prompts = prompt_dataset(source.tokenizer, "bundled:functions")
    batch = PromptBatch.collate([prompts[row] for row in range(8)], source.tokenizer.pad_id)

    def tokens_a_second() -> float:
        start, rollouts = time.perf_counter(), sampler.sample(batch, (0, 0))
        tokens = sum(len(one.token_ids) for rollout in rollouts for one in rollout.completions)
        return tokens / (time.perf_counter() - start)

    alone, beside = max(tokens_a_second(), tokens_a_second()), []
    scoring = ThreadPoolExecutor(1).submit(rate)
    while not scoring.done():
        beside.append(tokens_a_second())
    print(f"While sampling: {scoring.result():.1f} solutions a second.")
    print(f"The sampler makes {alone:.0f} tokens a second alone, and {beside[0]:.0f} beside the sandboxes.")


if __name__ == "__main__":
    main(*sys.argv[1:])
