"""Cross-validates the `reward_model` recipe by prompt, on a file of labelled pairs, beside length alone.

python -m benchmarks.reward_model PAIRS --labels 1 2
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
from torchtune_judges.recipes.reward_model import Recipe

from torchtune_judges import train
from torchtune_judges.data.labelled_pairs import PairColumns, read_pairs
from torchtune_judges.evaluation.intervals import wilson_interval
from torchtune_judges.rewards import get_model_reward
from torchtune_judges.storage.run_folder import write_lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs")
    parser.add_argument("--labels", nargs=2, default=[], help="what the first and the second text are called")
    parser.add_argument("--model", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--folds", type=int, default=5)
    args = parser.parse_args()

    pairs, _ = read_pairs(args.pairs, PairColumns(labels=args.labels), "--", {})
    prompts = np.random.default_rng(0).permutation(sorted({pair.prompt.text for pair in pairs})).tolist()
    fold_of = {prompt: index % args.folds for index, prompt in enumerate(prompts)}
    margins: dict[str, list[float]] = {"the reward model": [], "length alone": []}
    for fold in range(args.folds):
        with tempfile.TemporaryDirectory() as name:
            trained = (pair for pair in pairs if fold_of[pair.prompt.text] != fold)
            rows = (
                {"prompt": one.prompt.content, "chosen": one.texts[0], "rejected": one.texts[1]}
                for one in trained
            )
            write_lines(path := Path(name, "pairs.jsonl"), rows)
            config = {
                "output_dir": f"{name}/out",
                "pretrained": args.model,
                "dataset": {"_component_": "torchtune_judges.data.pair_dataset", "source": path},
                "optimizer": {"_component_": "torch.optim.AdamW", "lr": 2e-5},
                "batch_size": 16,
                "epochs": 3,
                "save_at_end": False,
                "eval": {"num_prompts": 0},
            }
            score = get_model_reward(train(config, recipe=Recipe).final)
            for pair in (pair for pair in pairs if fold_of[pair.prompt.text] == fold):
                chosen, rejected = score([pair.prompt.content] * 2, pair.texts)
                margins["the reward model"].append(
                    0 if chosen is None or rejected is None else chosen - rejected
                )
                margins["length alone"].append(len(pair.texts[0]) - len(pair.texts[1]))
    for name, own in margins.items():
        right = [(np.sign(margin) + 1) / 2 for margin in own]
        low, high = wilson_interval(right)
        print(f"RESULT {name}: {fmean(right):.1%} ({low:.1%} to {high:.1%}) of {len(right)} pairs")


if __name__ == "__main__":
    main()
