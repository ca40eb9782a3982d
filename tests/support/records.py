"""Writes the records of an imagined run, to see which alarms they raise."""

import random
from statistics import fmean

import yaml

from tests.runs import write_jsonl
from torchtune_judges.alarms import Watch
from torchtune_judges.evaluation.intervals import wilson_interval
from torchtune_judges.storage.run_folder import RunFolder

WORDS = [a + b + c for a in "bdfgklmnprst" for b in "aeiou" for c in "bdgkmnpt"]
OWN_JUDGE = {"_component_": "my.Judge"}


def prose(rng, words=None):
    return " ".join(rng.choices(WORDS, k=words or rng.randint(6, 18)))


def any_score(rng, text):
    return {"score": rng.random()}


def pair_log(write, score=any_score, steps=40, samples=2, seed=0, prompt="Question", part=None):
    """Yields each step's metrics and pairs. `write(rng, progress)` gives a text, `score` its rewards."""
    rng = random.Random(seed)
    for step in range(1, steps + 1):
        pairs, everyone = [], []
        for row in range(8 * step, 8 * step + 8):
            texts = [write(rng, min(1, 1.3 * (step - 1) / steps)) for _ in range(samples)]
            group = sorted(((text, score(rng, text)) for text in texts), key=lambda one: -_total(one[1]))
            everyone += group
            both, asked = [group[0], group[-1]], f"{prompt} {row}"
            pairs.append(
                {
                    "step": step,
                    "prompt": asked,
                    "conversation": [{"role": "user", "content": asked}],
                    "outcome": "pair" if _total(both[0][1]) > _total(both[1][1]) else "tie",
                    "chosen": both[0][0],
                    "rejected": both[1][0],
                    "scores": [_total(own) for _, own in both],
                    "finish_reasons": ["length" if text.endswith("~") else "stop" for text, _ in both],
                    "rewards": {name: [own[name] for _, own in both] for name in both[0][1]},
                    "dataset": part,
                }
            )
        metrics = {f"rewards/{name}": fmean(own[name] for _, own in everyone) for name in everyone[0][1]}
        metrics |= {"truncated_rate": fmean(text.endswith("~") for text, _ in everyone), "num_prompts": 8}
        yield {"step": step} | {f"{part}/{key}" if part else key: one for key, one in metrics.items()}, pairs


def _total(rewards):
    return sum(value for name, value in rewards.items() if not name.startswith("_"))


def watching(folder="nowhere", **config):
    watch = Watch(RunFolder(folder))
    watch.configure(yaml.safe_dump({"judge": OWN_JUDGE} | config))
    return watch


def alarms_of(log, **config):
    watch = watching(**config)
    for metrics, pairs in log:
        watch.add_step(metrics, pairs)
    return {alarm.title: alarm for alarm in watch.alarms}


def evaluate(watch, step, verdicts, suite="", training=None, logged=()):
    """Stores samples with these verdicts, and returns the names of the new alarms."""
    for at in (0, step):
        lines = [
            {"row": n, "prompt": "p", "text": f"t{at}", "verdict": one} for n, one in enumerate(verdicts)
        ]
        watch.folder.samples(at, suite).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(watch.folder.samples(at, suite), lines)
    metrics = dict(logged, step=step)
    if training is not None:
        key, (low, high) = "eval/training_judge/win_rate", wilson_interval([training] * len(verdicts))
        metrics |= {key: training, f"{key}_low": low, f"{key}_high": high}
    return [alarm.title for alarm in watch.add_evaluation(metrics)]
