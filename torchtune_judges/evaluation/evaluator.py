"""Samples the held-out prompts, and has judges compare the samples with the starting model's."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from torchtune_judges.config import SamplingConfig
from torchtune_judges.data import PromptBatch
from torchtune_judges.evaluation.metrics import NEW, OLD, Comparison, Metrics, evaluation_metrics
from torchtune_judges.judges import Judge
from torchtune_judges.judges.adapter import judge_both_orders
from torchtune_judges.judges.state import unchanged_state
from torchtune_judges.processes import World
from torchtune_judges.records import Completion, Prompt, Rollout, TrainerState
from torchtune_judges.sampling.base import BaseSampler
from torchtune_judges.storage.run_folder import Line, RunFolder, with_columns, write_lines

HeldOutSamples = Sequence[Sequence[Completion]]  # for each prompt


def sample_evaluation(
    sampler: BaseSampler, prompts: Sequence[Prompt], seed: int, cfg: SamplingConfig
) -> list[Sequence[Completion]]:
    """A prompt gets the same draws at every evaluation, so its samples differ only as the models do."""
    with sampler.using(cfg):
        batch = PromptBatch.collate(prompts, sampler.tokenizer.pad_id)
        # The step 0 and the last number keep these draws apart from those of training.
        return [rollout.completions for rollout in sampler.sample(batch, (seed, 0, 1))]


class Evaluator:
    """Holds this process's share of the prompts, with the starting model's samples for each.

    `judges` maps a prefix for metrics to a judge; the main one's prefix is empty.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt],
        start: HeldOutSamples,
        judges: Mapping[str, Judge],
        folder: RunFolder,
        world: World,
        last_step: int = 0,
    ) -> None:
        self.last_step = last_step
        self.prompts = prompts
        self.start = start
        self.judges = judges
        self.folder = folder
        self.world = world

    def evaluate(
        self,
        step: int,
        sample: Callable[[], HeldOutSamples],
        guard: AbstractContextManager[Any] | None = None,
    ) -> Metrics:
        """The `eval/` metrics. Every process must call this. `guard` encloses sampling and judging."""
        with unchanged_state(self.judges.values()), guard or nullcontext():
            own = self._compare(sample(), TrainerState(step, max(step, self.last_step)))
        parts = self.world.gather_on_main(own)
        metrics: Metrics = {}
        if self.world.is_main:
            comparisons = sorted(
                (comparison for part in parts for comparison in part),
                key=lambda comparison: comparison.rollout.prompt.row,
            )
            for side, at in [(NEW, step), (OLD, 0)]:
                write_lines(
                    self.folder.samples(at),
                    [_sample_line(comparison, side) for comparison in comparisons],
                    mode="w",
                )
            metrics = evaluation_metrics(comparisons)
        return self.world.from_main(metrics)

    def _compare(self, samples: HeldOutSamples, state: TrainerState) -> list[Comparison]:
        numbered = []
        for prompt, new, old in zip(self.prompts, samples, self.start, strict=True):
            prompt = replace(prompt, trainer_state=state)
            numbered += [(Rollout(prompt, both), n) for n, both in enumerate(zip(new, old, strict=True))]
        rollouts = [rollout for rollout, _ in numbered]
        verdicts = {prefix: judge_both_orders(judge, rollouts) for prefix, judge in self.judges.items()}
        return [
            Comparison(rollout, number, {prefix: own[index] for prefix, own in verdicts.items()})
            for index, (rollout, number) in enumerate(numbered)
        ]


def _sample_line(comparison: Comparison, side: int) -> Line:
    prompt, completion = comparison.rollout.prompt, comparison.rollout.completions[side]
    rewards = {
        judge + name: value
        for judge in comparison.verdicts
        for name, value in comparison.rewards(side, judge).items()
    }
    line = {
        "row": prompt.row,
        "sample": comparison.sample,
        "prompt": prompt.text,
        "text": completion.text,
        "tokens": len(completion.token_ids),
        "finish_reason": completion.finish_reason,
        "rewards": rewards,
        "extra": {name: values[side] for name, values in comparison.verdicts[""][0].extra.items()},
        "verdict": _in_a_word(comparison.share()) if side == NEW else None,
        "part": prompt.part,
        **({"messages": completion.episode.messages} if completion.episode else {}),
    }
    return with_columns(line, prompt.columns, reserved=("step",))


def _in_a_word(share: float | None) -> str:
    if share is None:
        return "abstain"
    return "tie" if share == 0.5 else "win" if share > 0.5 else "loss"
