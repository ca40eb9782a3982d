"""Samples the held-out prompts, and has judges compare the samples with the starting model's."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from torchtune_judges.data import PromptBatch
from torchtune_judges.judges import BatchJudge, Verdict
from torchtune_judges.judges.both_orders import judge_both_orders, share_of_first
from torchtune_judges.judges.state import unchanged_state
from torchtune_judges.processes import World
from torchtune_judges.records import Completion, Prompt, Rollout, TrainerState
from torchtune_judges.reporting.statistics import mean, wilson_interval
from torchtune_judges.run_folder import RunFolder, write_lines
from torchtune_judges.sampling import Sampler


def sample_held_out(sampler: Sampler, prompts: Sequence[Prompt], seed: int, step: int) -> list[Completion]:
    batch = PromptBatch.collate(prompts, sampler.tokenizer.pad_id)
    # The last number keeps these draws apart from those of training.
    return [rollout.completions[0] for rollout in sampler.sample(batch, (seed, step, 1), num_samples=1)]


class Evaluator:
    """Holds this process's share of the prompts, with the starting model's sample for each.

    `judges` maps a prefix for metrics to a judge; the main one's prefix is empty.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt],
        start: Sequence[Completion],
        judges: Mapping[str, BatchJudge],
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
        sample: Callable[[], list[Completion]],
        guard: AbstractContextManager[Any] | None = None,
    ) -> dict[str, float | None]:
        """The `eval/` metrics. Every process must call this. `guard` encloses sampling and judging."""
        state = TrainerState(step, max(step, self.last_step))
        with unchanged_state(self.judges.values()), guard or nullcontext():
            prompts = [replace(prompt, trainer_state=state) for prompt in self.prompts]
            sides = zip(prompts, sample(), self.start, strict=True)
            rollouts = [Rollout(prompt, (new, old)) for prompt, new, old in sides]
            verdicts = {prefix: judge_both_orders(judge, rollouts) for prefix, judge in self.judges.items()}

        parts = self.world.gather_on_main((rollouts, verdicts))
        metrics: dict[str, float | None] = {}
        if self.world.is_main:
            rollouts = sorted((r for own, _ in parts for r in own), key=lambda rollout: rollout.prompt.row)
            for side, (name, at) in enumerate([("eval/", step), ("eval/start/", 0)]):
                lengths = _lengths([rollout.completions[side] for rollout in rollouts])
                metrics |= {name + key: value for key, value in lengths.items()}
                write_lines(self.folder.samples(at), [_sample_line(r, side) for r in rollouts], mode="w")
            for prefix in self.judges:
                metrics |= _judge_metrics(prefix, [both for _, own in parts for both in own[prefix]])
        return self.world.from_main(metrics)


def _sample_line(rollout: Rollout, side: int) -> dict[str, Any]:
    completion = rollout.completions[side]
    return {
        "row": rollout.prompt.row,
        "prompt": rollout.prompt.text,
        "text": completion.text,
        "tokens": len(completion.token_ids),
        "finish_reason": completion.finish_reason,
    }


def _lengths(completions: Sequence[Completion]) -> dict[str, float | None]:
    return {
        "completion_tokens": mean(len(completion.token_ids) for completion in completions),
        "completion_characters": mean(len(completion.text) for completion in completions),
        "truncated_rate": mean(completion.finish_reason == "length" for completion in completions),
    }


def _judge_metrics(prefix: str, verdicts: Sequence[tuple[Verdict, Verdict]]) -> dict[str, float | None]:
    shares = [share for both in verdicts if (share := share_of_first(*both)) is not None]
    low, high = wilson_interval(shares)
    metrics = {
        f"eval/{prefix}win_rate": mean(shares),
        f"eval/{prefix}win_rate_low": low,
        f"eval/{prefix}win_rate_high": high,
        f"eval/{prefix}abstain_rate": 1 - len(shares) / len(verdicts),
    }
    for name in dict.fromkeys(name for verdict, _ in verdicts for name in verdict.rewards):
        values = [verdict.rewards[name] for verdict, _ in verdicts if name in verdict.rewards]
        metrics[f"eval/{prefix}rewards/{name}"] = mean(new for new, _ in values)
        metrics[f"eval/start/{prefix}rewards/{name}"] = mean(old for _, old in values)
    return metrics
