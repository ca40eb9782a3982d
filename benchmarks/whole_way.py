"""Takes SmolLM2-135M from demonstrations, through pairs and a reward model, to online DPO against that model.

The rows are model-labelled: SmolLM2's own samples, ordered by a sentiment classifier. That classifier also
evaluates each stage, on 48 prompts that no stage trains on.

python -m benchmarks.whole_way OUTPUT_DIR
"""

import sys
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from torchtune_judges.recipes import offline, reward_model

from benchmarks.learned import CONFIG
from torchtune_judges import TrainingResult, train


def show(stage: str, result: TrainingResult, *names: str) -> None:
    last = result.metrics[-1]
    changes = (f"{name} {last[f'eval/start/{name}']:.2f} -> {last[f'eval/{name}']:.2f}" for name in names)
    print(f"RESULT {stage}: {len(result.metrics)} steps, {', '.join(changes)}", flush=True)


def main(folder: Path) -> None:
    online: Any = OmegaConf.to_container(OmegaConf.load(CONFIG))
    online["eval"] = {"num_prompts": 48, "sampling": {"num_samples": 2}}
    collecting = ["optimizer.lr=0", "eval.num_prompts=48", "save_at_end=false", "max_steps=26"]
    train(online, f"output_dir={folder}/samples", *collecting)

    def stored(name: str, start: Any, component: str, **keys: Any) -> dict[str, Any]:
        dataset = {
            "source": folder / "samples/pairs/pairs.jsonl",
            "system_prompt": online["dataset"]["system_prompt"],
        }
        return {
            "output_dir": folder / name,
            "pretrained": start,
            "dataset": {"_component_": f"torchtune_judges.data.{component}", **dataset},
            "optimizer": online["optimizer"],
            "batch_size": 8,
            "save_at_end": False,
            "eval": {"num_prompts": 16},
            **keys,
        }

    suite = {"dataset": online["dataset"], "judge": online["judge"], "num_prompts": 48}
    sampled = {"sampling": online["sampling"], "eval": {"num_prompts": 16, "suites": {"unseen": suite}}}
    sampled["eval"]["sampling"] = {"num_samples": 2}
    shown = train(
        stored("shown", online["pretrained"], "demonstration_dataset", **sampled), recipe=offline.Recipe
    )
    show("demonstrations", shown, "loss", "unseen/rewards/positive")
    preferred = train(stored("preferred", shown.final, "pair_dataset", **sampled), recipe=offline.Recipe)
    show("pairs", preferred, "accuracy", "unseen/rewards/positive")
    scorer = train(stored("scorer", preferred.final, "pair_dataset", epochs=2), recipe=reward_model.Recipe)
    show("reward model", scorer, "accuracy")

    own = {"_component_": "torchtune_judges.rewards.get_model_reward", "model": scorer.final}
    online["eval"]["judge"] = online["judge"]
    online["judge"] = online["judge"] | {"rewards": {"own": {"fn": own}}}
    result = train(online, f"output_dir={folder}/online", f"pretrained={preferred.final}", "max_steps=16")
    show("online", result, "rewards/positive", "training_judge/rewards/own")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
