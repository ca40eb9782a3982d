"""Pairs to update a policy on, and its weights under transformers' names."""

import random

import torch

from tests.tiny import random_ids
from torchtune_judges.models.native import to_hf
from torchtune_judges.models.weights import full_weights
from torchtune_judges.records import Completion
from torchtune_judges.training import Pair


def random_pairs(seed, count):
    rng = random.Random(seed)

    def completion(start):
        ids = start + random_ids(rng, 1, 9)
        return Completion("", ids, logprobs=[rng.random() for _ in ids])

    starts = [random_ids(rng, 0, 3) for _ in range(count)]
    return [Pair([1, 2, *random_ids(rng, 0, 20)], completion(s), completion(s)) for s in starts]


def as_ids(pairs):
    return [(pair.prompt_ids, pair.chosen.token_ids, pair.rejected.token_ids) for pair in pairs]


def hf_weights(recipe):
    parts = (to_hf(*item, recipe.run.source.arch) for item in full_weights(recipe.run.policy, torch.float32))
    return {name: tensor for part in parts for name, tensor in part.items()}
