"""Samples the held-out prompts, and has judges compare those samples with the starting model's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torchtune_judges.config import SamplingConfig
from torchtune_judges.config.schema import RunConfig, is_due
from torchtune_judges.data import PromptBatch
from torchtune_judges.evaluation.best import BestModel
from torchtune_judges.evaluation.examples import START
from torchtune_judges.evaluation.metrics import NEW, OLD, Comparison, Metrics, evaluation_metrics
from torchtune_judges.evaluation.prompt_sets import PromptSet, prompt_sets
from torchtune_judges.judges.adapter import judge_both_orders
from torchtune_judges.judges.state import unchanged_state
from torchtune_judges.models.base import LanguageModel
from torchtune_judges.models.source import ModelSource
from torchtune_judges.processes import World
from torchtune_judges.records import Completion, Prompt, Rollout, TrainerState
from torchtune_judges.sampling.base import BaseSampler, Interruptible
from torchtune_judges.storage.run_folder import Line, RunFolder, is_evaluated, with_columns, write_lines
from torchtune_judges.training.inputs import Inputs

HeldOutSamples = Sequence[Sequence[Completion]]  # for each prompt


def sample_evaluation(
    sampler: BaseSampler, prompts: Sequence[Prompt], seed: int, cfg: SamplingConfig
) -> list[Sequence[Completion]]:
    """Samples held-out prompts with the same random draws each time, so that only the model differs."""
    with sampler.using(cfg):
        batch = PromptBatch.collate(prompts, sampler.tokenizer.pad_id)
        # Step 0 and the trailing 1 keep these seeds apart from those of training.
        return [rollout.completions for rollout in sampler.sample(batch, (seed, 0, 1))]


class Evaluator:
    """Evaluates the policy during a run, and keeps the best one. Every rank must call each method.

    Creating it checks `eval.keep_best`, and needs no weights. `scored` names the metrics that a run on stored
    rows measures itself, without sampling.
    """

    def __init__(
        self, cfg: RunConfig, world: World, folder: RunFolder, inputs: Inputs, scored: Sequence[str] = ()
    ) -> None:
        self.cfg = cfg
        self.world = world
        self.folder = folder
        splits = {"": inputs.split, **inputs.split.suites}
        prompts = {name: split.held_out for name, split in splits.items()}
        sets = prompt_sets(cfg, prompts, inputs.eval_judges, inputs.suite_judges)
        self.sets = [one for one in sets if one.judges]  # those to sample
        self.has_metrics = bool(self.sets or scored)
        self.judges = inputs.all_judges
        self.baselines: list[HeldOutSamples] = []
        self.best = None
        if cfg.eval.best_metric:
            rewards = [name for one in inputs.episodes for name in one.spec.reward_names]
            self.best = BestModel(cfg, sets, folder, rewards, scored)

    def sample_baseline(self, sampler: BaseSampler) -> None:
        """Samples the baseline completions. Call it while the sampler holds the starting model."""
        self.baselines = sample_sets(sampler, self.sets, self.cfg.seed, self.world)

    def is_due(self, step: int, is_last: bool) -> bool:
        """Whether this step is to be evaluated, is the last in the log, and has no evaluation there yet."""
        if not (self.has_metrics and (is_last or is_due(step, self.cfg.eval.every_n_steps))):
            return False
        last = self.folder.last_metrics() if self.world.is_main else {}
        return self.world.from_main(last.get("step") == step and not is_evaluated(last))

    def evaluate(
        self, step: int, last_step: int, sampler: BaseSampler, interruptible: Interruptible
    ) -> Metrics:
        """Returns the `eval/` metrics of the weights that the sampler has been given."""
        sampler.wait_for_weights(interruptible)
        with unchanged_state(self.judges), interruptible():
            samples = sample_sets(sampler, self.sets, self.cfg.seed, self.world)
            state = TrainerState(step, max(step, last_step))
            own = compare_sets(self.sets, samples, self.baselines, state, self.world)
        return record_comparisons(own, step, self.folder, self.world)

    def keep_if_best(self, step: int, metrics: Metrics, policy: LanguageModel, source: ModelSource) -> bool:
        return self.best is not None and self.best.consider(step, metrics, policy, source, self.world)

    def is_out_of_patience(self) -> bool:
        """Whether the log ends in `eval.patience` evaluations without a new best."""
        if self.best is None or (patience := self.cfg.eval.patience) is None:
            return False
        return self.world.from_main(self.world.is_main and self.best.evaluations_since() >= patience)


def sample_sets(
    sampler: BaseSampler, sets: Sequence[PromptSet], seed: int, world: World
) -> list[HeldOutSamples]:
    """Samples this rank's share of each set."""
    return [sample_evaluation(sampler, one.share_of(world).prompts, seed, one.sampling) for one in sets]


def compare_sets(
    sets: Sequence[PromptSet],
    samples: Sequence[HeldOutSamples],
    baselines: Sequence[HeldOutSamples],
    state: TrainerState,
    world: World,
) -> dict[str, list[Comparison]]:
    """Judges this rank's share of each set, and returns the comparisons by the suite's name."""
    return {
        one.suite: _compare(one.share_of(world), new, old, state)
        for one, new, old in zip(sets, samples, baselines, strict=True)
    }


def _compare(
    own: PromptSet, samples: HeldOutSamples, baseline: HeldOutSamples, state: TrainerState
) -> list[Comparison]:
    """Judges each sample against the baseline's, in both orders."""
    numbered = []
    for prompt, new, old in zip(own.prompts, samples, baseline, strict=True):
        prompt = replace(prompt, trainer_state=state)
        numbered += [(Rollout(prompt, both), n) for n, both in enumerate(zip(new, old, strict=True))]
    rollouts = [rollout for rollout, _ in numbered]
    verdicts = {prefix: judge_both_orders(judge, rollouts) for prefix, judge in own.judges.items()}
    return [
        Comparison(rollout, number, {prefix: each[index] for prefix, each in verdicts.items()})
        for index, (rollout, number) in enumerate(numbered)
    ]


def record_comparisons(
    own: Mapping[str, list[Comparison]], step: int, folder: RunFolder, world: World
) -> Metrics:
    """Writes all ranks' samples to the folder, and returns their metrics. Every rank must call this."""
    parts = world.gather_on_main(own)
    metrics: Metrics = {}
    for suite in own if world.is_main else ():
        comparisons = [one for part in parts for one in part[suite]]
        comparisons.sort(key=lambda one: one.rollout.prompt.row)
        for side, at in [(NEW, step), (OLD, 0)]:
            write_lines(folder.samples(at, suite), [_sample_line(one, side) for one in comparisons], mode="w")
        metrics |= evaluation_metrics(comparisons, suite)
    return world.from_main(metrics)


def _answer_line(comparison: Comparison, side: int) -> Line:
    completion = comparison.rollout.completions[side]
    rewards = {
        judge + name: value
        for judge in comparison.verdicts
        for name, value in comparison.rewards(side, judge).items()
    }
    return {
        "text": completion.text,
        "tokens": len(completion.token_ids),
        "finish_reason": completion.finish_reason,
        "rewards": rewards,
    }


def _sample_line(comparison: Comparison, side: int) -> Line:
    prompt, completion = comparison.rollout.prompt, comparison.rollout.completions[side]
    line = {
        "row": prompt.row,
        "sample": comparison.sample,
        "prompt": prompt.text,
        **_answer_line(comparison, side),
        "extra": {name: values[side] for name, values in comparison.verdicts[""][0].extra.items()},
        "verdict": _verdict_label(comparison.share()) if side == NEW else None,
        "part": prompt.part,
        **({"conversation": prompt.messages, "preamble": prompt.preamble} if prompt.messages[1:] else {}),
        **({"open_thought": prompt.open_thought} if prompt.open_thought and not completion.episode else {}),
        **({"messages": completion.episode.messages} if completion.episode else {}),
        # The file of step 0 is rewritten by each evaluation, whose prompts or judge may be others.
        **({START: _answer_line(comparison, OLD)} if side == NEW else {}),
    }
    return with_columns(
        line, prompt.columns, reserved=("step", START, "conversation", "preamble", "open_thought")
    )


def _verdict_label(share: float | None) -> str:
    if share is None:
        return "abstain"
    return "tie" if share == 0.5 else "win" if share > 0.5 else "loss"
