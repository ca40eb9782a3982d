"""How much of a judge as slow as the training phase is hidden by `sampling.steps_ahead=1`."""

import argparse
import tempfile
from statistics import fmean

from torchtune_judges import train

CONFIG = "configs/smollm2_135m_length.yaml"


def seconds_a_step(steps: int, judge_seconds: float, steps_ahead: int) -> dict[str, float]:
    """Means over the steps between the first two and the last, in which there is always a step to begin."""
    keys = [
        "eval.num_prompts=0",
        "eval.suites=null",
        "save_at_end=false",
        "optimizer.lr=0",
        "judge_while_sampling=false",
    ]
    keys += ["judge=benchmarks.judges.SlowBatch", "~judge.objective", f"judge.seconds={judge_seconds}"]
    with tempfile.TemporaryDirectory() as folder:
        keys += [f"output_dir={folder}", f"max_steps={steps + 3}", f"sampling.steps_ahead={steps_ahead}"]
        lines = train(CONFIG, *keys).metrics[2:-1]
    return {key: fmean(line[key] for line in lines) for key in lines[0] if "seconds" in key}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    steps = parser.parse_args().steps
    instant = seconds_a_step(steps, 0, 0)
    judge = instant["seconds/train"]
    slow, ahead = (seconds_a_step(steps, judge, steps_ahead) for steps_ahead in (0, 1))
    print(f"With an instant judge: {instant['step_seconds']:.2f} s a step, {judge:.2f} s of them training")
    for name, run in [("steps_ahead=0", slow), ("steps_ahead=1", ahead)]:
        hidden = 1 - (run["step_seconds"] - instant["step_seconds"]) / judge
        waited = run["seconds/judge"]
        print(f"{name}: {run['step_seconds']:.2f} s a step, {hidden:.0%} hidden, {waited:.2f} s for verdicts")


if __name__ == "__main__":
    main()
