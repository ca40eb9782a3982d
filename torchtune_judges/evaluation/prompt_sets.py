"""The sets of prompts that an evaluation samples and judges: the held-out ones, and each suite."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torchtune_judges.config.blocks import SamplingConfig
from torchtune_judges.config.schema import DataKeys
from torchtune_judges.errors import InputError
from torchtune_judges.judges import Judge
from torchtune_judges.processes import World
from torchtune_judges.records import Prompt


@dataclass(frozen=True)
class PromptSet:
    suite: str  # its name, or "" for the held-out prompts
    prompts: Sequence[Prompt]
    judges: Mapping[str, Judge]  # by metric prefix
    sampling: SamplingConfig

    def share_of(self, world: World) -> "PromptSet":
        return replace(self, prompts=self.prompts[world.rank :: world.size])


def prompt_sets(
    cfg: DataKeys,
    prompts: Mapping[str, Sequence[Prompt]],
    judges: Mapping[str, Judge],
    suite_judges: Mapping[str, Judge],
) -> list[PromptSet]:
    """Returns the sets that have prompts, the held-out ones first. `prompts` are by the suite's name."""
    if taken := [name for name in suite_judges if any(prompt.part == name for prompt in prompts[""])]:
        raise InputError(f"eval.suites.{taken[0]}: a part of the mixture has that name, and so its metrics.")
    sets = [PromptSet("", prompts[""], judges, cfg.eval_sampling)] + [
        PromptSet(name, prompts[name], {"": judge}, cfg.suite_sampling(name))
        for name, judge in suite_judges.items()
    ]
    return [one for one in sets if one.prompts]
