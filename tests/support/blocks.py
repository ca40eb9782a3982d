"""Config blocks that many tests name."""

BY_COLUMN = {"_component_": "tests.fakes.ByColumn"}
COUNTING = {
    "_component_": "torchtune_judges.RewardPairwiseJudge",
    "rewards": {"count": {"fn": {"_component_": "tests.fakes.Counting"}}},
}
LENGTH = {"_component_": "torchtune_judges.LengthPairwiseJudge", "unit": "tokens"}
SMALL = {
    "judge": {"_component_": "tests.fakes.ByColumn"},
    "optimizer": {"_component_": "torch.optim.SGD", "lr": 0.5},
    "sampling": {"max_new_tokens": 4, "stop_tokens": list(range(3, 33)), "temperature": 0.8},
    "dtype": "fp32",
    "batch_size": 2,
    "max_steps": 2,
}


def mixed(**parts):
    return {"_component_": "torchtune_judges.data.mixture", "parts": parts}


def routed(**judges):
    return {"_component_": "torchtune_judges.judges.RoutedPairwiseJudge", "judges": judges}


def rewarded(**functions):
    return {"_component_": "torchtune_judges.RewardPairwiseJudge", "rewards": functions}
