"""Walks the prompt loader as a run's processes would."""

from torchtune_judges.config import Config
from torchtune_judges.data import Position, PromptLoader

TEMPLATE_TOKENS = 19  # what the tiny model's chat template adds


def steps(split, processes, start=Position(), **keys):  # noqa: B008
    """Each step's position, and its batches on all processes."""
    cfg = Config(output_dir="", dataset={}, judge={}, optimizer={}, **keys)
    loaders = [PromptLoader(split, cfg, rank, processes, start) for rank in range(processes)]
    result = []
    for parts in zip(*loaders, strict=True):
        batches = [batch for _, own in parts for batch in own]
        result.append((loaders[0].position, batches, loaders[0].num_dropped))
    assert loaders[0].last_step == start.step + len(result)
    return result
