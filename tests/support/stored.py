"""Stored rows, and runs of the two recipes that train on them."""

import random

from torchtune_judges.recipes import offline, reward_model

from tests.runs import Run, write_jsonl

OFFLINE, REWARD_MODEL = "torchtune_judges/recipes/offline", "torchtune_judges/recipes/reward_model"
PAIRS, DEMONSTRATIONS = "torchtune_judges.data.pair_dataset", "torchtune_judges.data.demonstration_dataset"
SGD = {"_component_": "torch.optim.SGD", "lr": 1.0}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def words(rng, letters="abcdefgh"):
    return " ".join("".join(rng.choices(letters, k=rng.randint(1, 4))) for _ in range(rng.randint(1, 5)))


def pair_rows(count, seed=0):
    """The chosen answers use other letters than the rejected ones, at any length."""
    rng = random.Random(seed)
    return [
        {
            "prompt": [user(f"{words(rng)} {n}?")],
            "chosen": [assistant(words(rng, "abcd"))],
            "rejected": [assistant(words(rng, "wxyz"))],
        }
        for n in range(count)
    ]


def completion_rows(count):
    return [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pair_rows(count)]


def chat_rows(count):
    rng = random.Random(1)
    turns = ([user(f"{words(rng)} {n}"), assistant(words(rng))] for n in range(3 * count))
    return [{"messages": [turn for _ in range(n % 3 + 1) for turn in next(turns)]} for n in range(count)]


class StoredRun(Run):
    """`kind` is "sft", "dpo" or "reward_model"."""

    def __init__(self, folder, model, kind, rows=None, **keys):
        super().__init__(folder, model)
        self.kind = reward_model.Recipe if kind == "reward_model" else offline.Recipe
        self.name = REWARD_MODEL if kind == "reward_model" else OFFLINE
        self.rows = rows or (chat_rows(14) if kind == "sft" else pair_rows(14))
        source = write_jsonl(folder / "rows.jsonl", self.rows)
        del self.config["judge"], self.config["sampling"]
        self.config.dataset = {"_component_": DEMONSTRATIONS if kind == "sft" else PAIRS, "source": source}
        self.config.update(keys)

    def recipe(self, kind=None):
        return super().recipe(self.kind)

    def warm(self, *overrides, processes=None):
        return super().warm(*overrides, processes=processes, recipe=self.name)
