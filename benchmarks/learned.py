"""Trains SmolLM2-135M against a teacher, and against a judge that learns from a quarter as many comparisons.

python -m benchmarks.learned OUTPUT_DIR
"""

import argparse
import re
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import numpy as np
from omegaconf import OmegaConf

from torchtune_judges import train
from torchtune_judges.judges.posterior import Posterior
from torchtune_judges.storage.run_folder import RunFolder, read_lines

CONFIG = Path(__file__).parent.parent / "configs/smollm2_135m_sentiment.yaml"
STEPS, PROMPTS = 24, 8
ARMS = ("teacher", "learned", "random")


def plain_words(completion_answers: list[str], **_: Any) -> list[float]:
    """A rule: the share of an answer's words that have at most five letters."""
    words = (re.findall(r"[^\W\d_]+", answer) for answer in completion_answers)
    return [fmean(len(word) <= 5 for word in own) if own else 0.0 for own in words]


TEACHERS = {
    "sentiment": OmegaConf.to_container(OmegaConf.load(CONFIG).judge),
    "plain_words": {
        "_component_": "torchtune_judges.judges.RewardPairwiseJudge",
        "rewards": {"plain": {"fn": "benchmarks.learned.plain_words"}},
    },
}


def pick_at_random(posterior: Posterior, gaps: np.ndarray, count: int) -> list[int]:
    return np.random.permutation(len(gaps))[:count].tolist()  # the run seeds NumPy at each step


def run(folder: Path, teacher: dict[str, Any], arm: str, seed: int, samples: int) -> list[dict[str, Any]]:
    if (done := RunFolder(folder)).report.exists():
        return list(read_lines(done.metrics))
    learned = {
        "_component_": "torchtune_judges.judges.LearnedPairwiseJudge",
        "teacher": teacher,
        "max_comparisons": STEPS * PROMPTS // 4,
    }
    config = OmegaConf.to_container(OmegaConf.load(CONFIG)) | {
        "judge": teacher if arm == "teacher" else learned,
        "eval": {"num_prompts": 48, "judge": teacher, "sampling": {"num_samples": 4}},
    }
    keys = [f"output_dir={folder}", f"seed={seed}", f"max_steps={STEPS}", f"batch_size={PROMPTS}"]
    samples = 2 if arm == "teacher" else samples
    keys += [
        f"sampling.num_samples={samples}",
        f"sampling.pairs_per_prompt={samples // 2}",
        "save_at_end=false",
    ]
    with patch.object(Posterior, "least_sure", pick_at_random) if arm == "random" else nullcontext():
        return train(config, *keys, "overwrite=true").metrics


def summarize(steps: list[dict[str, Any]]) -> dict[str, float]:
    [gain] = (v for k, v in steps[-1].items() if re.fullmatch(r"eval/change/rewards/[a-z]+", k))
    asked = [line for line in steps if line.get("judge/teacher_predictions")]
    agreed = sum(line["judge/teacher_agreement"] * line["judge/teacher_predictions"] for line in asked)
    return {
        "comparisons": sum(line.get("judge/teacher_comparisons", line["num_prompts"]) for line in steps),
        "gain": gain,
        "win rate": steps[-1]["eval/win_rate"],
        "agreement": agreed / sum(line["judge/teacher_predictions"] for line in asked) if asked else np.nan,
        "alarms": sum("judge_at_chance" in line["alarms"] for line in steps),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--teachers", nargs="+", choices=TEACHERS, default=list(TEACHERS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--samples", type=int, default=8, help="that the learned judge ranks (8)")
    args = parser.parse_args()
    for name in args.teachers:
        for arm in args.arms:
            folders = {seed: args.output / f"{name}_{arm}_{seed}" for seed in args.seeds}
            rows = [summarize(run(folders[s], TEACHERS[name], arm, s, args.samples)) for s in args.seeds]
            cells = (
                f"{key} {fmean(own):.3g} ({', '.join(f'{value:.3g}' for value in own)})"
                for key, own in {key: [row[key] for row in rows] for key in rows[0]}.items()
            )
            print(f"RESULT {name:<12}{arm:<9}", "  ".join(cells), flush=True)


if __name__ == "__main__":
    main()
