"""Makes and reads a run's evaluations, and its best model."""

import json

from omegaconf import OmegaConf
from safetensors.torch import load_file
from torchtune_judges.recipes import evaluate

from tests.runs import read_jsonl
from torchtune_judges.config import parse_config
from torchtune_judges.processes import World

REWARDS = "torchtune_judges.RewardPairwiseJudge"
BY_STEP = {"_component_": REWARDS, "rewards": {"peak": "tests.fakes.by_step"}}


def eval_metrics(line):
    return {key: value for key, value in line.items() if key.startswith("eval/")}


def best_run(new_run, name, minimize=False, **keys):
    own = {
        "num_prompts": 2,
        "every_n_steps": 1,
        "judge": BY_STEP,
        "keep_best": "eval/rewards/peak",
        "minimize": minimize,
    }
    keys = {"max_steps": 6, "save_every_n_steps": 1, "keep_last_n_checkpoints": None} | keys
    return new_run(name, eval=own, resume_from_checkpoint=True, **keys)


def best_of(run):
    [weights] = (run.output / "best").glob("*.safetensors")
    return json.loads((run.output / "best/best.json").read_text())["step"], weights.name, load_file(weights)


def evaluated(run, *overrides):
    """The prompts of a new evaluation, and its folder."""
    before = set(run.output.glob("evaluations/*"))
    config = OmegaConf.merge(run.config, OmegaConf.from_dotlist(list(overrides)))
    evaluate.main(parse_config(config, evaluate.EvaluateConfig), World.join("cpu", config.get("dtype")))
    [folder] = set(run.output.glob("evaluations/*")) - before
    return {line["prompt"] for line in read_jsonl(folder / "eval/step_000001.jsonl")}, folder
